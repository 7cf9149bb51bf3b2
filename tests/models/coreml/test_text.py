"""The parser and the printer of model.mil."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fuzz.mil import exercise_mil
from tdtools import FormatError
from tdtools.models.coreml import text
from tdtools.models.plan import plan
from tests.models.coreml import programs

TEXT = programs.program(programs.dense(2048, 4096))


def reprinted(data):
    return text.unparse(*text.parse(data), {})


def test_every_real_program_prints_back_byte_for_byte(corpus):
    paths = sorted(corpus.glob("coreml/**/model.mil"))
    assert len(paths) >= 12
    for path in paths:
        assert reprinted(path.read_bytes()) == path.read_bytes(), path


def test_every_real_program_has_the_operations_that_its_metadata_counts(corpus):
    paths = sorted(corpus.glob("coreml/*.mlmodelc/metadata.json"))
    assert paths
    for path in paths:
        counts = json.loads(path.read_bytes())[0]["mlProgramOperationTypeHistogram"]
        (main,) = text.parse(path.with_name("model.mil").read_bytes())[0].functions
        for kind in ("conv", "linear", "matmul"):
            expected = sum(
                n
                for key, n in counts.items()
                if key.lower().endswith(f".{kind}") or key.lower() == kind
            )
            assert sum(op.type == kind for op in main.operations()) == expected, path


@pytest.mark.parametrize(
    "variant",
    [
        "\ufeff" + TEXT,
        TEXT.replace("\n", "\r\n"),
        TEXT.replace("    ", "\t") + "\n\n",
        TEXT.replace(", ", ",").replace(" = ", "="),
        TEXT.replace(", x", ",\n x").replace(";\n", "; // done\n"),
        TEXT.replace('"3500.32.1"', r'"{\"a\": [1, (2};"'),
        TEXT.replace(" x) ", " x, tensor_buffer<fp16, shape=[1, 2], strides=[2, 1]> z) "),
        TEXT.replace(" x) ", ' x) [UserMetadata = dict<string, string>({{"by", "Zoë"}})] '),
        TEXT.replace("<ios18>", "<ios26>").replace("1.3", "1.4"),
    ],
    ids=range(9),
)
def test_other_spellings_give_the_same_plan(save, variant):
    (layer,) = plan(save(variant, "model.mil")).layers
    assert (layer.weight, layer.pieces) == ("fc_weight", (2048, 2048))


@pytest.mark.parametrize(
    ("damaged", "cause"),
    [
        (TEXT[: TEXT.index("linear")], "line 6: expected an operation, but the file ends"),
        (TEXT[: TEXT.index("inear")], "may be cut off"),
        (TEXT[:-1], "line 8: expected 'func', but the file ends"),
        (TEXT + "}", "line 8: expected the end of the file"),
        (TEXT.replace("];\n", "]\n", 1), "line 6: expected ';', but found 'tensor<"),
        (TEXT.replace("[4096, 2048]", "[4096, many]"), "line 5: 'many' is not a dimension"),
        (TEXT.replace("[4096,", f"[{'9' * 5000},"), "is not a dimension"),
        (TEXT.replace("uint64(64)", "uint64(6x4)"), "line 5: expected ')'"),
        (TEXT.replace(", offset = uint64(64)", ""), "line 5: BLOBFILE needs one path and one"),
        (TEXT.replace("x = x", "weight = x"), "line 6: an argument or attribute is given twice"),
        (TEXT.replace("x = x", "x = tensor<int32, [1]>([1)"), "line 6: expected matching [ and ]"),
        (TEXT.replace("}})]", "})]"), "line 2: expected '}'"),
        (TEXT.replace("({{", "(" + "{" * 10_000), "line 2: it is nested more than 32 deep"),
        (TEXT.replace("x = x)", "x = x)" + "() { f()" * 10_000), "nested more than 32 deep"),
        (TEXT.encode().replace(b"op_y", b"op\xff"), "line 6 is not UTF-8"),
        (TEXT.encode("utf-16"), "line 1 is not UTF-8"),
        (
            TEXT.replace("weight = fc_weight", "weight = gone"),
            "op_y in main uses gone, which is not",
        ),
        (TEXT.replace("weight = fc_weight, ", ""), "the linear op_y has no weight"),
        ("", "the file is empty"),
        ("version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
    ids=lambda each: each[-24:] if isinstance(each, str) and len(each) < 70 else "",
)
def test_damage_is_named(cli, save, damaged, cause):
    result = cli("plan", save(damaged, "a.mlmodelc/model.mil").parent)
    assert (result.status, result.err.count("\n")) == (2, 1)
    assert cause in result.err and "No findings" not in result.out


def test_a_file_past_the_limit_is_refused_unread(save):
    path = save(TEXT, "model.mil")
    with path.open("r+b") as file:
        file.truncate(text.MAX_BYTES + 1)
    with pytest.raises(FormatError, match="larger than 128 MiB"):
        plan(path)


@settings(max_examples=300)
@given(st.integers(0, len(TEXT)), st.integers(0, 9), st.text('(){}[]<>,;="?0-x ', max_size=3))
def test_damaged_text_is_refused_or_rewritten_soundly(at, removed, added):
    exercise_mil((TEXT[:at] + added + TEXT[at + removed :]).encode())  # it has the assertions


def test_a_comment_inside_a_type_is_printed_once():
    source = programs.program(programs.dense(8, 8)).replace("dict<", "dict<// why\n").encode()
    assert text.unparse(*text.parse(source), {}) == source


@pytest.mark.parametrize("string", ['"C:\\"', r'"{\"a\": 1}"', '"a, (b]; // c"'])
def test_odd_strings_print_back(string):
    line = f"string y = const()[name = string({string}), val = string({string})];"
    source = programs.program(programs.function("", [line])).encode()
    assert text.unparse(*text.parse(source), {}) == source


def test_a_flexible_input_has_its_smallest_and_its_default_shape(corpus):
    program, _ = text.parse((corpus / "coreml/two_functions.mlmodelc/model.mil").read_bytes())
    shapes = [function.flexible_inputs["input"] for function in program.functions]
    assert shapes == [((0,), (4,)), ((0,), (2,))]
