"""The CSV and workbook reader."""

import csv
import gzip
import zipfile
from pathlib import Path

import pandas as pd
import pytest

from codebooks import InputError
from tasks.readers.delimited import open_csv
from tests.table_inputs import read_raw_rows, write_file

TEXT = "label,a,b\nx,1.5,2\ny,3,-4\n"
HEADER = ["label", "a", "b"]
ROWS = [["x", "1.5", "2"], ["y", "3", "-4"]]


def read_file(path, header_hint="label", **options):
    reader = open_csv(Path(path), header_hint=header_hint, **options)
    return reader.header, read_raw_rows(reader)


def read_text(content, **options):
    return read_file(write_file("t.csv", content), **options)


@pytest.mark.parametrize(
    "text",
    [
        pytest.param(TEXT, id="plain"),
        pytest.param("\ufeff" + TEXT.replace("\n", "\r\n"), id="bom-crlf"),
        pytest.param(TEXT.replace("\ny", "\n  \ny"), id="blank-line"),
        pytest.param(TEXT.replace(",", ";"), id="semicolon"),
        pytest.param(TEXT.replace(",", "\t"), id="tab"),
        pytest.param("Measurements\n\n" + TEXT, id="title"),
        pytest.param("Measurements,,\n,,\n" + TEXT + ",,\n\n", id="spreadsheet-padding"),
    ],
)
@pytest.mark.parametrize("header_hint", ["LABEL", "absent"])
def test_dialect_and_header_are_detected(text, header_hint):
    assert read_text(text, header_hint=header_hint) == (HEADER, ROWS)


@pytest.mark.parametrize("title", ["Measurements\n", "Measurements,\n,\n"])
def test_title_above_two_columns_is_skipped(title):
    assert read_text(title + "label,a\nx,1\ny,2\n") == (["label", "a"], [["x", "1"], ["y", "2"]])


def test_unnamed_first_column_is_not_a_title():
    assert read_text(",a\n0,5\n1,6\n") == (["", "a"], [["0", "5"], ["1", "6"]])


def test_short_header_of_r_gets_leading_column():
    assert read_text("label,a,b\n1,x,1.5,2\n2,y,3,-4\n")[0] == ["", *HEADER]


def test_trailing_delimiter_gets_trailing_column():
    assert read_text("label,a,b\nx,1.5,2,\ny,3,-4,\n")[0] == [*HEADER, ""]


def test_image_list_needs_no_header():
    assert read_text("1.jpg,x\n2.jpg,y\n") == (["image", "label"], [["1.jpg", "x"], ["2.jpg", "y"]])


def test_commas_in_names_are_not_delimiters():
    assert read_text("a, cm;b, cm;label\n1.5;2;x\n3;-4;y\n")[0] == ["a, cm", "b, cm", "label"]


@pytest.mark.parametrize(("setting", "delimiter"), [(" ", " "), ("space", " "), ("\\t", "\t")])
def test_explicit_delimiter(setting, delimiter):
    assert read_text(TEXT.replace(",", delimiter), delimiter=setting) == (HEADER, ROWS)


def test_delimiter_must_be_one_character():
    with pytest.raises(InputError, match=r"data\.delimiter.*'::'"):
        read_text(TEXT, delimiter="::")


def test_cells_are_not_interpreted():
    cells = ["NA", "null", "007", "café", "#"]
    assert read_text("label,a\n" + "".join(f"{cell},\n" for cell in cells))[1] == [[cell, None] for cell in cells]


def test_blank_rows_are_kept():
    _, rows = read_text("a,b\n1,2\n,\n3,4\n,\n", keep_blank_rows=True)
    assert rows == [["1", "2"], [None, None], ["3", "4"], [None, None]]


def test_skipped_blank_rows_are_reported(caplog):
    read_text("a,b\n1,2\n,\n3,4\n,\n")
    assert "2 data rows have no value, and are skipped: 2, 4" in caplog.text


def test_single_column_has_a_row_for_each_line():
    options = {"header_hint": "text", "is_hint_a_feature": True, "keep_blank_rows": True}
    assert read_text('text\na; b\n\nc, d\n""\n', **options)[1] == [["a; b"], [None], ["c, d"], [None]]


def test_tsv_suffix_means_tabs():
    assert read_file(write_file("t.tsv", "a,b,c\tkind\n1,2,3\tx\n"))[0] == ["a,b,c", "kind"]


@pytest.mark.parametrize("header_hint", ["label", "absent"])
@pytest.mark.parametrize("line_count", [250, 20_000])
def test_long_multiline_cell_in_first_row(header_hint, line_count):
    cell = "one, line\n" * line_count
    assert read_text(f'label,text\nx,"{cell}"\ny,z\n', header_hint=header_hint)[1] == [["x", cell], ["y", "z"]]


def test_field_size_limit_is_not_changed():
    read_text(TEXT)
    assert csv.field_size_limit() < 1 << 30


@pytest.mark.parametrize("cells", [['"a', "b", '"c'], ['"a', "b"], ['"a" b', "c"]])
def test_unpaired_quotation_marks_in_tsv_are_text(cells):
    assert read_text("label\ttext\n" + "".join(f"x\t{cell}\n" for cell in cells))[1] == [["x", cell] for cell in cells]


@pytest.mark.parametrize("rows", ['x,"a\ny,b"\n', 'x,"a\ny,"b\n'])
def test_ambiguous_quoting_is_rejected(rows):
    with pytest.raises(InputError, match=r"line 3.*data\.quoting=none"):
        read_text("label,text\nz,c\n" + rows)


@pytest.mark.parametrize(
    ("quoting", "expected"), [("none", [["x", '"a'], ["y", 'b"']]), ("standard", [["x", "a\ny,b"]])]
)
def test_explicit_quoting(quoting, expected):
    assert read_text('label,text\nx,"a\ny,b"\n', quoting=quoting)[1] == expected


def test_quoting_changes_the_digest():
    path = write_file("t.csv", 'label,text\nx,"a"\n')
    assert len({open_csv(path, header_hint="label", quoting=mode).compute_digest() for mode in ("auto", "none")}) == 2


def test_fasttext_file_is_rejected():
    with pytest.raises(InputError, match="fastText"):
        read_text("__label__a some text\n__label__b other text\n")


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("name", ["t.csv", "t.csv.gz"])
class TestLineEndings:
    @pytest.fixture
    def read_lines(self, name, newline):
        def write_and_read(lines, **options):
            content = ("\ufeff" + newline.join(lines)).encode()
            return read_file(write_file(name, gzip.compress(content) if name.endswith(".gz") else content), **options)

        return write_and_read

    def test_rows_start_after_the_header(self, read_lines):
        assert read_lines(["Größen", "", '"label",a,b', "x,1.5,2", " ", "y,3,-4"]) == (HEADER, ROWS)

    def test_header_alone_has_no_rows(self, read_lines):
        assert read_lines(["label,a,b"]) == (HEADER, [])

    def test_first_row_of_an_image_list_has_no_byte_order_mark(self, read_lines):
        assert read_lines(["1.jpg,x", "2.jpg,y"])[1] == [["1.jpg", "x"], ["2.jpg", "y"]]

    def test_empty_line_of_a_single_column_is_a_row(self, read_lines):
        options = {"header_hint": "text", "is_hint_a_feature": True, "keep_blank_rows": True}
        assert read_lines(["text", "", "a", "", "b"], **options)[1] == [[None], ["a"], [None], ["b"]]

    def test_ragged_row_is_reported_by_line(self, read_lines):
        with pytest.raises(InputError, match="line 4 has 2 cells"):
            read_lines(["Title", "label,a,b", "x,1,2", "y,3", "z,5,6"])


def test_file_that_is_replaced_between_batches_is_rejected():
    batches = open_csv(write_file("t.csv", TEXT), header_hint="label").iter_batches()
    next(batches)
    write_file("new.csv", TEXT + "z,0,0\n").replace("t.csv")
    with pytest.raises(InputError, match="changed while it was read"):
        next(batches)


def test_gzip_file():
    assert read_file(write_file("t.csv.gz", gzip.compress(TEXT.encode()))) == (HEADER, ROWS)


def test_file_name_is_not_a_glob_pattern():
    write_file("t1.csv", TEXT + "z,0,0\n")
    assert read_file(write_file("t[1].csv", TEXT)) == (HEADER, ROWS)


def write_zip(*names):
    with zipfile.ZipFile("t.csv.zip", "w") as archive:
        for name in names:
            archive.writestr(name, TEXT)
    return "t.csv.zip"


def test_zip_with_one_table_ignores_macos_metadata():
    assert read_file(write_zip("t.csv", "__MACOSX/._t.csv")) == (HEADER, ROWS)


def test_zip_with_two_tables_is_rejected():
    with pytest.raises(InputError, match=r"one table.*t\.csv, test\.csv"):
        read_file(write_zip("t.csv", "test.csv"))


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
class TestEncoding:
    TEXT = "label\tgröße\r\ncafé €\t1\nthé\t2\rthé\t3\r\n"

    def test_explicit_encoding_is_used(self, encoding):
        expected = (["label", "größe"], [["café €", "1"], ["thé", "2"], ["thé", "3"]])
        assert read_text(self.TEXT.encode(encoding), encoding=encoding) == expected

    def test_encoding_is_not_guessed(self, encoding):
        with pytest.raises(InputError, match=r"not UTF-8 text.*data\.encoding"):
            read_text(self.TEXT.encode(encoding))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (TEXT + 'x,1,"2\ny,1,2\n', "before '2' is never closed"),
        (TEXT + "x,1\ny,1,2\n", "line 4 has 2 cells"),
        ("Title\n" + TEXT + "Title\n", "line 5 has 1 cells"),
        (TEXT + "x,1,2\n" * 20 + "x,1,2,3\n", "line 24 has 4 cells"),
        ("", "empty"),
    ],
)
def test_malformed_file_is_rejected(text, message):
    with pytest.raises(InputError, match=f"t.csv.*{message}"):
        read_text(text)


@pytest.mark.parametrize(("delimiter", "quote"), [(",", ""), (";", '"'), ("\t", "")])
def test_lines_longer_than_the_sniffer_limit(delimiter, quote, rng):
    header = ["label", *(f"gene {index}" for index in range(3000))]
    rows = [["x", *map(str, row)] for row in rng.normal(size=(3, 3000)).round(3)]
    text = "".join(delimiter.join(f"{quote}{cell}{quote}" for cell in row) + "\n" for row in [header, *rows])
    assert read_text(text) == (header, rows)


def test_workbook_with_title():
    frame = pd.DataFrame({"label": [1, 2], "a": [1.5, 3], "day": pd.to_datetime(["1970-01-02", "1970-01-03"])})
    with pd.ExcelWriter("t.xlsx") as workbook:
        frame.to_excel(workbook, index=False, startrow=2)
        workbook.sheets["Sheet1"]["A1"] = "Measurements"
    assert read_file("t.xlsx") == (["label", "a", "day"], [["1", "1.5", "1970-01-02"], ["2", "3", "1970-01-03"]])


def test_invalid_workbook_is_rejected():
    with pytest.raises(InputError, match=r"t\.xlsx: not a readable workbook"):
        read_file(write_file("t.xlsx", TEXT))
