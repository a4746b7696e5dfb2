"""Converts a sheet of a workbook to CSV text."""

import csv
import io
import re
import zipfile
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

from codebooks import InputError
from codebooks.errors import format_items
from tasks.runtime.logs import logger
from tasks.storage.paths import StoragePath, get_local_path

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")


class SheetText(NamedTuple):
    """A sheet as the CSV text that a spreadsheet program would export."""

    text: str
    sheet_index: int  # among the workbook's non-empty sheets


def convert_sheet(path: StoragePath, name: str | None, fallback_name: str | None, decimal_comma: bool) -> SheetText:
    """Convert the sheet `name`, else `fallback_name` if it exists, else the first visible sheet that is not empty."""
    from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum

    try:
        workbook = CalamineWorkbook.from_path(get_local_path(path))
        all_sheets = (workbook.get_sheet_by_name(title, load_merged_cells=False) for title in workbook.sheet_names)
        sheets = {sheet.name: sheet for sheet in all_sheets if sheet.height}
    except CalamineError as error:
        raise InputError(f"{path}: not a readable workbook ({error})") from None
    if not sheets:
        raise InputError(f"{path} is empty")
    visible = [item.name for item in workbook.sheets_metadata if item.visible == SheetVisibleEnum.Visible]
    visible = [title for title in visible if title in sheets]
    name = name or (fallback_name if fallback_name in sheets else None)
    if not name and len(visible) > 1:
        others = format_items(visible[1:])
        logger.warning(f"{path}: only the sheet {visible[0]!r} is read. `data.sheet` selects another: {others}")
    name = name or next(iter(visible), "")
    if name not in sheets:
        problem = f"sheet named {name!r}" if name else "visible sheet"
        raise InputError(f"{path} has no {problem} with data: set `data.sheet` to one of {format_items(sheets, 20)}")
    if cell := _find_uncalculated_cell(get_local_path(path), name):
        raise InputError(
            f"{path}: cell {cell} of the sheet {name!r} is a formula without a calculated value: "
            "recalculate and save the workbook in a spreadsheet program"
        )
    text = io.StringIO()
    rows = ([_format_cell(cell, decimal_comma) for cell in row] for row in sheets[name].to_python())
    csv.writer(text, lineterminator="\n").writerows(rows)
    return SheetText(text.getvalue(), list(sheets).index(name))


def _format_cell(cell: Any, decimal_comma: bool) -> Any:
    if not isinstance(cell, float):
        return cell
    if cell.is_integer():  # A workbook stores every number as a float.
        return int(cell)
    return repr(cell).replace(".", ",") if decimal_comma else cell


def _find_uncalculated_cell(path: Path, sheet_name: str) -> str | None:
    """Return the reference of an .xlsx formula that has no cached value. Calamine reports such a cell as empty."""
    try:
        with zipfile.ZipFile(path) as archive:
            workbook = ElementTree.fromstring(archive.read("xl/workbook.xml"))
            sheet = next(item for item in workbook.iterfind(".//{*}sheet") if item.get("name") == sheet_name)
            relation_id = next(value for key, value in sheet.items() if key.endswith("}id"))
            relations = ElementTree.fromstring(archive.read("xl/_rels/workbook.xml.rels"))
            target = next(item.attrib["Target"] for item in relations if item.get("Id") == relation_id)
            content = archive.read(target[1:] if target.startswith("/") else f"xl/{target}")
    except (zipfile.BadZipFile, KeyError, StopIteration):  # another workbook format
        return None
    if not re.search(rb"f(?<=[<:]f)[ >/]", content):
        return None
    values = {}
    for _, element in ElementTree.iterparse(io.BytesIO(content)):
        if element.tag.endswith("}c") and element.find("{*}f") is not None:
            reference = element.get("r", "?")
            values[reference] = element.findtext("{*}v")
            if not values[reference] and element.get("t") not in ("str", "inlineStr"):
                return reference
        elif element.tag.endswith("}row"):
            element.clear()
    # XlsxWriter stores 0 for every formula, and requests a calculation on loading.
    needs_calculation = workbook.find("{*}calcPr[@fullCalcOnLoad='1']") is not None
    return next(iter(values)) if needs_calculation and set(values.values()) == {"0"} else None
