from pathlib import Path

import numpy as np
import pytest

from codebooks import InputError, design, read_csv, write_csv


@pytest.mark.parametrize("path", ["code.csv", "code.csv.gz"])
@pytest.mark.parametrize("code", ["hadamard", "one-vs-one"])
def test_csv_round_trip_preserves_matrix(code, path):
    codebook = design(10, code=code)
    write_csv(codebook, path)
    np.testing.assert_array_equal(read_csv(path).matrix, codebook.matrix)


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff1;1\r\n\r\n-1;1\r\n1;-1\r\n;\r\n",
        '"+1", 1.0,\n-1, 1,\n1, -1,',
        "1\t1\n-1\t1\n1\t-1",
        "1,1\n0,1\n1,0\n",
    ],
)
def test_read_csv_accepts_common_dialects(text):
    Path("code.csv").write_bytes(text.encode())
    assert read_csv("code.csv").matrix.tolist() == [[1, 1], [-1, 1], [1, -1]]


@pytest.mark.parametrize(
    ("text", "message"),
    [("a,b\n1,-1\n-1,1\n", "line 1 contains 'a'"), ("1,-1\n\n-1\n", "line 3 has 1 entries"), ("", "at least 2")],
)
def test_read_csv_error_names_file_and_line(text, message):
    Path("code.csv").write_text(text)
    with pytest.raises(InputError, match=f"code.csv: .*{message}"):
        read_csv("code.csv")


def test_corrupt_gzip_file_is_an_input_error():
    Path("code.csv.gz").write_bytes(b"\x1f\x8b\x08" + bytes(7) + b"\xff" * 20)
    with pytest.raises(InputError, match=r"code\.csv\.gz"):
        read_csv("code.csv.gz")
