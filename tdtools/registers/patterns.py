"""Name patterns. Only * and ? are special, so that `coeff_size[0]` means itself."""

import re
from collections.abc import Callable, Iterable, Sequence
from fnmatch import translate

from tdtools.registers.names import FieldRef


def name_matcher(patterns: Iterable[str]) -> Callable[[str], bool]:
    """Return a test of whether a name matches a pattern, which may leave out block or index."""
    expanded = (each for pattern in patterns for each in _elements(pattern))
    regex = re.compile("|".join(translate(p.replace("[", "[[]")) for p in expanded) or "(?!)")

    def matches(name: str) -> bool:
        return any(
            regex.match(form)
            for full in (name, name.partition("[")[0])
            for form in (full, full.split(".", 1)[-1])
        )

    return matches


def matcher(patterns: Sequence[str]) -> Callable[[FieldRef], bool]:
    """Return a test of whether a value's name or alias matches, or its register or block."""
    matches = name_matcher(patterns)
    names_whole = name_matcher(p for p in patterns if "*" not in p and "?" not in p)

    def wanted(value: FieldRef) -> bool:
        register = value.word.register
        is_a_field_too = any(field.name == register.name for field in register.fields)
        return (
            any(map(matches, (value.name, *value.aliases)))
            or register.block in patterns
            or (not is_a_field_too and names_whole(value.word.name))
        )

    return wanted


def _elements(pattern: str) -> list[str]:
    """Return one pattern per element for a range such as `coeff_size[0-15]`."""
    match = re.fullmatch(r"(.*)\[([0-9]{1,3})-([0-9]{1,3})\]", pattern)
    if not match:
        return [pattern]
    return [f"{match[1]}[{index}]" for index in range(int(match[2]), int(match[3]) + 1)]
