import os
import shutil

import pytest

from tests.output.browser import Browser


@pytest.fixture(scope="session")
def browser(tmp_path_factory):
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    if program is None:
        give_up = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        give_up("there is no chromium on PATH")
    browser = Browser(program, tmp_path_factory.mktemp("profile"))
    yield browser
    browser.close()


@pytest.fixture
def visit(browser, cli, save):
    """Opens the page of a command line, and returns its result."""

    def run(*arguments, **view):
        result = cli(*arguments, "--format", "html")
        browser.open(save(result.out, "report.html"), **view)
        return result

    return run
