from dataclasses import replace

import pytest

from tdtools.models import survey


@pytest.fixture
def in_three(monkeypatch):
    """Has every layer that can be cut into three uneven pieces, however small it is."""
    advise = survey.advise

    def cut(layer, options, usage):
        advice, rest = advise(layer, options, usage), layer.channels(options.axis) - 2 * usage.step
        if usage.obstacle or rest <= 0:
            return advice
        return replace(advice, verdict="split", pieces=(usage.step, rest, usage.step))

    monkeypatch.setattr(survey, "advise", cut)


@pytest.fixture
def split(cli, tmp_path):
    """Splits a package, and returns the command's result and the new package."""

    def run(package, *options):
        output = tmp_path / "split.mlpackage"
        return cli("split", package, "-o", output, *options), output

    return run
