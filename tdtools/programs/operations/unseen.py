"""Finds the values that no real task holds, among those that an operation does not read."""

from collections.abc import Collection
from functools import lru_cache

from tdtools.programs.descriptors.descriptor import Descriptor, depends_on
from tdtools.programs.operations.doubts import Doubts, Unknown
from tdtools.programs.operations.ports import ROUTE_FIELDS, routes_of
from tdtools.programs.registers.fields import UNNAMED, FieldRef
from tdtools.programs.registers.maps import name_matcher

# The steps, the operands or the lanes come from these, and note what they do not understand.
_READ = """
    in_* in2_format out_channels out_depth out_height out_width out_format *_transpose kernel_height
    kernel_width stride_x stride_y pad_left pad_top upsample_x upsample_y num_groups unicast_enable
    ocg_size active_cores fat_tile_enable work_unit_stack fill_lower_cores task_type *_broadcast_*
    src?_type result_type *_base *_base_hi *_stride *_format_mode *_mem_format tile_dma_*_interleave
    src?_relu coeff_enable coeff_size lut_enable master_sparse kernel_format sparse_enable
    ne.palette_enable op_mode kernel_mode ne.bias_enable nonlinear_mode acc_bias ne.post_scale
    pool_mode operation relu_enable relu_max condition post_function *_source pe.bias pe.*scale
    epsilon header.*_slot header.*_slot_enable
"""
# These are known to say only when the work is done, how it is cut up and cached, or what is logged.
_TIMING = """
    header.task_* header.next_* header.*network* header.exe_cycles header.*log_events*
    header.*exceptions header.live_outs header.core_enable header.dependency_* cache_dma.* *_tag
    src?_enable src2_dma_enable dst_enable master_enable master_has_transfer master_last_task
    task_info info_* tile_height *_cache_hint* *_alias_* *_dependen* l2_barrier
"""
_is_free = name_matcher((_READ + _TIMING).split())
# These match the patterns above, and are not understood all the same.
_is_excepted = name_matcher(["index_*", "result2_*", "*_meta_*", "texture_*", "*_config.unnamed"])
_FLAG = (0, 1)
# The values that real tasks hold in fields of unknown use. Any other field must be 0.
_SEEN: dict[str, Collection[int]] = {
    "header.spl header.spc header.dpc header.ts? header.*_loc header.disallow_abort": _FLAG,
    "acc_double_buffer winograd_1d small_source_mode *_buffer_mode dst_zero_pad_*": _FLAG,
    "*_dma_format arg_select kernel_aligned detect_zeros double_int8_enable": _FLAG,
    "kernel_depth stride_z upsample_z": _FLAG,  # on an M1, 0 gave the same as 1
    "split_height_*": range(5),
    "patch_width": (0, *range(4, 10)),
    "patch_height": range(6),
    "unicast_channels": range(1, 1 << 16),
    "dpe_category": range(8),
    "padding_mode": range(3),
    "l2.*_interleave": range(16),
    "binary_point": (0, -4),
    "palette_bits": (0, 1, 2, 4, 6, 8),
    "bias_size post_scale_size palette_size lut_size": (0, 64, 128),
    "*_truncate": (0, 3),
    "*_data_set_id": (0, 14),
    "lut_param[0]": (0, 0x80000000),  # −0 in fp32, beside a ReLU
    "spare": (0, 0xDEAD),
    "unknown.0x13840": (0, 0x100),
}
_SEEN_TESTS = [(name_matcher(names.split()), values) for names, values in _SEEN.items()]
# The bits with no name that real tasks set. Those of the transfers follow what the task waits for.
_SEEN_BITS = {
    "header.buffer_slots.unnamed": 0x30000,
    "header.control.unnamed": 0x8,
    "common.task_config.unnamed": 0x800003,  # bit 23 is named l2_barrier from h16
    "l2.src1_config.unnamed": 0x6000000,
    "ne.kernel_config.unnamed": 0x5000,
    "ne.mac_config.unnamed": 0x8040000,
    "tile_dma_src.src1_config.unnamed": 0xFF00000,
    "tile_dma_src.src2_config.unnamed": 0xFF00000,
    "tile_dma_dst.dst_config.unnamed": 0xFFFC0000,
    "tile_dma_dst.dst_format.unnamed": 0xF0000000,
}


@lru_cache(1 << 13)
def _is_checked(value: FieldRef) -> bool:
    return not value.in_head and (_is_excepted(value.name) or not _is_free(value.name))


@lru_cache(1 << 13)
def _seen(value: FieldRef) -> Collection[int]:
    return next((values for matches, values in _SEEN_TESTS if matches(value.name)), (0,))


@depends_on(lambda value: _is_checked(value) or value.name in ROUTE_FIELDS)
def unseen_values(task: Descriptor) -> tuple[Unknown, ...]:
    """Return the values that no real task holds, except in blocks and sources not in use."""
    doubts, has_src2 = Doubts(task), "src2" in routes_of(task)
    idle = ("ne.", "kernel_dma.") if task.get("common.task_type") else ("pe.",)
    for value, number in task.written():
        name = value.name
        if not _is_checked(value) or name.startswith(idle) or (".src2_" in name and not has_src2):
            continue
        if value.field.name != UNNAMED:
            if number not in (seen := _seen(value)):
                doubts.add(name, f"{seen[0]} to {seen[-1]}" if isinstance(seen, range) else seen)
        elif number & ~(bits := _SEEN_BITS.get(value.array, 0)):
            doubts.add(name, f"a value within the bits {bits:#x}" if bits else [0])
    return doubts.explained()
