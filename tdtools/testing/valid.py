"""Draws recipes whose kinds of task, shapes and layouts are like those of real programs."""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from hypothesis import strategies as st

from tdtools.programs.containers.contents import FIRST_TENSOR_SLOT, SCRATCH_SLOT
from tdtools.programs.descriptors.generations import Schema, schema
from tdtools.programs.operations.ports import PORTS, dma_field, l2_field
from tdtools.programs.registers.catalog import catalog
from tdtools.programs.registers.vocabulary import Given
from tdtools.testing.recipes import AXES, PE_KINDS, Data, Recipe, TaskKind, TaskValues

Choices = dict[str, Sequence[Given]]

# Any axis may be as long as in real programs, but these keep a program quick to run.
_MOST_ELEMENTS, _MOST_WEIGHTS = 1 << 16, 1 << 18
_RESIDENT_BYTES = 1 << 20
_LENGTHS = st.sampled_from([1, 8, 32, 64, 128, 375, 1600, 2048]) | st.integers(1, 40)

# Values that real tasks hold, and that do not change a result.
_ALIASES = ("conv_src", "conv_result", "planar_src", "planar_result")
_CACHE_HINTS = {"cache_hint": [2, 4], "cache_hint_reuse": [2, 14], "cache_hint_no_reuse": [2, 12]}
_HINTS: Choices = {
    **{f"header.{name}": [1] for name in ("spl", "tse", "tsr", "live_outs")},
    "header.exe_cycles": [1, 480],
    "header.log_events": [0x400, 0x422],
    "header.debug_log_events": [0x68, 0xFFF800],
    **{l2_field(port, f"alias_{name}"): [1] for port in PORTS for name in _ALIASES},
    **{dma_field(port, name): _CACHE_HINTS[name] for port in PORTS[:2] for name in _CACHE_HINTS},
    "tile_dma_dst.dst_cache_hint": [3, 15],
}
_NE_HINTS: Choices = {
    **{f"common.split_height_{name}": [1, 4] for name in ("pref", "min", "max")},
    "common.acc_double_buffer": [1],
    "common.info_network_id": [1],
    "ne.arg_select": [1],
    "ne.binary_point": [-4],
}
_PE_HINTS: Choices = {"common.patch_width": [5, 7, 9], "common.patch_height": [3, 4, 5]}

# Kinds of task and their numbers of sources. The commonest are listed twice.
_KINDS: Sequence[tuple[TaskKind, int]] = [
    ("copy", 1), ("add", 2), ("conv", 1), ("lut", 1), ("reduce", 1),
    ("add", 2), ("conv", 1), ("add", 1), ("relu", 1), ("reduce", 2),
]  # fmt: skip
_VARIANTS: dict[TaskKind, Choices] = {
    "copy": {"common.out_transpose": [1]},
    "relu": {},
    "lut": {"ne.post_scale": [0.125]},
    "conv": {"ne.bias_enable": [1], "ne.nonlinear_mode": ["relu", "lut"]},
    "add": {
        "pe.condition": ["abs"],
        "pe.pre_scale": [-1.0],
        "pe.scale": [0.5],
        "pe.bias": [1.0],
    },
    "reduce": {
        "pe.pool_mode": ["max"],
        "pe.final_scale": [1 / 128],
        "pe.epsilon": [0.001],
        "pe.post_function": ["reciprocal", "rsqrt", "sqrt"],
    },
}
_TWO_SOURCES = st.fixed_dictionaries(
    {
        "pe.operation": st.sampled_from(["add", "mul", "max", "sum_square"]),
        "pe.second_source": st.sampled_from(["src2", "negated_src2"]),
    }
)
# Real results by DMA mostly have this mode, and then no strides in L2.
_UNBUFFERED_RESULT: TaskValues = {
    "l2.result_buffer_mode": 1,
    **{dma_field("dst", name): 1 for name in ("l2_buffer_mode", "zero_pad_first", "zero_pad_last")},
    **{l2_field("dst", f"{axis}_stride"): 0 for axis in ("row", "channel", "depth", "group")},
}


class _Step(NamedTuple):
    """A task, apart from where its result goes."""

    kind: TaskKind
    sources: list[Data]
    shape: tuple[int, ...]
    options: TaskValues


@st.composite
def valid_recipes(draw: st.DrawFn, target: str | None = None, max_tasks: int = 6) -> Recipe:
    """Draw the values of a valid program, so that a test can break it before loading it."""
    recipe = Recipe(target or draw(st.sampled_from(list(catalog().targets))), weights=bytearray())
    generation = schema(recipe.target)
    groups = (
        draw(st.sampled_from([1, 1, 1, 2, 16])) if generation.find("l2.src1_group_stride") else 1
    )
    lengths: dict[str, int] = {}
    for axis in draw(st.permutations(AXES)):
        lengths[axis] = min(draw(_LENGTHS), _MOST_ELEMENTS // prod(lengths.values(), start=groups))
    source = _data(draw, [lengths[axis] for axis in AXES], groups)._replace(slot=FIRST_TENSOR_SLOT)
    inputs, kept, free_l2 = [source], [source], 0
    for remaining in reversed(range(draw(st.integers(1, max_tasks)))):
        fresh = _data(draw, source.shape, groups)._replace(slot=FIRST_TENSOR_SLOT + len(inputs))
        # A chain only leads to a source of the task's own shape.
        partners = [
            data
            for data in ([fresh, *kept] if len(inputs) < 2 else kept)
            if _fits(data, source) or (_fits(source, data) and not source.chained)
        ]
        kind, sources, shape, options = _step(draw, generation, source, partners)
        if fresh in sources:
            inputs.append(fresh)
        result = _data(draw, shape, groups)
        if not remaining:
            result = result._replace(slot=FIRST_TENSOR_SLOT + len(inputs))
        elif free_l2 + result.size <= _RESIDENT_BYTES and draw(st.booleans()):
            may_chain = kind != "reduce" and "common.out_transpose" not in options
            result = result._replace(offset=free_l2, chained=may_chain and draw(st.booleans()))
            free_l2 += result.size
        else:
            result = result._replace(slot=SCRATCH_SLOT, offset=recipe.scratch_bytes)
            recipe.scratch_bytes += result.size
        if result.slot is not None and draw(st.booleans()):
            options |= _UNBUFFERED_RESULT
        if groups == 1 and draw(st.booleans()):
            options |= {dma_field(port, "group_stride"): 0 for port in ("src1", "dst")}
        recipe.add(kind, sources, result, options)
        if generation.framing == "linked" and draw(st.booleans()):
            recipe.tasks[-1] |= _unused_registers(generation, recipe.tasks[-1])
        kept += [] if result.chained else [result]
        source = result
    tensors = [data.tensor(name, "input") for name, data in zip("xz", inputs, strict=False)]
    recipe.tensors = [*tensors, source.tensor("y", "output")]
    return recipe


def _data(draw: st.DrawFn, shape: Sequence[int], groups: int) -> Data:
    channels, height, width = shape
    by_rows, gap = draw(st.booleans()), draw(st.integers(0, 2))
    return Data(channels, height, width, groups=groups, by_rows=by_rows, gap=gap)


def _unused_registers(generation: Schema, values: TaskValues) -> TaskValues:
    """Return zeros for the other registers, as most real tasks through h13 write every one."""
    used = {generation.values[name].word for name in values}
    unused = (word for word in generation.words if not (word.in_header or word in used))
    return {value.name: 0 for word in unused for value in word.fields}


def _fits(inner: Data, outer: Data) -> bool:
    """Return whether broadcasting gives `inner` the shape of `outer`."""
    return all(size in (1, whole) for size, whole in zip(inner.shape, outer.shape, strict=True))


def _step(draw: st.DrawFn, generation: Schema, source: Data, partners: Sequence[Data]) -> _Step:
    has_pe = "pe" in generation.blocks
    kind, count = draw(st.sampled_from([k for k in _KINDS if has_pe or k[0] not in PE_KINDS]))
    options: TaskValues = {}
    for choices in (_VARIANTS[kind], _PE_HINTS if kind in PE_KINDS else _NE_HINTS, _HINTS):
        options |= _options(draw, generation, choices)
    sources, shape = [source], source.shape
    if count == 2 and partners:
        sources.append(draw(st.sampled_from(partners)))
        shape = max(data.shape for data in sources)
        options |= draw(_TWO_SOURCES)
    if kind == "conv":
        shape, kernel = _convolution(draw, generation, source)
        options |= kernel
    options["common.tile_height"] = min(shape[1], draw(st.sampled_from([shape[1], 16, 32])))
    if kind == "reduce":
        shape = shape[0], 1, 1
    return _Step(
        kind, sources, shape[::-1] if "common.out_transpose" in options else shape, options
    )


def _options(draw: st.DrawFn, generation: Schema, choices: Choices) -> TaskValues:
    # No real task writes the other fp32 fields, which the pe block has from h15.
    pairs = [
        (name, value)
        for name, values in choices.items()
        if (found := generation.find(name)) and (found.field.unit != "fp32" or "final" in name)
        for value in values
    ]
    return (
        dict(draw(st.lists(st.sampled_from(pairs), max_size=len(choices) // 2 + 1)))
        if pairs
        else {}
    )


def _convolution(
    draw: st.DrawFn, generation: Schema, source: Data
) -> tuple[tuple[int, ...], TaskValues]:
    """Draw a convolution's output shape and values."""
    can_pad = "common.pad_left" in generation.values
    side = draw(st.sampled_from([1, 3])) if can_pad or min(source.height, source.width) > 2 else 1
    padding = can_pad * side // 2
    height, width = (size + 2 * padding - side + 1 for size in (source.height, source.width))
    options: TaskValues = {
        **{f"common.kernel_{axis}": side for axis in ("height", "width")},
        **{f"common.pad_{edge}": padding for edge in ("top", "left")},
    }
    if side > 1 and draw(st.booleans()):
        return (source.channels, height, width), options | {"common.unicast_enable": 1}
    most = min(_MOST_ELEMENTS // (height * width), _MOST_WEIGHTS // (source.channels * side**2))
    channels = max(min(draw(_LENGTHS), most // source.groups), 1)
    largest_tile = min(max(channels // generation.lane_count, 1).bit_length() - 1, 5)
    options["common.ocg_size"] = draw(st.integers(0, largest_tile))
    return (channels, height, width), options
