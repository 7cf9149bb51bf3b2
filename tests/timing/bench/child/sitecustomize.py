"""Puts the fake under coremltools in a spawned child. The tests put this folder on PYTHONPATH."""

import sys

if "--multiprocessing-fork" in sys.orig_argv:
    from tests.timing.bench import fake_native

    sys.modules["coremltools.libcoremlpython"] = fake_native

    import coremltools

    for name in ("model", "_compiled_model", "utils"):
        getattr(coremltools.models, name)._macos_version = lambda: (15, 3)
