"""Reads a CSV file of timings, as a program writes it or a spreadsheet saves it."""

import csv
import io
import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from tdtools import files, wording
from tdtools.documents import text_of
from tdtools.errors import FormatError, did_you_mean
from tdtools.notch.profiles import CORES, chip_name
from tdtools.notch.splits import Layer

ENGINE, UNKNOWN_DEVICE = "ane", "unknown"

_REQUIRED = ("in_channels", "out_channels", "time_us")
_COLUMNS = (*_REQUIRED, "series", "rows", "bits", "split", "device", "chip")
_ENGINE_NAMES = ("", ENGINE, "ne", "npu", "neural_engine", "neuralengine", "apple_neural_engine")
_IS_SPLIT = {
    **dict.fromkeys(("yes", "y", "true", "1"), True),
    **dict.fromkeys(("no", "n", "false", "0", ""), False),
}
_LINES_ABOVE_HEADER = 100
_MAX_TABLE_BYTES = 32 << 20
_MAX_ROWS_PER_CALL = 64
_MAX_COUNT = 1 << 20
_GROUPED = re.compile(r"[1-9]\d{0,2}([.,]\d{3})+")
# No real call is this short or this fast. Such a time may be "1,134" that was read as 1 or 1.134.
_ABSURD_US, _ABSURD_BYTES_PER_US = 30, 1e6
# The key for the cell after the time, which may be the rest of a number that a comma cut in two.
# It cannot clash with a heading, since `_normalised` leaves no spaces.
_AFTER_TIME = "after time_us"

Cells = Mapping[str, str]


class Sample(NamedTuple):
    """One timed call of an fp16 layer on the Neural Engine."""

    line: int
    series: str
    in_channels: int
    out_channels: int
    is_split: bool
    time_us: float

    @property
    def lane_bytes(self) -> int:
        return Layer(self.in_channels, self.out_channels).lane_bytes


class LeftOut(NamedTuple):
    """A row that a fit does not use."""

    line: int
    reason: str


class TimingTable(NamedTuple):
    """The rows of a file. `chip` is "" unless a column names it."""

    path: str
    chip: str
    samples: Sequence[Sample]
    left_out: Sequence[LeftOut]


class _UnusableError(Exception):
    """A row cannot show the notch, or cannot be read."""


def read_table(source: files.Source) -> TimingTable:
    """Return a file's usable rows, and the reason for leaving out each of the others."""
    with files.reading(source) as file:
        return table_in(file)


def table_in(file: files.Input) -> TimingTable:
    """Return the table in an open file."""
    rows = dict(_rows(_text(file)))
    if not rows:
        raise FormatError("there are no timings under the header")
    mark = _decimal_mark(rows)
    samples, left_out = [], []
    for line, cells in rows.items():
        try:
            samples.append(_sample(line, cells, mark))
        except _UnusableError as reason:
            left_out.append(LeftOut(line, str(reason)))
    chips = sorted({chip_name(cells.get("chip", "")) for cells in rows.values()} - {""})
    if len(chips) > 1:
        raise FormatError(f"it mixes {wording.listing(chips[:4])}; keep one chip per file")
    return TimingTable(file.name, "".join(chips), samples, left_out)


def _text(file: files.Input) -> str:
    data = file.whole(_MAX_TABLE_BYTES)
    if not data:
        raise FormatError("the file is empty")
    if data.startswith(b"PK"):
        raise FormatError("this is a workbook or an archive; save the table as CSV")
    return unicodedata.normalize("NFKC", text_of(data))


def _normalised(cell: str) -> str:
    """Return a heading or a keyword in normal form: "time_us" for "Time (µs)"."""
    return "_".join(re.findall(r"[^\W_]+", cell.casefold().replace("\u03bc", "u")))


def _header(lines: Sequence[str]) -> tuple[int, str, list[str]]:
    """Return the header's line number, its delimiter and its names."""
    number, delimiter, names = max(
        (
            (number, delimiter, list(map(_normalised, line.split(delimiter))))
            for number, line in enumerate(lines[:_LINES_ABOVE_HEADER], 1)
            for delimiter in ",;\t|"
        ),
        key=lambda found: len({*found[2]} & {*_REQUIRED}),
        default=(0, ",", []),
    )
    if missing := [name for name in _REQUIRED if name not in names]:
        hint = did_you_mean(missing[0], {*names} - {*_COLUMNS}).replace("did you mean", "is it")
        raise FormatError(
            f"no column is named {' or '.join(missing)}; a table of timings needs a header with"
            f" {wording.listing(_REQUIRED)}{hint}"
        )
    names = list(map(_normalised, next(csv.reader([lines[number - 1]], delimiter=delimiter))))
    if twice := [name for name in _COLUMNS if names.count(name) > 1]:
        raise FormatError(f"line {number}: two columns are named {twice[0]}")
    return number, delimiter, names


def _rows(text: str) -> Iterator[tuple[int, Cells]]:
    lines = io.StringIO(text, newline=None).readlines()
    try:
        above, delimiter, names = _header(lines)
        reader = csv.reader(lines[above:], delimiter=delimiter, skipinitialspace=True, strict=True)
        for row in reader:
            line, cells = above + reader.line_num, [cell.strip() for cell in row]
            named = dict(zip(names, cells, strict=False))
            if delimiter == ",":
                following = dict(zip(names, cells[1:], strict=False))
                named[_AFTER_TIME] = following.get("time_us", "")
                for column in ("in_channels", "out_channels"):
                    joined = f"{named.get(column)},{following.get(column)}"
                    if re.fullmatch(r"[1-9]\d?,0\d\d", joined):
                        raise _ambiguous(line, column, joined, "two cells or one")
            if any(cells[len(names) :]):
                raise FormatError(
                    f"line {line} has more cells than the header; if its numbers have"
                    " commas, quote them or separate the cells with semicolons"
                )
            if any(cells) and _normalised(named.get("time_us", "")) != "time_us":
                yield line, named
    except csv.Error as error:
        raise FormatError(f"cannot read it as CSV: {error}; check its quotation marks") from None


def _digits(cell: str) -> str:
    """Return a number without the spaces or apostrophes that group its digits."""
    return re.sub(r"[\s'\u2019]", "", cell)


def _decimal_mark(rows: Mapping[int, Cells]) -> str | None:
    """Return the decimal mark of the times, or None if all could be thousands, as in "1,134"."""
    times = {line: _number(cells.get("time_us", "")) for line, cells in rows.items()}
    marked = {
        line: (time, found[1])
        for line, time in times.items()
        if (found := re.fullmatch(r"[\d.,]*([.,])\d*([eE][-+]?\d+)?", time))
    }
    certain = {mark: line for line, (time, mark) in marked.items() if not _GROUPED.fullmatch(time)}
    if len(certain) > 1:
        raise FormatError(
            f"time_us has a decimal point on line {certain['.']} and a decimal comma on line"
            f" {certain[',']}; use one of them"
        )
    return next(iter(certain), None)


def _ambiguous(line: int, column: str, value: str, readings: str) -> FormatError:
    return FormatError(
        f"line {line}: {column} is {value}, which could be {readings};"
        " save the numbers without thousands separators"
    )


def _check_thousands(line: int, cells: Cells, mark: str | None) -> None:
    """Refuse an absurdly short time if a thousands separator may have been misread in it."""
    time = _number(cells.get("time_us", ""))
    joined = f"{time},{cells.get(_AFTER_TIME)}"
    if re.fullmatch(r"[1-9]\d{0,2},\d{3}(\.\d+)?", _number(joined)):
        raise _ambiguous(line, "time_us", joined, "two cells or one")
    if not mark and _GROUPED.fullmatch(time):
        raise _ambiguous(line, "time_us", time, "decimals or thousands")


def _number(time: str) -> str:
    """Return the number in a time, without its unit."""
    return re.sub("[u\u03bc]s$", "", _digits(time))


def _time(cell: str, mark: str | None) -> float:
    mark = mark or ("," if cell.rfind(",") > cell.rfind(".") else ".")
    whole, _, fraction = _number(cell).partition(mark)
    whole = re.sub("[.,]", "", whole) if _GROUPED.fullmatch(whole) else whole
    try:
        time = float(f"{whole}.{fraction}" if fraction else whole)
    except ValueError:
        time = 0
    if not 1 <= time <= 1e9:
        raise _UnusableError(f"time_us is {_quoted(cell)}, not a time in µs")
    return time


def _count(cells: Cells, column: str, default: str = "") -> int:
    cell = _digits(cells.get(column, "")) or default
    digits = re.sub("[.,]" if _GROUPED.fullmatch(cell) else r"[.,]0*$", "", cell)
    if not re.fullmatch(r"[0-9]{1,7}", digits) or not 1 <= int(digits) <= _MAX_COUNT:
        raise _UnusableError(
            f"{column} is {_quoted(cell)}, not a whole number from 1 to {_MAX_COUNT:,}"
        )
    return int(digits)


def _quoted(cell: str) -> str:
    return f'"{cell[:40]}"' if cell else "empty"


def _sample(line: int, cells: Cells, mark: str | None) -> Sample:
    channels = _count(cells, "in_channels"), _count(cells, "out_channels")
    time = _time(cells.get("time_us", ""), mark)
    if (device := _normalised(cells.get("device", ""))) in ("cpu", "gpu"):
        raise _UnusableError(f"ran on the {device.upper()}")
    if time < max(_ABSURD_US, CORES * Layer(*channels).lane_bytes / _ABSURD_BYTES_PER_US):
        _check_thousands(line, cells, mark)
    if device not in _ENGINE_NAMES:
        raise _UnusableError(f"device is {_quoted(cells['device'])}, not {ENGINE}")
    is_fp16 = _normalised(cells.get("bits", "")) in ("fp16", "float16")
    if not is_fp16 and (bits := _count(cells, "bits", "16")) != 16:
        raise _UnusableError(f"{bits}-bit weights, whose lane size is uncertain")
    if (rows := _count(cells, "rows", "1")) > _MAX_ROWS_PER_CALL:
        raise _UnusableError(
            f"{rows:,} rows per call, and the notch is known only up to {_MAX_ROWS_PER_CALL}"
        )
    if (is_split := _IS_SPLIT.get(_normalised(cells.get("split", "")))) is None:
        raise _UnusableError(f"split is {_quoted(cells['split'])}, not yes or no")
    return Sample(line, cells.get("series", "").casefold(), *channels, is_split, time)
