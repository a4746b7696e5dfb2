"""The loader that MLflow calls for a logged model. It predicts through the same code as `manyheads predict`.

A logged model contains a copy of this file and an archive of the prediction code, in both of which `tasks` and
`codebooks` are moved into a uniquely named package. The copies that earlier releases logged run against the installed
package, so the names that they use must not change. The earliest logged models import this module by its path, which
must not change either.
"""

import base64
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd
from mlflow import MlflowException

if TYPE_CHECKING:
    from tasks.model.model import Model


def _load_pyfunc(path: str) -> "PyfuncModel":
    archive_path = Path(__file__).with_name("manyheads.zip")  # `build_flavor` writes it.
    if archive_path.exists() and str(archive_path) not in sys.path:
        sys.path.append(str(archive_path))
    from tasks.model.model import Model

    return PyfuncModel(Model.load(path, trust=os.environ.get("MANYHEADS_TRUST", "").split(",")))


class PyfuncModel:
    """An adapter from `Model` to MLflow's pyfunc interface."""

    def __init__(self, model: "Model") -> None:
        self.model = model

    def predict(self, data: Any, params: Mapping[str, Any] | None = None) -> Any:
        """Return a data frame with one row per input row. An unreadable image gets a row of nulls."""
        import pyarrow as pa
        import pyarrow.compute as pc

        from codebooks import InputError

        params = params or {}
        options: dict[str, Any] = {
            "top_k": int(params.get("top_k", 1)),
            "accept": params.get("accept") or None,
            "novelty": params.get("novelty"),
        }
        try:
            if self.model.schema.is_image:
                table = self.model.predict(list(map(_decode_base64, data["image"])), skip_unreadable=True, **options)
                table = table.take(pc.index_in(pa.array(range(len(data))), table["id"].combine_chunks()))
            else:
                rows = self._decode_images(self._expand_batch(data))
                table = self.model.predict(rows, skip_unreadable=bool(self.model.schema.image_column), **options)
                table = table.select([name for name in table.column_names if name != "error"])
        except InputError as error:  # The server returns the message of an MlflowException only.
            raise MlflowException.invalid_parameter_value(str(error)) from None
        frame = table.drop_columns("id").to_pandas(integer_object_nulls=True)
        return frame.astype(object).where(frame.notna(), None) if table["label"].null_count else frame

    def _decode_images(self, data: Any) -> Any:
        """Decode the base64 cells of a table's image column."""
        name = self.model.schema.image_column
        if not name:
            return data
        data = pd.DataFrame(data)
        cells = list(map(_decode_base64, data[name]))
        # Any other value could be the path of one of the server's files.
        if not all(isinstance(cell, bytes) or pd.isna(cell) is True for cell in cells):
            raise MlflowException.invalid_parameter_value(f"The column {name!r} must contain images as bytes or base64")
        return data.assign(**{name: pd.Series(cells, data.index, object)})

    def _expand_batch(self, data: Any) -> Any:
        """Undo MLflow's conversion of the JSON field `inputs`, which packs columns of strings into one row of lists."""
        schema = self.model.schema
        if not schema.names or not isinstance(data, pd.DataFrame) or len(data) != 1:
            return data
        columns = data.iloc[0].to_dict()
        expects_lists = all(schema.get_column_type(name).is_list for name in schema.names)
        if expects_lists or not all(isinstance(cells, list) for cells in columns.values()):
            return data
        lengths = {name: len(cells) for name, cells in columns.items()}
        if len(set(lengths.values())) > 1:
            raise MlflowException.invalid_parameter_value(f"The input columns differ in length: {lengths}")
        return pd.DataFrame(columns)


def _decode_base64(content: Any) -> Any:
    """MLflow decodes base64 in a JSON data frame, but not in the field `inputs`. No image file is valid base64."""
    try:
        return base64.b64decode(content, validate=True)
    except (TypeError, ValueError):
        return content
