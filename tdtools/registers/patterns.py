"""Name patterns. Only * and ? are special, so that `coeff_size[0]` means itself."""

import re
from collections.abc import Callable, Iterable
from fnmatch import translate

from tdtools.registers.names import Value


def matcher(patterns: Iterable[str]) -> Callable[[Value], bool]:
    """Whether a value's name matches any pattern, which may leave out the block or the index."""
    regex = re.compile("|".join(translate(p.replace("[", "[[]")) for p in patterns) or "(?!)")

    def matches(value: Value) -> bool:
        return any(
            regex.match(form)
            for name in (value.name, *value.aliases)
            for full in (name, name.partition("[")[0])
            for form in (full, full.partition(".")[2])
        )

    return matches
