"""The kernel-DMA notch: its cost model, and the chips that have it.

The M3's figures are Eileen Yoon's ("Getting 50 GB/s Back Out of the ANE", 2026), or straight lines
through her times. docs/notch.md has the evidence for every chip.
"""

from tdtools.notch.cost import Estimate, Exposure, Standing, estimate, exposure, standing, total
from tdtools.notch.profiles import CORES, LINE_BYTES, M3, Profile, profile_for

__all__ = [
    "CORES",
    "LINE_BYTES",
    "M3",
    "Estimate",
    "Exposure",
    "Profile",
    "Standing",
    "estimate",
    "exposure",
    "profile_for",
    "standing",
    "total",
]
