"""Which tasks can be computed. Any value that no whole program has explained is refused."""

from collections.abc import Iterator
from functools import cache

from tdtools.errors import RunError
from tdtools.programs.descriptors.descriptor import Descriptor
from tdtools.programs.flow.ports import FORMAT_FIELDS, l2_field, ports_of, routes_of
from tdtools.programs.lanes import Kernel, kernel_of, looks_up
from tdtools.programs.operations import reduces, task_shapes
from tdtools.programs.registers.fields import UNNAMED, FieldRef
from tdtools.programs.registers.maps import name_matcher
from tdtools.programs.simulator.memory import TYPES

# The flow, the kernel or the arithmetic reads these, or the checks below do.
_READ = """
    in_* in2_format out_* kernel_* stride_? pad_left pad_top upsample_? num_groups unicast_enable
    ocg_size active_cores fill_lower_cores task_type *_broadcast_* src?_transpose pe_out_transpose
    src?_type result_type *_base *_base_hi *_stride *_interleave *_format_mode *_mem_format coeff_*
    lut_enable master_* op_mode ne.bias_enable nonlinear_mode acc_bias ne.post_scale sparse_enable
    binary_point arg_select padding_mode pool_mode operation condition post_function *_source
    pe.bias *scale epsilon
"""
# Real programs come out right without these, which say how or when the work is done.
_IGNORED = """
    header.* cache_dma.* src?_enable src2_dma_enable dst_enable *_cache_hint* *_crh *_tag
    *_data_set* *_dependen* *_transfer_id prefetch_* *trace_* *barrier* context_switch_* info_*
    task_info dpe_category tile_height overlap overlap_pad_* patch_* split_height_* fat_tile_enable
    *work_unit* small_source_mode unicast_channels acc_double_buffer *_alias_* *_buffer_mode
    *_dma_format *_truncate *_cmp_vec* dst_zero_pad_* dst_bypass_eow spare bias_size post_scale_size
    palette_size lut_size palette_bits detect_zeros double_int8_enable
"""
# These match the patterns above, and are not understood all the same.
_REFUSED = "*_zero_point index_* result2_* *_meta_* texture_*"
_is_allowed, _is_refused = name_matcher((_READ + _IGNORED).split()), name_matcher(_REFUSED.split())
# The bits with no name that real tasks set in the blocks that compute.
_SEEN_BITS = {"ne.kernel_config.unnamed": 0x5000, "ne.mac_config.unnamed": 1 << 27}
_FLOATS = ("pe.pre_scale", "pe.scale", "pe.bias")
_REDUCTION = {"pe.final_scale": 1, "pe.epsilon": 0}
_WINDOW = ("common.kernel_height", "common.kernel_width", "common.stride_y", "common.stride_x")


def check_supported(task: Descriptor) -> None:
    """Raise RunError, which names a field and its value, unless a task can be computed."""
    for field in _unsupported(task):
        raise refusal(task, field)


def refusal(task: Descriptor, field: str) -> RunError:
    """Return the error for a field whose effect is not known."""
    if task.get(field) is None:
        return RunError(f"{task.describe(field)}, and its default is not known")
    return RunError(f"{task.describe(field)}, which is not understood here")


def unknown_format(task: Descriptor, kernel: Kernel) -> str | None:
    """Return a field with which a convolution's weights cannot be unpacked."""
    if kernel.unknown:
        return kernel.unknown
    if not kernel.is_sparse:
        return next((name for name in _WINDOW[2:] if task.get(name) != 1), None)
    # Tiles of under 4 channels are reported to be stored wider.
    narrowest = min(
        size for core in range(kernel.cores) for starts, size in kernel.runs(core) if starts
    )
    faults = {
        "ne.sparse_enable": not task.get("ne.sparse_enable"),
        "ne.kernel_format": kernel.element_type != "fp16",
        "common.stride_x": kernel.stride not in ((1, 1), (2, 2)),
        "common.ocg_size" if kernel.tile_size < 4 else "common.out_channels": narrowest < 4,
        "kernel_dma.kernel_ocg_stride": kernel.ocg_stride,
    }
    return next((field for field, is_fault in faults.items() if is_fault), None)


def _unsupported(task: Descriptor) -> Iterator[str]:
    on_cores = not task.get("common.task_type")
    for port in ports_of(task):
        if port.unknown:
            yield port.unknown
        if port.element_type not in TYPES:
            yield FORMAT_FIELDS[port.name]
        if port.route == "dma_alt" and (port.name == "dst" or not port.l2):
            yield l2_field(port.name, "type" if port.name == "dst" else "interleave")
    idle = ("pe.",) if on_cores else ("ne.", "kernel_dma.")  # their registers are left over
    has_src2 = "src2" in routes_of(task)
    for ref, number in task.written():
        is_used = not ref.name.startswith(idle) and (has_src2 or ".src2_" not in ref.name)
        if is_used and number & _unknown_bits(ref):
            yield ref.name
    above_1 = ("common.kernel_depth", "common.stride_z", "common.upsample_x", "common.upsample_y")
    yield from (name for name in above_1 if (task.get(name) or 1) > 1)
    yield from _unsupported_ne(task) if on_cores else _unsupported_pe(task)


@cache
def _unknown_bits(ref: FieldRef) -> int:
    """Return the bits of a value that may change a result in a way that is not known."""
    if ref.in_head or (ref.word.known and not ref.word.named):
        return 0
    if ref.field.name == UNNAMED:
        return ~_SEEN_BITS.get(ref.name, 0) if ref.name.startswith(("ne.", "pe.")) else 0
    return 0 if _is_allowed(ref.name) and not _is_refused(ref.name) else -1


def _unsupported_ne(task: Descriptor) -> Iterator[str]:
    mode, kernel = task.label("ne.op_mode"), kernel_of(task)
    source, result = task_shapes(task)
    choices = {
        "ne.op_mode": mode in ("conv", "bypass", "max"),
        "ne.nonlinear_mode": task.label("ne.nonlinear_mode"),
        "ne.acc_bias": task.get("ne.acc_bias") is not None,
        "ne.post_scale": task.get("ne.post_scale") is not None,
        "ne.binary_point": task.get("ne.binary_point") in (None, 0, -4),
        "ne.arg_select": task.get("ne.arg_select") in (None, 0, 1),
        "common.pe_routing": not task.get("common.pe_routing"),
        "kernel_dma.lut_enable": not (looks_up(task) and task.get("kernel_dma.lut_enable"))
        or task.get("kernel_dma.lut_base.slot") is not None,
    }
    yield from (field for field, is_known in choices.items() if not is_known)
    if kernel:
        yield from filter(None, [unknown_format(task, kernel)])
        is_padded = (
            kernel.height * kernel.width > 1
            or source[1:] != result[1:]
            or task.get("common.pad_top")
            or task.get("common.pad_left")
        )
        yield from ["l2.padding_mode"] * bool(is_padded and task.get("l2.padding_mode"))
        yield from ["common.out_depth"] * (source.depth != result.depth)
        return
    yield from filter(task.get, ["ne.bias_enable"])
    if mode != "bypass" and not task.get("common.unicast_enable") and source.channels != 1:
        yield "common.unicast_enable"
    if mode == "max" and not (source.channels or 0) % (result.channels or 1):
        source = source._replace(channels=result.channels)
    yield from _unless_elementwise(task, source == result)


def _unsupported_pe(task: Descriptor) -> Iterator[str]:
    kind, operation = task.label("common.task_type") or "", task.label("pe.operation")
    is_unary, has_src2 = kind.endswith("unary"), "src2" in routes_of(task)
    choices = {
        "pe.second_source": is_unary != has_src2 and task.label("pe.second_source"),
        "pe.operation": operation in ("add", "sum_square")[: 1 + (kind != "gain_offset")]
        or (operation and kind.endswith("binary")),
        "pe.condition": task.label("pe.condition") in ("none", "abs"),
        "pe.pool_mode": not reduces(task) or task.label("pe.pool_mode") in ("sum", "max"),
        "pe.post_function": task.label("pe.post_function")
        in ("none", "reciprocal", "rsqrt", "sqrt")[: 4 if reduces(task) else 1],
    }
    yield from (field for field, is_known in choices.items() if not is_known)
    for name in (*_FLOATS, *_REDUCTION):
        ref, number = task.layout.schema.values[name], task.get_float(name)
        # No real task writes those that are fp32, final_scale aside.
        is_unseen = (
            ref.field.unit == "fp32" and name != "pe.final_scale" and task.get(name) != ref.default
        )
        if (
            number is None
            or is_unseen
            or not (reduces(task) or number == _REDUCTION.get(name, number))
        ):
            yield name
    source, result = task_shapes(task)
    yield from _unless_elementwise(task, reduces(task) or source == result)


def _unless_elementwise(task: Descriptor, keeps_shape: bool) -> Iterator[str]:
    """Yield what gives a window or another shape to a task that takes one element at a time."""
    yield from (name for name in _WINDOW if task.get(name) != 1)
    yield from filter(task.get, ["common.pad_top", "common.pad_left"])
    if not keeps_shape:
        axes = reversed(task_shapes(task)[0]._fields)
        yield from (
            f"common.out_{a}"
            for a in axes
            if task.get(f"common.in_{a}") != task.get(f"common.out_{a}")
        )
