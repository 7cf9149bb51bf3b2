import pytest


@pytest.fixture
def split(cli, tmp_path):
    """Splits a package, and returns the command's result and the new package."""

    def run(package, *options):
        output = tmp_path / "split.mlpackage"
        return cli("split", package, "-o", output, *options), output

    return run
