"""Name patterns. Only * and ? are special, so that `coeff_size[0]` means itself."""

import re
from collections.abc import Callable, Iterable
from fnmatch import translate

from tdtools.registers.names import Value


def name_matcher(patterns: Iterable[str]) -> Callable[[str], bool]:
    """Whether a name matches any pattern, which may leave out the block or the index."""
    regex = re.compile("|".join(translate(p.replace("[", "[[]")) for p in patterns) or "(?!)")

    def matches(name: str) -> bool:
        return any(
            regex.match(form)
            for full in (name, name.partition("[")[0])
            for form in (full, full.split(".", 1)[-1])
        )

    return matches


def matcher(patterns: Iterable[str]) -> Callable[[Value], bool]:
    """Whether a value's name, or an alias of it, matches."""
    matches = name_matcher(patterns)
    return lambda value: any(map(matches, (value.name, *value.aliases)))
