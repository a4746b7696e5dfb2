"""The selection and conversion of a workbook's sheet."""

import zipfile
from pathlib import Path

import openpyxl
import pytest

from codebooks import InputError
from tasks.readers.delimited import open_csv
from tasks.readers.workbooks import convert_sheet

PATH = Path("t.xlsx")


def write_workbook(**cells):
    """Write one sheet for each keyword, with the value in A2."""
    workbook = openpyxl.Workbook()
    for name, cell in cells.items():
        sheet = workbook.create_sheet(name)
        sheet.append(["a"])
        sheet.append([cell])
        sheet.sheet_state = "hidden" if name == "hidden" else "visible"
    workbook.save(PATH)


def replace_in_workbook(old, new):
    with zipfile.ZipFile(PATH) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(PATH, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content.replace(b"<v />", b"<v></v>").replace(old, new))


@pytest.mark.parametrize(
    ("name", "fallback_name", "expected"), [(None, None, 2), ("hidden", "last", 1), (None, "last", 3), (None, "x", 2)]
)
def test_sheet_selection(name, fallback_name, expected):
    write_workbook(hidden=1, first=2, last=3)
    assert convert_sheet(PATH, name, fallback_name, False).text == f"a\n{expected}\n"


def test_sheet_changes_the_digest():
    write_workbook(first=1, last=2)
    assert len({open_csv(PATH, header_hint="a", sheet=name).compute_digest() for name in ("first", "last")}) == 2


def test_unknown_sheet_is_rejected():
    write_workbook(first=1)
    with pytest.raises(InputError, match=r"'other'.*data\.sheet.*first"):
        convert_sheet(PATH, "other", None, False)


def test_numbers_follow_decimal_comma():
    write_workbook(first=1.125)
    assert convert_sheet(PATH, None, None, True).text == 'a\n"1,125"\n'


@pytest.mark.parametrize("value", [b"<v></v>", b"", b"<v>0</v>"])
def test_uncalculated_formula_is_rejected(value):
    write_workbook(first="=1+1")
    replace_in_workbook(b"<v></v>", value)
    with pytest.raises(InputError, match="cell A2 of the sheet 'first' is a formula"):
        convert_sheet(PATH, None, None, False)


def test_calculated_formula_is_read():
    write_workbook(first="=1+1")
    replace_in_workbook(b"<v></v>", b"<v>2</v>")
    assert convert_sheet(PATH, None, None, False).text == "a\n2\n"
