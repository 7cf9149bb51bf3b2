import os

import pytest

from tests.output.browser import PROGRAMS, Browser, missing_programs


@pytest.fixture(scope="session", params=PROGRAMS)
def browser(request, tmp_path_factory):
    if missing := missing_programs(request.param):
        give_up = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        give_up(f"there is no {missing[0]} on PATH")
    with Browser(request.param, tmp_path_factory.mktemp("browser")) as browser:
        yield browser


@pytest.fixture
def visit(browser, cli):
    """Opens the page of a command line, and returns its result."""

    def run(*arguments, scheme="light", media="screen", **view):
        if browser.engine != "chromium" and (scheme, media) != ("light", "screen"):
            pytest.skip("only Chromium's driver emulates a dark screen and paper")
        result = cli(*arguments, "--format", "html")
        browser.open(result.out, scheme=scheme, media=media, **view)
        return result

    return run
