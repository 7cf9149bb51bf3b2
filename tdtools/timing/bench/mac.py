"""Says whether this machine can time the Neural Engine, and what it is."""

import sys
from importlib import import_module
from typing import NamedTuple

from tdtools.errors import UsageError
from tdtools.models.coreml.protobuf import proto
from tdtools.notch.profiles import sysctl

# The compute plan, which tells where a layer runs, came with this version.
_OLDEST_MACOS = (14, 4)
_WITHOUT_A_MAC = (
    "`bench --build-only DIR` writes the packages here, and `fit` reads a Mac's timings anywhere"
)


class Mac(NamedTuple):
    """A chip such as "Apple M4 Pro", and a system such as "macOS 15.3"."""

    chip: str
    system: str


def this_mac() -> Mac:
    """Return this Mac, or raise UsageError with the reason why it cannot time the engine."""
    if sys.platform != "darwin":
        raise UsageError(f"timing needs a Mac with Apple silicon; {_WITHOUT_A_MAC}")
    if sysctl("sysctl.proc_translated") == "1":
        raise UsageError(
            "this Python runs under Rosetta, which hides the Neural Engine;"
            " install tdtools with an arm64 Python"
        )
    chip = sysctl("machdep.cpu.brand_string")
    if "Virtual" in chip:
        raise UsageError("a virtual machine has no Neural Engine; run bench on the Mac itself")
    if not chip.startswith("Apple"):
        raise UsageError(f"this Mac has no Neural Engine; {_WITHOUT_A_MAC}")
    proto()
    try:
        import_module("coremltools.libcoremlpython")
    except ImportError:
        raise UsageError(
            "coremltools was installed without its native parts, which exist for Python 3.11 to"
            " 3.13; install tdtools with one of those"
        ) from None
    version = import_module("coremltools.models.utils")._macos_version()
    system = f"macOS {'.'.join(map(str, version))}"
    if version < _OLDEST_MACOS:
        raise UsageError(f"{system} cannot tell where a layer runs; update to macOS 14.4 or later")
    return Mac(chip, system)
