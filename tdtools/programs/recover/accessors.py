"""Tells which symbols are accessors, by their mangled names."""

import re
from typing import NamedTuple

_VERBS = {"ZinAneTd": "Set", "ZinGetRegisterProgramming": "Get"}
# As in __ZN8ZinAneTdILj17EE16SetNEBinaryPointEi. A dot marks a split-off part, such as ".cold.1".
_METHOD = re.compile(
    rf"__ZNK?(?:8|25)(?P<owner>{'|'.join(_VERBS)})IL[a-z](?P<version>[0-9]{{1,5}})EE"
    r"(?P<length>[0-9]{1,4})(?P<rest>[^.]+)"
)
_ONE_POINTER = re.compile(r"E[PR]K?(?:[a-z]|(?P<length>[0-9]{1,4})(?P<type>.+))")


class Accessor(NamedTuple):
    """A function, with the addresses of its code and the registers that may point to the object."""

    symbol: str
    version: int
    name: str
    extent: range
    object_registers: tuple[str, ...]

    @property
    def sets(self) -> bool:
        return self.name.startswith("Set")


def accessor(symbol: str, extent: range) -> Accessor | None:
    """Return the accessor that a symbol names, or None if it names something else."""
    match = _METHOD.fullmatch(symbol)
    if not match:
        return None
    length, verb = int(match["length"]), _VERBS[match["owner"]]
    name, parameters = match["rest"][:length], match["rest"][length:]
    if not name.startswith(verb):
        return None
    # The name does not say if a getter is static. If it is not, its parameter comes in x1.
    registers = ("x0", "x1") if verb == "Get" and _is_one_pointer(parameters) else ("x0",)
    return Accessor(symbol, int(match["version"]), name, extent, registers)


def _is_one_pointer(parameters: str) -> bool:
    match = _ONE_POINTER.fullmatch(parameters)
    return match is not None and int(match["length"] or 0) == len(match["type"] or "")
