"""Chip profiles: whether a chip has the notch, and the figures of its cost model."""

import json
import os
import re
import sys
import tomllib
from dataclasses import dataclass
from functools import cached_property
from math import ceil
from pathlib import Path
from typing import Literal

from tdtools.documents import bounded, checked, faults_in, parse_toml, toml_text
from tdtools.errors import UsageError, did_you_mean

Verdict = Literal["affected", "reported unaffected", "unknown"]

LINE_BYTES = 64
CORES = 16
NOTCH_LINES = 256
PROFILE_VERSION = 1

_DEFAULT = "m3"
_SHIPPED = tomllib.loads(Path(__file__).with_name("chips.toml").read_text(encoding="utf-8"))
_APPLE_CHIP = re.compile(r"m[1-9](-pro|-max|-ultra)?|a[12]\d(-[xz])?(-bionic|-pro)?")
_NO_EVIDENCE = "No public measurement of it is known."


@dataclass(frozen=True)
class Profile:
    """What is known of one chip. `measured` names its own figures; the rest follow the M3's.

    `note` is printed beside the estimates, to say what the figures rest on.
    """

    name: str
    verdict: Verdict
    evidence: str
    measured: tuple[str, ...]
    bandwidth_gb_s: float
    call_us: float
    period_bytes: int
    lap_us: float | None  # None for a chip that shows no dip
    recovery_us_per_line: float | None
    note: str = ""

    def __hash__(self) -> int:
        return hash(self.name)  # it keys a cache once per task, so the figures are left out

    @property
    def title(self) -> str:
        """The chip's name in prose, such as "M4 Max"."""
        return _title(self.name)

    @property
    def estimates_for(self) -> str:
        """The name of the profile that gave the figures."""
        return self.name if self.measured else _DEFAULT

    @property
    def estimates_on(self) -> str:
        """The words that go with an estimated time, such as "on an M4 Max"."""
        title = _title(self.estimates_for)
        return f"on an {title}" if re.match(r"[AM]\d", title) else f"on the {title}"

    @property
    def caveat(self) -> str:
        """What to bear in mind about the figures, such as that they are another chip's, or ""."""
        borrowed = (
            "" if self.measured else f"The {self.title} has no figures, so the M3's are used."
        )
        return f"{borrowed} {self.note}".strip()

    @property
    def summary(self) -> str:
        """What is known of the chip and whose figures it uses, in a sentence or a few."""
        known = {
            "affected": f"The {self.title} is known to be affected by the notch.",
            "reported unaffected": (
                f"The {self.title} is reported unaffected, so the notch is only a note."
                f" {self.evidence}"
            ),
            "unknown": f"It is unknown whether the {self.title} is affected by the notch.",
        }[self.verdict]
        return f"{known} {self.caveat}".rstrip()

    @property
    def is_unaffected(self) -> bool:
        """Whether the notch is only worth a note on this chip."""
        return self.verdict == "reported unaffected"

    @property
    def notch_name(self) -> str:
        """The notch's name in headings, such as "1 MiB notch"."""
        return f"{self.laps_text(1)} notch"

    def laps_text(self, laps: int) -> str:
        """Return the size of so many laps, such as "2 MiB"."""
        return f"{laps * self.period_bytes / (1 << 20):g} MiB"

    @cached_property
    def notch_lines(self) -> int:
        """How far the notch reaches to either side: the M3's 256 lines, or as far as its loss."""
        if self.lap_us is None or self.recovery_us_per_line is None:
            return NOTCH_LINES
        excess = self.lap_us - self.stream_us(self.period_bytes)
        widest = self.period_bytes // LINE_BYTES // 4
        return max(NOTCH_LINES, min(ceil(excess / self.recovery_us_per_line), widest))

    @property
    def is_m4_or_later(self) -> bool:
        """Whether the name is that of an M4 or a later chip, whose reported limits differ."""
        family = re.search(r"\bm(1?\d)\b", chip_name(self.name))
        return bool(family and int(family[1]) >= 4)

    @property
    def most_in_channels(self) -> int:
        """The most inputs with which a `linear` or matmul is reported to stay on the engine."""
        return 65_536 if self.is_m4_or_later else 16_384

    @property
    def most_out_channels(self) -> int:
        """The most output channels that Apple's private interface is reported to accept."""
        return 65_536

    def stream_us(self, lane_bytes: int) -> float:
        """Return the time of a task with such lanes, were there no notch."""
        return CORES * lane_bytes / (self.bandwidth_gb_s * 1000)


def chip_name(chip: str) -> str:
    """Return the one spelling of a chip: "m5-max" for "Apple M5 Max", "m5max" and "M5-Max"."""
    return "-".join(re.findall(r"[^\W\d_]+\d*|\d+", chip.lower().removeprefix("apple")))


def make_profile(
    name: str, verdict: Verdict, evidence: str = "", note: str = "", **figures: float | None
) -> Profile:
    """Return a profile whose missing figures follow the M3's."""
    own = {key: figure for key, figure in figures.items() if figure is not None}
    m3 = _SHIPPED[_DEFAULT]
    bandwidth, call, period = (
        own.get(key, m3[key]) for key in ("bandwidth_gb_s", "call_us", "period_bytes")
    )
    lap = recovery = None
    if verdict != "reported unaffected" or not own:
        lap = own.get("lap_us", m3["lap_us"] * (period / m3["period_bytes"]))
        # With the M3's width of notch, the loss ends as many lines from the centre as there.
        m3_loss = m3["lap_us"] - CORES * m3["period_bytes"] / (m3["bandwidth_gb_s"] * 1000)
        loss = max(lap - CORES * period / (bandwidth * 1000), 1)
        recovery = own.get("recovery_us_per_line", m3["recovery_us_per_line"] * (loss / m3_loss))
    return Profile(
        name, verdict, evidence, tuple(own), bandwidth, call, int(period), lap, recovery, note
    )


Chip = str | os.PathLike[str] | Profile | None


def profile_for(chip: Chip) -> Profile:
    """Return the profile of a chip's name, of "auto" for this Mac, or of a profile's path."""
    if not chip:
        return M3
    if isinstance(chip, Profile):
        return chip
    if isinstance(chip, os.PathLike) or is_path(chip):
        return read_profile(Path(chip))
    name = chip_name(this_chip() if chip.lower() == "auto" else chip)
    if not _APPLE_CHIP.fullmatch(name):
        hint = did_you_mean(name, PROFILES) or "; give a name such as m4-max, or a profile's path"
        raise UsageError(f"no Apple chip is called {chip}{hint}")
    return PROFILES.get(name) or make_profile(name, "unknown", _NO_EVIDENCE)


def is_path(chip: str, folder: Path = Path()) -> bool:
    """Say whether `chip` is the path of a profile, as seen from `folder`, and not a chip's name."""
    if chip.lower().endswith((".toml", ".json")) or os.sep in chip:
        return True
    return chip_name(chip) not in (*PROFILES, "auto") and os.path.isfile(folder / chip)  # noqa: PTH113


def this_chip() -> str:
    """Return this Mac's chip as macOS names it, such as "Apple M4 Pro"."""
    if sys.platform != "darwin":
        raise UsageError('the chip "auto" needs a Mac; name the chip instead, such as m4')
    return sysctl("machdep.cpu.brand_string").removesuffix(" (Virtual)")


def sysctl(key: str) -> str:
    """Return a value of macOS's kernel, or "" if it has no such key."""
    import subprocess

    command = ["/usr/sbin/sysctl", "-n", key]
    return subprocess.run(command, capture_output=True, text=True).stdout.strip()


def read_profile(path: Path) -> Profile:
    """Read a file that `profile_toml` wrote."""
    # The bounds are far beyond any chip. They keep a slip of the pen from overflowing an estimate.
    types = {
        "verdict": Verdict,
        **dict.fromkeys(("name", "evidence", "note"), str),
        "bandwidth_gb_s": bounded(float, 0.01, 1e5),
        "call_us": bounded(float, 0, 1e7),
        "period_bytes": bounded(float, 1 << 17, 1 << 30, LINE_BYTES),
        "lap_us": bounded(float, 1, 1e7),
        "recovery_us_per_line": bounded(float, 1e-3, 1e7),
    }
    with faults_in(path, UsageError):
        table = parse_toml(toml_text(path))
        if table.pop("format_version", None) != PROFILE_VERSION:
            raise UsageError(
                f"a chip profile needs format_version = {PROFILE_VERSION}; `tdtools fit -o` writes"
                " one, and a later format needs a later tdtools"
            )
        checked({"verdict": None, **table}, types)
    return make_profile(table.pop("name", "") or path.stem, **table)


def profile_toml(profile: Profile) -> str:
    """Return a profile as the text of a file, with only its own figures."""
    table = {
        "format_version": PROFILE_VERSION,
        "name": profile.name,
        "verdict": profile.verdict,
        "evidence": profile.evidence,
        "note": profile.note or None,
        **{key: getattr(profile, key) for key in profile.measured},
    }
    # JSON and TOML spell numbers and printable text alike.
    return "".join(
        f"{key} = {json.dumps(value, ensure_ascii=False)}\n"
        for key, value in table.items()
        if value is not None
    )


def _title(name: str) -> str:
    """Return "M4 Max" for "m4-max". Any other name is that of a file, and is quoted."""
    is_chip = re.fullmatch(r"[am]\d+\w?(-(pro|max|ultra))?", name, re.IGNORECASE)
    return name.replace("-", " ").title() if is_chip else f'chip "{name}"'


PROFILES = {name: make_profile(name, **table) for name, table in _SHIPPED.items()}
M3 = PROFILES[_DEFAULT]
