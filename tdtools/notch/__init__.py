"""The kernel-DMA notch: its cost model, and the chips that have it.

The M3's figures are Eileen Yoon's ("Getting 50 GB/s Back Out of the ANE", 2026), or straight lines
through her times. docs/notch.md has the evidence for every chip.
"""

from tdtools.notch.cost import (
    Estimate,
    Exposure,
    Standing,
    estimate,
    exposure,
    standing,
    total,
)
from tdtools.notch.profiles import (
    CORES,
    LINE_BYTES,
    M3,
    NOTCH_LINES,
    PROFILES,
    Profile,
    Verdict,
    chip_name,
    profile_for,
)

__all__ = [
    "CORES",
    "LINE_BYTES",
    "M3",
    "NOTCH_LINES",
    "PROFILES",
    "Estimate",
    "Exposure",
    "Profile",
    "Standing",
    "Verdict",
    "chip_name",
    "estimate",
    "exposure",
    "profile_for",
    "standing",
    "total",
    "verdict",
]

# These names are released. tdtools itself reads the figures from a profile.
ESTIMATES_FOR = M3.name
LAP_BYTES = M3.period_bytes
BYTES_PER_US = round(M3.bandwidth_gb_s * 1000)
LAP_US = M3.lap_us
RECOVERY_US_PER_LINE = M3.recovery_us_per_line
CALL_US = M3.call_us
CHIPS = {name: profile.verdict for name, profile in PROFILES.items()}


def verdict(chip: str) -> Verdict:
    """Return what is known of a chip. A Pro or Max part does not share its base chip's verdict."""
    return CHIPS.get(chip_name(chip), "unknown")
