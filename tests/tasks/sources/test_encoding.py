"""The fingerprint of the rows that the encode stage reads."""

import pyarrow as pa
from hypothesis import example, given
from hypothesis import strategies as st

from tasks.sources.encoding import PayloadTable, read_inline_payloads
from tasks.storage.files import compute_fingerprint

CELLS = st.text("ab /") | st.text('a"\\\x1f\x7f,é')


@given(st.lists(st.tuples(CELLS, CELLS | st.none(), st.just("0f")), min_size=1))
@example([(character, "cat", "0f") for special in '"\\\x1f\x7fé' for character in (special, "a")])
def test_fingerprint_is_that_of_the_rows_as_json(monkeypatch, rows):
    monkeypatch.setattr("tasks.sources.encoding._JSON_BATCH_ROWS", 2)
    table = pa.table([pa.array(column, pa.string()) for column in zip(*rows, strict=True)], ["id", "label", "digest"])
    assert PayloadTable("", table, read_inline_payloads, len(rows)).content_fingerprint == compute_fingerprint(rows)
