"""Values in binary, with the bits that changed marked."""

from collections.abc import Sequence
from itertools import groupby

from tdtools.registers.fields import Field

# Stretches of digits, and whether each has changed.
Bits = list[tuple[str, bool]]


def marked_bits(field: Field, numbers: Sequence[int | None]) -> list[Bits]:
    """Each is compared with the first, and the first with all. Digits come in fours, as in hex."""
    modulus = field.scale << field.width
    unsigned = [n + modulus if n is not None and n < 0 else n for n in numbers]
    known = [number for number in unsigned if number is not None]
    nibbles = -(-max(1, *(number.bit_length() for number in known)) // 4) if known else 0
    anywhere = 0
    for number in known:
        anywhere |= number ^ known[0]
    first = unsigned.index(known[0]) if known else None
    return [
        [] if n is None else _marked(n, anywhere if column == first else n ^ known[0], nibbles)
        for column, n in enumerate(unsigned)
    ]


def _marked(number: int, changed: int, nibbles: int) -> Bits:
    digits: Bits = []
    for bit in reversed(range(4 * nibbles)):
        digits.append((str(number >> bit & 1), bool(changed >> bit & 1)))
        if bit and bit % 4 == 0:
            digits.append((" ", changed >> bit - 1 & 3 == 3))
    return [
        ("".join(digit for digit, _ in stretch), marked)
        for marked, stretch in groupby(digits, lambda each: each[1])
    ]
