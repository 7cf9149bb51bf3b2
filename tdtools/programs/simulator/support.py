"""Which tasks can be computed. Any value that no whole program has explained is refused."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache

from tdtools.errors import RunError
from tdtools.programs.descriptors.descriptor import Descriptor
from tdtools.programs.flow.ports import FORMAT_FIELDS, l2_field, ports_of, routes_of
from tdtools.programs.lanes import Kernel, kernel_of
from tdtools.programs.operations import Shape, reduces, task_shapes
from tdtools.programs.program import Program, Task
from tdtools.programs.registers.fields import UNNAMED, FieldRef
from tdtools.programs.registers.maps import name_matcher
from tdtools.programs.simulator.memory import TYPES

MAX_MEMORY_BYTES = 4 << 30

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
_REFUSED = """
    *_zero_point index_* result2_* *_meta_* texture_* post_scale_enable palette_enable
    kernel_dma.bias_enable
"""
_is_allowed, _is_refused = name_matcher((_READ + _IGNORED).split()), name_matcher(_REFUSED.split())
# The bits with no name that real tasks set in the blocks that compute.
_SEEN_BITS = {"ne.kernel_config.unnamed": 0x5000, "ne.mac_config.unnamed": 1 << 27}
_WINDOW = ("common.kernel_height", "common.kernel_width", "common.stride_y", "common.stride_x")
_PADDING = ("common.pad_top", "common.pad_left")
_AT_MOST_1 = ("common.kernel_depth", "common.stride_z", "common.upsample_x", "common.upsample_y")

# Fields, each with whether its value is understood.
Checks = dict[str, object]


@contextmanager
def about(program: Program, task: Task | None = None) -> Iterator[None]:
    """Say which file and task an error is about."""
    try:
        yield
    except RunError as error:
        where = f"{program.path}: task {task.index}" if task else program.path
        raise RunError(f"{where}: {error}") from None


def check_supported(task: Descriptor) -> None:
    """Raise RunError, which names a field and its value, unless a task can be computed."""
    if field := next(filter(None, _unsupported(task)), None):
        if task.get(field) is None:
            raise RunError(f"{task.describe(field)}, and its default is not known")
        number = task.get_float(field)
        cause = task.describe(field) if number is None else f"{field} is {number:g}"
        raise RunError(f"{cause}, which is not understood here")


def first_failing(checks: Mapping[str, object]) -> str | None:
    """Return the first field whose check is false."""
    return next((field for field, passes in checks.items() if not passes), None)


def unknown_format(task: Descriptor, kernel: Kernel) -> str | None:
    """Return a field with which a convolution's weights cannot be unpacked."""
    if kernel.unknown:
        return kernel.unknown
    # If the last outputs do not divide among the lanes, their tiles would differ between lanes.
    rest = 0 if kernel.keeps_tile_size else kernel.outputs % (kernel.tile_size * kernel.cores)
    checks: Checks = {"common.ocg_size": rest < kernel.cores or rest % kernel.cores == 0}
    if not kernel.is_sparse:
        return first_failing(checks | {name: task.get(name) == 1 for name in _WINDOW[2:]})
    # Tiles of under 4 channels are reported to be stored wider.
    sizes = (size for core in range(kernel.cores) for starts, size in kernel.runs(core) if starts)
    sparse = {
        "ne.sparse_enable": task.get("ne.sparse_enable"),
        "ne.kernel_format": kernel.element_type == "fp16",
        "common.stride_y": task.get("common.stride_y") in (1, 2),
        "common.stride_x": task.get("common.stride_x") == task.get("common.stride_y"),
        "common.ocg_size": kernel.tile_size >= 4,
        "common.out_channels": min(sizes) >= 4,
        "kernel_dma.kernel_ocg_stride": not kernel.ocg_stride,
    }
    return first_failing(checks) or first_failing(sparse)


def _unsupported(task: Descriptor) -> Iterator[str | None]:
    """Yield the fields that are not understood, and None for each group of them that is."""
    on_cores = not task.get("common.task_type")
    if task.label("l2.result_type") == "dma_alt":
        yield "l2.result_type"
    for port in ports_of(task):
        yield port.unknown
        if port.element_type not in TYPES:
            yield FORMAT_FIELDS[port.name]
        if port.route == "dma_alt" and not port.l2:
            yield l2_field(port.name, "interleave")
    idle = ("pe.",) if on_cores else ("ne.", "kernel_dma.")  # their registers are left over
    has_src2 = "src2" in routes_of(task)
    for ref, number in task.written():
        is_used = not ref.name.startswith(idle) and (has_src2 or ".src2_" not in ref.name)
        if is_used and number & _unknown_bits(ref):
            yield ref.name
    yield from (name for name in _AT_MOST_1 if (task.get(name) or 1) > 1)
    yield first_failing(_ne_checks(task) if on_cores else _pe_checks(task))


@cache
def _unknown_bits(ref: FieldRef) -> int:
    """Return the bits of a value that may change a result in a way that is not known."""
    if ref.in_head or (ref.word.known and not ref.word.named):
        return 0
    if ref.field.name == UNNAMED:
        return ~_SEEN_BITS.get(ref.name, 0) if ref.name.startswith(("ne.", "pe.")) else 0
    return 0 if _is_allowed(ref.name) and not _is_refused(ref.name) else -1


def _ne_checks(task: Descriptor) -> Checks:
    mode, (source, result) = task.label("ne.op_mode"), task_shapes(task)
    checks: Checks = {
        "ne.op_mode": mode in ("conv", "bypass", "max"),
        "ne.nonlinear_mode": task.label("ne.nonlinear_mode"),
        "ne.acc_bias": task.get("ne.acc_bias") is not None,
        "ne.post_scale": task.get("ne.post_scale") is not None,
        "ne.binary_point": task.get("ne.binary_point") in (None, 0, -4),
        "ne.arg_select": task.get("ne.arg_select") in (None, 0, 1),
        "common.pe_routing": not task.get("common.pe_routing"),
    }
    if kernel := kernel_of(task):
        has_window = kernel.height * kernel.width > 1 or source[1:] != result[1:]
        is_padded = has_window or any(map(task.get, _PADDING))
        checks["l2.padding_mode"] = not (is_padded and task.get("l2.padding_mode"))
        checks["common.out_depth"] = source.depth == result.depth
        field = unknown_format(task, kernel)
        return checks | ({field: False} if field else {})
    checks["ne.bias_enable"] = not task.get("ne.bias_enable")
    if mode != "bypass" and source.channels != 1:
        checks["common.unicast_enable"] = task.get("common.unicast_enable")
    if mode == "max" and (source.channels or 0) % (result.channels or 1) == 0:
        source = source._replace(channels=result.channels)
    return checks | _elementwise_checks(task, source, result)


def _pe_checks(task: Descriptor) -> Checks:
    kind = task.label("common.task_type") or ""
    operations = {"add"} if kind == "gain_offset" else {"add", "sum_square"}
    operations |= {"mul", "max", "min"} if kind.endswith("binary") else set()
    needs_src2, is_reduction = not kind.endswith("unary"), reduces(task)
    checks: Checks = {
        "pe.second_source": task.label("pe.second_source")
        and needs_src2 == ("src2" in routes_of(task)),
        "pe.operation": task.label("pe.operation") in operations,
        "pe.condition": task.label("pe.condition") in ("none", "abs"),
    }
    for name in ("pe.pre_scale", "pe.scale", "pe.bias", "pe.final_scale", "pe.epsilon"):
        checks[name] = task.get_float(name) is not None
    for name in ("pe.pre_scale", "pe.epsilon"):  # no real task writes these as fp32
        ref = task.layout.schema.values[name]
        if ref.field.unit == "fp32" and task.get(name) != ref.default:
            checks[name] = False
    source, result = task_shapes(task)
    if is_reduction:
        checks["pe.pool_mode"] = task.label("pe.pool_mode") in ("sum", "max")
        checks["pe.post_function"] = task.label("pe.post_function")
    else:
        checks["pe.post_function"] = task.label("pe.post_function") == "none"
        checks["pe.final_scale"] = task.get_float("pe.final_scale") == 1
        checks["pe.epsilon"] = task.get_float("pe.epsilon") == 0
    return checks | _elementwise_checks(task, source, source if is_reduction else result)


def _elementwise_checks(task: Descriptor, source: Shape, result: Shape) -> Checks:
    """Check that a task which takes one element at a time has no window, and keeps its shape."""
    lengths = zip(Shape._fields, source, result, strict=True)
    return {
        **{name: task.get(name) == 1 for name in _WINDOW},
        **{name: not task.get(name) for name in _PADDING},
        **{f"common.out_{axis}": given == wanted for axis, given, wanted in lengths},
    }
