"""The built-in rules."""

from tdtools.notch import M3, Profile
from tdtools.programs.lint.rule import Rule
from tdtools.programs.lint.rules import buffers, container, dma, order, registers, shapes, weights
from tdtools.programs.lint.rules.evidence import partly_checked
from tdtools.programs.lint.rules.notch import notch_rules

__all__ = ["VALIDITY_RULES", "builtin_rules", "partly_checked"]

# These run with --strict, and always on an .anec.
VALIDITY_RULES: tuple[Rule, ...] = (
    order.end_of_network,
    order.bad_dependency,
    order.missing_wait,
    order.broken_chain,
    shapes.bad_shape,
    weights.missing_weights,
    weights.unwritten_lane_size,
    weights.excess_weights,
    weights.overlapping_lanes,
    weights.core_mismatch,
    dma.dma_mismatch,
    dma.bad_slot,
    dma.aliased_strides,
    registers.stray_bits,
    registers.zero_scale,
    buffers.buffer_out_of_bounds,
    buffers.unwritten_read,
    buffers.unused_tensor,
    buffers.l2_overlap,
    buffers.staging_overlap,
    container.slot_order,
    container.header_mismatch,
    container.header_strides,
    container.stride_past_slot,
    container.misplaced_weights,
    container.blob_header,
)


def builtin_rules(profile: Profile = M3) -> tuple[Rule, ...]:
    """Return every built-in rule, with one chip's figures."""
    return (
        *notch_rules(profile),
        weights.kernel_dma_out_of_bounds,
        weights.kernel_dma_empty_lane,
        registers.unknown_register,
        *VALIDITY_RULES,
    )
