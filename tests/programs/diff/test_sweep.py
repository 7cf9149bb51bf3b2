"""`tdtools diff --sweep`."""

import html
import subprocess
import sys

import pytest

import tdtools
from fixtures.build import dense, relu

PUBLISHED = [f"fixtures/d{d}.hwx" for d in (2044, 2048, 2052)]
BY_CHANNELS = ("--sweep", "common.in_channels")


@pytest.fixture
def files(save):
    """Saves `tasks(d)` for each d."""

    def write(ds, tasks, target="h15"):
        return [save(tdtools.build_file(target, tasks(d)), f"d{d}.hwx") for d in ds]

    return write


def changes(document, task=0):
    return {change["name"]: change for change in document["tasks"][task]["changes"]}


def line(slope, intercept=0, divisor=1):
    return {"slope": slope, "intercept": intercept, "divisor": divisor}


def words(text):
    return " ".join(text.split())


def test_the_published_sweep_as_text(cli, golden):
    result = cli("diff", *PUBLISHED, "--sweep", "D=2044,2048,2052")
    assert (result.status, result.err) == (1, "")
    golden("sweep_published", result.out)


@pytest.mark.parametrize("prefix", ["", "h15_"])
@pytest.mark.parametrize("spec", ["D=2052,0x7fc,2048", "common.in_channels"])
def test_the_published_sweep_as_json(cli, prefix, spec):
    paths = {d: f"fixtures/{prefix}d{d}.hwx" for d in (2052, 2044, 2048)}
    document = cli("diff", *paths.values(), "--sweep", spec, "--format", "json").json
    assert document["files"] == [paths[d] for d in sorted(paths)]
    assert document["sweep"]["values"] == [2044, 2048, 2052]
    found = changes(document)
    assert found["header.exe_cycles"]["fit"] == line(1, -84, 4)
    assert found["header.exe_cycles"]["points"] == 3
    assert found["header.exe_cycles"]["range"] == [2044, 2052]
    assert found["kernel_dma.coeff_size[15]"]["fit"] == line(512)
    assert found["kernel_dma.coeff_base[3]"]["fit"] == line(3 * 512)
    assert found["l2.src1_row_stride"]["fit"] == line(16)
    assert found["l2.result_base"]["values"] == [0x8FC0, 0x9000, 0x9050]
    assert found["l2.result_base"]["fit"] is found["l2.result_base"]["partial_fit"] is None
    [prediction] = document["predictions"]
    assert prediction["period"] == {"first": 2048, "step": 2048}
    assert prediction["notches"][0] == {
        "laps": 1,
        "on": [2048, 2048],
        "inside": [2017, 2079],
        "clear_below": 2016,
        "clear_above": 2080,
    }


def test_real_h14_streams(cli, corpus):
    paths = [corpus / f"streams/h14_matmul_m1_k{k}_n4096.bin" for k in (8192, 2048, 4096)]
    document = cli("diff", *paths, "--raw", "h14", *BY_CHANNELS, "--format", "json").json
    assert document["sweep"]["values"] == [2048, 4096, 8192]
    assert document["sweep"]["indices"] == [1, 1, 1]
    found = changes(document, 1)
    assert found["kernel_dma.coeff_size[0]"]["fit"] == line(4096 // 16 * 2)
    # The published D/4 − 21 holds at 2048, and would give 1003 at 4096.
    assert found["header.exe_cycles"]["values"][:2] == [491, 983]
    assert found["header.exe_cycles"]["fit"] is None
    on = [each["on"][0] for each in document["predictions"][0]["notches"]]
    assert on == [2048, 4096, 6144, 8192, 10240]


def test_a_plain_diff_has_no_fits(cli):
    document = cli("diff", *PUBLISHED, "--format", "json").json
    assert "sweep" not in document
    assert "fit" not in changes(document)["common.in_channels"]


def test_200_files_are_a_row_a_value(cli, files, golden):
    def tasks(d):
        stride = 16 * d + 64 * (d in (2048, 4096))
        others = {"header.exe_cycles": d * 491 // 2048, "l2.result_base": d // 1000 * 0x4000}
        return [dense("h15", d, 4096) | others | {"l2.src1_row_stride": stride}]

    paths = files(range(4784, 1584, -16), tasks)
    text = cli("diff", *paths, *BY_CHANNELS).out
    golden("sweep_200_files", text)
    assert len(text.splitlines()) < 30 and max(map(len, text.splitlines())) <= 100
    stride = changes(cli("diff", *paths, *BY_CHANNELS, "--format=json").json)["l2.src1_row_stride"]
    assert (stride["fit"], stride["partial_fit"]) == (None, line(16))
    assert (stride["points"], stride["exceptions"]) == (198, [2048, 4096])


def test_two_points_make_no_formula_and_no_prediction(cli):
    text = cli("diff", *PUBLISHED[:2], PUBLISHED[0], *BY_CHANNELS).out
    assert "too few points" in text and "nothing is predicted" in text
    assert "512·D" not in text and "not linear" not in text


@pytest.mark.parametrize(
    ("base", "formula"),
    [
        (lambda n, i: 64 * (n * i + 2 * i + n + 1), "64·N·i + 64·N + 128·i + 64"),
        (lambda n, i: 64 * (1000 - 3 * n // 128), "−3·N/2 + 64000"),
        (lambda n, i: 64 * n * (16 - i), "−64·N·i + 1024·N"),
    ],
)
def test_formulas_across_lanes(cli, files, base, formula):
    def tasks(n):
        return [
            dense("h15", 64, 64) | {f"kernel_dma.coeff_base[{i}]": base(n, i) for i in range(16)}
        ]

    text = cli("diff", *files((128, 256, 512), tasks), "--sweep", "N=128,256,512").out
    assert f"kernel_dma.coeff_base[0-15] {formula} 3 points, N = 128–512" in words(text)


def test_the_heaviest_task_is_read_unless_another_is_named(cli, files):
    paths = files((64, 128, 256), lambda d: [dense("h15", 512 - d, 16), dense("h15", d, 4096)])
    for option, values, task in (((), [64, 128, 256], 1), (("--task", 0), [256, 384, 448], 0)):
        document = cli("diff", *paths, *BY_CHANNELS, *option, "--format", "json").json
        assert document["sweep"]["values"] == values
        assert document["predictions"][0]["tasks"] == [[task] * 3]
        assert len(document["predictions"]) == (1 if option else 2)


def test_a_heaviest_task_that_moves_is_pointed_out(cli, files):
    paths = files((64, 256, 512), lambda d: [dense("h15", 128, 64), dense("h15", d, 64)])
    assert "not the same in all (0-1; --task" in words(cli("diff", *paths, *BY_CHANNELS).out)


def test_layers_pair_by_position_though_shapes_recur(cli, files):
    paths = files((64, 128, 256), lambda d: [dense("h15", d * k, 2 * d * k) for k in (1, 2, 4)])
    document = cli("diff", *paths, "--sweep", "D=64,128,256", "--format", "json").json
    assert [task["indices"] for task in document["tasks"]] == [[n] * 3 for n in range(3)]
    assert [changes(document, n)["common.in_channels"]["fit"] for n in range(3)] == [
        line(1),
        line(2),
        line(4),
    ]
    assert "procedures" not in [change["name"] for change in document["container"]]


def test_a_task_that_some_files_lack(cli, files):
    paths = files(
        (64, 128, 192, 256), lambda d: [dense("h15", d, 64), relu("h15", d)][: 1 + (d > 64)]
    )
    text = words(cli("diff", *paths, *BY_CHANNELS).out)
    assert "D 3 of 4 points, D = 128–256" in text
    assert "no such task at D = 64" in text
    assert "1 task changed and 1 task not in every file." in text


def test_nothing_is_clear_while_a_lane_has_no_formula(cli, files):
    def tasks(d):
        return [dense("h15", d, 4096) | {"kernel_dma.coeff_size[15]": 64 * d * d}]

    document = cli("diff", *files((16, 32, 64), tasks), *BY_CHANNELS, "--format", "json").json
    linear, curved = document["predictions"]
    assert (curved["lanes"], curved["fit"], curved["notches"]) == ([15], None, [])
    assert linear["notches"][0]["on"] == [2048, 2048]
    assert linear["notches"][0]["clear_below"] is linear["notches"][0]["clear_above"] is None


def test_a_bias_moves_the_notch_off_every_whole_size(cli, files):
    def tasks(d):
        sizes = {f"kernel_dma.coeff_size[{i}]": 512 * d + 128 for i in range(16)}
        return [dense("h15", d, 4096) | sizes]

    text = words(cli("diff", *files((1024, 2048, 3000), tasks), *BY_CHANNELS).out)
    assert "No D makes that a multiple of 1 MiB" in text
    assert "1 MiB - 2016–2079 2015 2080" in text


@pytest.mark.parametrize(
    ("inputs", "times", "ds"),
    [(8000, 1, (512, 1024, 2048)), (2048, 1, (4008, 4088, 8008)), (2560, 3, (512, 1024, 2048))],
)
def test_lanes_grow_by_whole_output_channels(cli, files, inputs, times, ds):
    def lines_off(d):
        return abs((times * d + 15) // 16 * inputs * 2 // 64 - 16384)

    def ends(found):
        return [found[0], found[-1]] if found else None

    paths = files(ds, lambda d: [dense("h15", inputs, times * d)])
    arguments = ["diff", *paths, "--sweep", "D=" + ",".join(map(str, ds))]
    inside = [d for d in range(1, 5000) if lines_off(d) < 256]
    assert cli(*arguments, "--format", "json").json["predictions"][0]["notches"][0] == {
        "laps": 1,
        "on": ends([d for d in inside if lines_off(d) == 0]),
        "inside": ends(inside),
        "clear_below": inside[0] - 1,
        "clear_above": inside[-1] + 1,
    }
    assert "rounds the output channels up to a multiple of 16" in words(cli(*arguments).out)


def test_equal_lanes_share_no_prediction_if_only_one_task_grows_in_steps(cli, files):
    paths = files((512, 1024, 2048), lambda d: [dense("h15", d, 8000), dense("h15", 8000, d)])
    found = cli("diff", *paths, *BY_CHANNELS, "--format", "json").json["predictions"]
    # The notch begins above 1,032,192 bytes: 1032 × 1000 lies below that, and 1040 × 1000 does not.
    assert [each["notches"][0]["clear_below"] for each in found] == [1032, 1024]


@pytest.mark.parametrize("output", ["text", "html"])
def test_a_prediction_names_the_files_that_contradict_it(cli, files, output):
    paths = files((1024, 2048, 3072, 4096), lambda d: [dense("h15", d, 4096 + 512 * (d == 2048))])
    text = words(html.unescape(cli("diff", *paths, *BY_CHANNELS, "--format", output).out))
    assert "512·D bytes (3 of 4 points, D = 1024–4096; wrong at D = 2048)." in text
    assert f"except {4608 // 16 * 2048 * 2:#x} at D = 2048" in text


@pytest.mark.parametrize("output", ["text", "html"])
def test_lanes_that_a_filter_hides_are_not_called_constant(cli, files, output):
    paths = files(
        (1024, 2048, 4096),
        lambda d: [dense("h15", d, 4096), relu("h15", 8) | {"common.in_width": d}],
    )
    result = cli("diff", *paths, *BY_CHANNELS, "--field", "common.in_width", "--format", output)
    assert "no lane of the tasks that differ in the chosen values changes" in words(result.out)


def test_a_lane_that_stays_on_the_notch_explains_why_nothing_is_clear(cli, files):
    def tasks(d):
        return [dense("h15", d, 4096) | {"kernel_dma.coeff_size[0]": 1 << 20}]

    text = words(cli("diff", *files((1000, 2000, 3000), tasks), *BY_CHANNELS).out)
    assert "That is on the notch, so no D is clear." in text
    assert "1 MiB 2048 2017–2079 - -" in text


def test_a_sweep_without_weights(cli, files):
    text = words(cli("diff", *files((8, 16, 40), lambda d: [relu("h15", d)]), *BY_CHANNELS).out)
    assert "common.out_channels D 3 points, D = 8–40" in text
    assert "no lane of the chosen tasks changes size" in text


def test_equal_files_are_the_same(cli):
    result = cli("diff", *PUBLISHED[:1] * 3, "--sweep", "D=1,2,3")
    assert result.status == 0 and "No difference, in 1 task." in result.out


def test_a_file_that_is_cut_off_is_never_the_same(cli, save):
    stream = tdtools.build_task("h15", dense("h15", 64, 64))
    stream += bytes(-len(stream) % 16)
    paths = [save(stream, "a"), save(stream, "b"), save(stream + stream[:40], "c")]
    result = cli("diff", *paths, "--raw", "h15", "--sweep", "D=1,2,3")
    assert result.status == 2
    assert "Incomplete: 1 file could not be decoded in full." in result.out


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--sweep D=1,2", "2 values for 3 files"),
        ("--sweep D=1,2,x", "'x' is not a whole number"),
        ("--sweep D=1,2,2.5", "'2.5' is not a whole number"),
        ("--sweep D=1,2," + "9" * 20, "is not a whole number from 0 to"),
        ("--sweep D=", "'' is not a whole number"),
        ("--sweep =1,2,3", "a name such as D"),
        ("--sweep i=1,2,3", "i is taken"),
        ("--sweep 1,2,3", "as in D=2044,2048,2052"),
        ("--sweep=", "as in D=2044,2048,2052"),
        ("--sweep D=5,5,5", "D is 5 in every file"),
        ("--sweep common.out_channels", "is 4096 in every file"),
        ("--sweep common.in_channel", "did you mean common.in_channels"),
        ("--sweep unknown.0x7770", "task 0 does not write unknown.0x7770"),
        ("--sweep D=1,2,3 --task 1", "there is no task 1"),
        ("--sweep common.in_channels --task -1", "--task -1"),
        ("--task 0", "needs --sweep"),
    ],
)
def test_bad_arguments(cli, options, cause):
    status, out, err = cli("diff", *PUBLISHED, *options.split())
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert cause in err


@pytest.mark.parametrize("command", ["diff", "lint"])
def test_plain_commands_import_neither_sweeps_nor_pages(cli, command):
    script = "import sys; from tdtools.cli.main import run; run(sys.argv[1:]); print(*sys.modules)"
    arguments = [sys.executable, "-c", script, command, *PUBLISHED[: 1 + (command == "diff")]]
    modules = subprocess.check_output(arguments, text=True).splitlines()[-1].split()
    assert f"tdtools.programs.{command}.report" in modules
    unwanted = ("jinja2", "tdtools.output.html", "tdtools.programs.diff.sweep")
    assert not [name for name in modules if name.startswith(unwanted)]
