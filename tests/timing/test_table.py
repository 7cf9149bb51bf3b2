"""A table of timings as people save it."""

import pytest

from tdtools.errors import FormatError
from tdtools.timing.table import read_table

HEADER = "in_channels,out_channels,time_us\n"
SPARE = HEADER.replace("\n", ",note\n")
TIDY = HEADER + "2016,4096,371.1\n4096,4096,1823.6\n"
SAME = {
    "a BOM": "\ufeff" + TIDY,
    "CRLF": TIDY.replace("\n", "\r\n"),
    "CR": TIDY.replace("\n", "\r"),
    "semicolons and decimal commas": TIDY.replace(",", ";").replace(".", ","),
    "tabs": TIDY.replace(",", "\t"),
    "empty rows": TIDY.replace("\n", "\n,,\n\n"),
    "a title": 'My "sweep, in June\n,,\n' + TIDY,
    "other headings": TIDY.replace(HEADER, '"In Channels", OUT_CHANNELS ,Time (µs)\n'),
    "thousands": HEADER + '"2,016","4,096",371.1\n"4,096",4096.0,"1,823.6"\n',
    "German thousands": HEADER.replace(",", ";") + "2.016;4.096;371,1\n4.096;4.096;1.823,6\n",
    "quoted decimal commas": HEADER + '2016,4096,"371,1"\n4096,4096,"1823,6"\n',
    "thousands and units": HEADER + '2016,4096,371.1 µs\n4096,4096,"1,823.6 µs"\n',
    "two files joined": HEADER + "2016,4096,371.1\n" + HEADER + "4096,4096,1823.6",
    "other columns": "note,time_us,out_channels,in_channels\na,371.1,4096,2016\n,1823.6,4096,4096",
}


@pytest.mark.parametrize("form", SAME)
def test_the_same_table(form):
    table = read_table(SAME[form].encode())
    found = [(each.in_channels, each.out_channels, each.time_us) for each in table.samples]
    assert (found, table.left_out) == ([(2016, 4096, 371.1), (4096, 4096, 1823.6)], [])


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (HEADER.encode(), "no timings"),
        (TIDY.encode("utf-16"), "save the file as UTF-8"),
        (b"PK\3\4", "save the table as CSV"),
        (TIDY.replace("time_us", "time_ms").encode(), "no column is named time_us.*is it time_ms"),
        (TIDY.replace(".", ",").encode(), "line 2 has more cells"),
        (f'{HEADER}2016,4096,371\n4096,4096,"1,823"'.encode(), "line 3.*decimals or thousands"),
        (f'{HEADER}2016,4096,371\n16384,8192,"10,502"'.encode(), "line 3.*10,502.*separators"),
        (f"{HEADER}2016,4096,371\n65536,16384,110.502".encode(), "line 3.*110.502.*separators"),
        (f"{SPARE}2016,4096,371.1\n4096,4096,1,823.6".encode(), "line 3.*1,823.6.*separators"),
        (f"{SPARE}2016,4096,371,\n16384,8192,10,502,".encode(), "line 3.*10,502.*separators"),
        (f"{SPARE}2,016,4096,371.1".encode(), "line 2: in_channels is 2,016.*separators"),
        (f'{HEADER}2016,4096,371.1\n4096,4096,"1823,6"'.encode(), "point on line 2.*on line 3"),
        (f'{HEADER}2016,4096,"371\n1,2,3\n'.encode(), "quotation marks"),
        (b"in_channels,out_channels,time_us,time_us\n1,1,1,1", "two columns are named time_us"),
        (b"chip,in_channels,out_channels,time_us\nM3,1,1,9\nM4,1,1,9", "mixes m3 and m4"),
    ],
)
def test_a_message_names_the_cause(content, cause):
    with pytest.raises(FormatError, match=cause):
        read_table(content)


@pytest.mark.parametrize(
    ("content", "times"),
    [
        (f"{SPARE}256,256,95,100\n2016,4096,371,100", [95, 371]),
        (f"{HEADER}256,256,72.625\n2016,4096,371.125", [72.625, 371.125]),
        (f'{HEADER}256,256,"72,625"\n2016,4096,"371,125"', [72.625, 371.125]),
        (f'{HEADER}2016,4096,371.1\n16384,8192,"10,502"', [371.1, 10_502]),
        (f'{HEADER}2016,4096,371.125\n4096,4096,"1,823.625"', [371.125, 1823.625]),
    ],
)
def test_three_digits_that_have_one_reading(content, times):
    assert [each.time_us for each in read_table(content.encode()).samples] == times


def test_rows_that_cannot_be_read_are_listed():
    table = read_table(f"Title\n{TIDY}1,1,nan\n1,1,-5\n0,1,9\n1.5,1,9\n2048,40".encode())
    assert len(table.samples) == 2
    assert [(row.line, row.reason.split(",")[0]) for row in table.left_out] == [
        (5, 'time_us is "nan"'),
        (6, 'time_us is "-5"'),
        (7, 'in_channels is "0"'),
        (8, 'in_channels is "1.5"'),
        (9, "time_us is empty"),
    ]
