"""Accessors written out as arm64 words, which llvm-mc assembled from the text beside them."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tdtools.programs.recover.accessors import accessor
from tdtools.programs.recover.arm64.instructions import CannotFollowError, Code
from tdtools.programs.recover.fields import field_of

SETTER = "__ZN8ZinAneTdILj17EE16SetNEBinaryPointEi"
GETTER = "__ZN25ZinGetRegisterProgrammingILj17EE6GetWinERK14ZinAneTdHw_v17"

# The one sample of Apple's code: offset 0x49c, bits 8-13.
REAL = "b9449c08 33181428 b9049c08"
BINARY_POINT = (0x49C, 8, 6)
RET = "d65f03c0"
PROLOGUE = "d503237f a9bf7bfd 910003fd"  # pacibsp; stp x29, x30, [sp, #-16]!; mov x29, sp
# ldr w8, [x0, #0x49c]; and w8, w8, #~0x3f00; sub w9, w1, #1; orr w8, w8, w9, lsl #8
LESS_ONE, STORE = "b9449c08 12126508 51000429 2a092108", "b9049c08"
POP = "a8c17bfd"  # ldp x29, x30, [sp], #16


def follow(words, symbol=SETTER, after=""):
    """`after` is code that lies behind the function."""
    code = b"".join(int(word, 16).to_bytes(4, "little") for word in f"{words} {after}".split())
    return field_of(accessor(symbol, range(4 * len(words.split()))), Code({0: code}))


def test_the_real_sample():
    assert follow(f"{REAL} {RET}") == BINARY_POINT


@pytest.mark.parametrize(
    "words",
    [
        # ldrb w8, [x0, #0x49d]; bfxil w8, w1, #0, #6; strb w8, [x0, #0x49d]
        f"39527408 33001428 39127408 {RET}",
        # ldrh w8, [x0, #0x49c]; and w8, w8, #~0x3f00; and w9, w1, #63; orr w8, w8, w9, lsl #8; strh
        f"79493808 12126508 12001429 2a092108 79093808 {RET}",
        # retab
        f"{PROLOGUE} {REAL} {POP} d65f0fff",
        # autibsp; eor x16, x30, x30, lsl #1; tbz x16, #62, ok; brk #0xc471; ok: ret
        f"{PROLOGUE} {REAL} {POP} d50323ff ca1e07d0 b6f00050 d4388e20 {RET}",
        # bti c; cmp w1, #63; b.hi bad; ...; bad: bl fail
        f"d503245f 7100fc3f 540000a8 {REAL} {RET} 94000400",
        f"{LESS_ONE} {STORE} {RET}",
    ],
    ids=[
        "byte",
        "half-word",
        "retab",
        "checked return address",
        "range check",
        "computed, unmasked",
    ],
)
def test_other_ways_to_set_the_same_field(words):
    assert follow(words) == BINARY_POINT


def test_an_outlined_piece_is_followed():
    # bl outlined; ldp; ret
    assert follow(f"{PROLOGUE} 94000003 {POP} {RET}", after=f"{REAL} {RET}") == BINARY_POINT


@pytest.mark.parametrize("load", ["b9449408", "b9449428"], ids=["static", "member"])
def test_a_getters_pointer_lies_8_bytes_on(load):
    # ldr w8, [x0 or x1, #0x494]; ubfx w0, w8, #8, #6
    assert follow(f"{load} 53083500 {RET}", GETTER) == BINARY_POINT


def test_a_getter_that_only_tests_its_field_says_so():
    # ldr w8, [x0, #0x494]; tst w8, #0x3f00; cset w0, ne
    with pytest.raises(CannotFollowError, match="may only test or translate"):
        follow(f"b9449408 7218151f 1a9f07e0 {RET}", GETTER)


def test_a_second_parameter_is_not_taken_for_the_object():
    with pytest.raises(CannotFollowError, match="no bits of the object"):
        follow(f"b9449428 53083500 {RET}", f"{GETTER}PKj")


@pytest.mark.parametrize(
    ("words", "at", "instruction", "reason"),
    [
        (f"{REAL} d4000001 {RET}", 12, "svc #0", "not modelled"),
        (f"{REAL} ffffffff {RET}", 12, ".long 0xffffffff", "not modelled"),
        (f"{REAL} d61f0020", 12, "br x1", "computed address"),
        (f"{REAL} 14000400", 12, "b #0x100c", "could use the object"),
        (f"34008001 {REAL} {RET}", 0, "cbz w1, #0x1000", "out of the function"),
        (f"{REAL} 14000000", 12, "b #0xc", "loops"),
        (REAL, 8, "str w8, [x0, #0x49c]", "past the function's end"),
        (f"{REAL} d4388e20", 0, "ldr w8, [x0, #0x49c]", "never returns"),
        (f"f9024c01 {RET}", 0, "str x1, [x0, #0x498]", "more than one word"),
        # sub w10, w2, #1; orr w8, w8, w10, lsl #11 or #14: within the cleared bits, or above them
        (f"{LESS_ONE} 5100044a 2a0a2d08 {STORE} {RET}", 24, "str w8, [x0, #0x49c]", "the object"),
        (f"{LESS_ONE} 5100044a 2a0a3908 {STORE} {RET}", 24, "str w8, [x0, #0x49c]", "the object"),
        (f"b81fc001 {RET}", 0, "stur w1, [x0, #-4]", "before the object"),
    ],
)
def test_what_cannot_be_followed_names_its_instruction(words, at, instruction, reason):
    with pytest.raises(CannotFollowError, match=reason) as caught:
        follow(words)
    assert (caught.value.instruction.address, caught.value.instruction.text) == (at, instruction)


def test_paths_are_not_followed_without_end():
    with pytest.raises(CannotFollowError, match="too many paths"):
        follow("34000042 d503201f " * 40 + RET)  # cbz w2, over; nop


@given(st.lists(st.integers(0, 0xFFFFFFFF), max_size=6))
def test_any_words_give_a_field_of_a_word_or_a_reason(noise):
    try:
        field = follow(" ".join([*(f"{word:x}" for word in noise), REAL, RET]))
    except CannotFollowError as stop:
        assert stop.reason and stop.instruction.text
    else:
        assert field.offset % 4 == 0 and 0 <= field.lsb < field.lsb + field.width <= 32


@pytest.mark.parametrize(
    "symbol",
    [
        f"{SETTER}.cold.1",
        "__ZZN8ZinAneTdILj17EE16SetNEBinaryPointEiE5table",
        "__ZN8ZinAneTdILj17EE6GetWinEv",
        "__ZN8ZinAneTdILj17EEC2Ev",
        "__ZN10ZinAneTdHwILj17EE6SetWinEj",
    ],
)
def test_other_symbols_are_no_accessors(symbol):
    assert accessor(symbol, range(4)) is None
