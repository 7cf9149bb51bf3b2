"""Register values, offsets and lanes as text."""

from collections.abc import Sequence

from tdtools import notch, wording
from tdtools.output.terminal import Span, Styled
from tdtools.programs.descriptors.packets import Head
from tdtools.programs.program import Program


def offsets_text(offsets: Sequence[int]) -> str:
    """Return the span of some offsets in a task, as in "TD+0x0b4-0x0f0"."""
    first, last = min(offsets), max(offsets)
    return f"TD+{first:#05x}" + ("" if first == last else f"-{last:#05x}")


def head_text(head: Head) -> str:
    """Return what the head of a packet says, such as "run packet: 16 registers"."""
    text = f"{head.kind} packet: {wording.count(len(head.addresses), 'register')}"
    text += "" if head.slot is None else f", plus base slot {head.slot}"
    return text + (f", unknown head bits {head.odd_bits:#x}" if head.odd_bits else "")


def standing_text(estimate: notch.Estimate | None) -> Span:
    """Return where a task stands to the notch."""
    if estimate is None:
        return "no weights"
    if estimate.severity is None:
        return "clear"
    lines = estimate.worst.distance_lines
    if lines == 0:
        return Styled("on it", estimate.severity)
    sign = "+" if lines > 0 else "-"
    return Styled(sign + wording.count(abs(lines), "line"), estimate.severity)


def zone_of(estimate: notch.Estimate | None) -> str:
    """Return the key of ZONES that says where a task stands to the notch."""
    if estimate is None or not estimate.worst.in_notch:
        return "clear"
    return "on" if estimate.worst.on_notch else "near"


def errors_json(program: Program) -> list[dict[str, str]]:
    return [{"path": program.path, "message": error.message} for error in program.errors]
