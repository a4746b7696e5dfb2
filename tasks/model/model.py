"""A trained classifier. Every interface predicts through it."""

import hashlib
import inspect
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import fields
from functools import cached_property
from typing import Any, Literal, NamedTuple, Self, override

import numpy as np
import pyarrow as pa
from scipy import sparse

from codebooks import InputError, MatrixCodebook
from codebooks.arrays import MAX_CHUNK_VALUES, Floats, find_first_true
from codebooks.decoding.decoder import Decoder, Ranking, TagDecoder
from codebooks.decoding.fitted import compute_codeword_novelty
from codebooks.errors import create_keyword_error, name_keywords
from codebooks.margin_scoring import Margins, as_margins, find_top_indices
from tasks.datasets.options import ReadOptions, resolve_label_setting
from tasks.datasets.tables import InputRows
from tasks.heads.base import get_config_class
from tasks.heads.datatypes import Predictor
from tasks.metrics.decision_rule import find_acceptance_threshold
from tasks.metrics.records import EvaluationScores
from tasks.model.costs import build_cost_matrix
from tasks.model.evaluation import EvaluationTotals
from tasks.model.input_rows import NON_FINITE_MESSAGE, InputReader, InputSummary, reject_non_finite_rows
from tasks.model.manifest import MODEL_MANIFEST, ModelManifest, translate_load_errors
from tasks.model.table_output import ERROR_COLUMN, require_distinct_names
from tasks.runtime.executor import Device, get_default_fixed_point
from tasks.runtime.gpu import translate_device_errors
from tasks.runtime.logs import logger
from tasks.runtime.progress import ProgressBar
from tasks.sources.base import SourceContext
from tasks.storage.files import compute_fingerprint, get_default_cache_directory
from tasks.storage.paths import PathLike, StoragePath, parse_storage_path
from tasks.storage.shards import Features


class MarginChunk(NamedTuple):
    """Consecutive input rows. The arrays describe the readable ones, or one placeholder row if there are none."""

    rows: InputRows
    margins: Margins
    inlier_weights: Floats | None


class OutputOptions(NamedTuple):
    """The validated options of `Model.predictions`."""

    top_k: int
    decoder: str | None
    acceptance_threshold: float | None
    novelty: bool
    cost_matrix: Floats | None


class Model:
    """A trained classifier, which `manyheads.load_model` returns. All of it is in memory, except for a backbone.

    The `data` of each method is a path, an array, a SciPy matrix, a data frame, or a list of texts or images. A table's
    columns are matched by name. `read_options` are the keywords with which `train` reads an input, such as `delimiter`,
    `id_column` or `image_folder`. Input that does not match the training data raises `InputError`.

    Attributes:
        classes: The class names, in the order of the codebook's rows.
        codebook: The output code.
        head: The name of the kind of binary classifier, such as "mlp".

    Examples:
        >>> model = manyheads.load_model("runs/a")
        >>> model.predict("new.csv").column_names
        ['id', 'label', 'probability']
    """

    def __init__(self, manifest: ModelManifest, device: str, cache: StoragePath, trust: Sequence[str]) -> None:
        self.manifest = manifest
        self.classes = manifest.classes
        self.head = manifest.head
        self.schema = manifest.schema
        self.codebook = manifest.read_codebook()
        self.stored_heads = manifest.read_heads(trust)
        self.preprocessor = self.stored_heads.preprocessor
        self.margin_model = manifest.read_margin_model()
        self.reranker = manifest.read_reranker()
        self.device = device
        self.cache = cache
        self._decoders: dict[str, Decoder] = {}

    @classmethod
    def load(
        cls, path: PathLike, device: str = "auto", cache: PathLike | None = None, trust: Sequence[str] = ()
    ) -> Self:
        """Load a model from a directory, and validate it by predicting one row. `load_model` has the same arguments."""
        directory = parse_storage_path(path)
        if not (directory / MODEL_MANIFEST).is_file():
            directory = directory / "model"
            if not (directory / MODEL_MANIFEST).is_file():
                raise InputError(f"{path} holds no model. Pass a finished run's directory, or its model/ subdirectory")
        cache = parse_storage_path(cache).absolute() if cache else get_default_cache_directory()
        model = cls(ModelManifest.read(directory), device, cache, trust)
        with translate_load_errors(directory):
            model._validate()
        return model

    @override
    def __repr__(self) -> str:
        classes = f"{len(self.classes):,} {'labels' if self.schema.has_tags else 'classes'}"
        heads = f"{self.codebook.column_count:,} {self.head} heads ({self.codebook.method})"
        return f"<Model: {classes}, {heads}, {self.manifest.rule.decoder} decoder>"

    def __getstate__(self) -> dict[str, Any]:
        return {**{name: value for name, value in vars(self).items() if name != "heads"}, "_decoders": {}}

    @cached_property
    def heads(self) -> Predictor:
        """The function from stored rows to margins. It is not pickled, because it may hold device memory."""
        return get_config_class(self.head).trainer.load_predictor(self.stored_heads, self.device)

    def predict(self, data: Any, top_k: int = 1, decoder: str | None = None, **options: Any) -> pa.Table:
        """Predict the most probable labels of each row.

        Args:
            data: The input. It needs no labels.
            top_k: The number of labels for each row.
            decoder: The name of a decoder that overrides the model's default.
            **options: `accept`, `confidence`, `novelty`, `costs` and the read options, as in `predictions`.

        Returns:
            An Arrow table in input order, with the columns id, label, probability, label_2, probability_2 and so on. A
            multi-label model adds `labels`, the predicted set. A model with label names adds label_name, label_name_2
            and so on, and `label_names`. If an image file is unreadable, its row is null, and `error` has the reason.

        Examples:
            >>> model.predict("new.csv", top_k=2).column_names
            ['id', 'label', 'probability', 'label_2', 'probability_2']
        """
        return pa.concat_tables(self.predictions(data, top_k, decoder, **options))

    def predictions(
        self,
        data: Any,
        top_k: int = 1,
        decoder: str | None = None,
        *,
        accept: float | None = None,
        confidence: float = 0.95,
        novelty: bool = False,
        costs: Any = None,
        **read_options: Any,
    ) -> Iterator[pa.Table]:
        """Predict one chunk of rows at a time, so that memory does not grow with the input.

        Args:
            data: The input. It needs no labels.
            top_k: The number of labels for each row.
            decoder: The name of a decoder that overrides the model's default.
            accept: A precision between 0 and 1. Adds the column `accepted`, which marks a subset of the predictions
                that has at least this precision. It cannot be combined with `decoder` or `costs`.
            confidence: The probability with which the guarantee of `accept` holds.
            novelty: Adds the column `novelty`, a score from 0 to 1 that is high for a row of an unknown class.
            costs: Misclassification costs: an array [true class, predicted class], a dict {(true, predicted): cost},
                or the path of a CSV file with the columns true, predicted and cost. An unlisted error costs 1. Labels
                are then ranked by expected cost.
            **read_options: How to read `data`.

        Yields:
            Consecutive chunks of the table that `predict` returns.

        Examples:
            >>> for table in model.predictions("new.csv", novelty=True):
            ...     unknown = table.filter(table["novelty"].to_numpy() > 0.5)
        """
        options = self.resolve_output_options(top_k, decoder, accept, confidence, novelty, costs)
        summary = InputSummary()
        for chunk in self._iter_input(data, "predict", read_options, summary):
            table = self.build_table(chunk, options)
            yield table if summary.may_have_errors else table.drop_columns(ERROR_COLUMN)

    def probabilities(self, data: Any, decoder: str | None = None, **read_options: Any) -> Floats:
        """Compute the calibrated probability of every class.

        Args:
            data: The input. It needs no labels.
            decoder: The name of a decoder that overrides the model's default.
            **read_options: How to read `data`.

        Returns:
            A float32 array [rows, classes], in the order of `classes`, with NaN for an unreadable image. If the decoder
            ranks only a shortlist, the other classes share the remaining probability, or get 0 in a multi-label model.

        Examples:
            >>> probabilities = model.probabilities("new.csv")
            >>> first_row = dict(zip(model.classes, probabilities[0]))
        """
        compute_probabilities = self.get_decoder(decoder).compute_probabilities
        chunks = self._iter_input(data, "predict", read_options, InputSummary())
        arrays = [_insert_nan_rows(compute_probabilities(margins, weights), rows) for rows, margins, weights in chunks]
        return np.concatenate(arrays)

    def margins(self, data: Any, **read_options: Any) -> Floats:
        """Compute the heads' outputs, before decoding.

        Args:
            data: The input. It needs no labels.
            **read_options: How to read `data`.

        Returns:
            A float32 array [rows, columns], with NaN for an unreadable image. A positive margin favors the classes
            that have +1 in that column of `codebook`.

        Examples:
            >>> scores = model.margins("new.csv") @ model.codebook.matrix.T
        """
        chunks = self._iter_input(data, "predict", read_options, InputSummary())
        return np.concatenate([_insert_nan_rows(chunk.margins.to_dense(), chunk.rows) for chunk in chunks])

    def evaluate(
        self,
        data: Any,
        decoder: str | None = None,
        by_class: bool = False,
        *,
        accept: float | None = None,
        confidence: float = 0.95,
        **read_options: Any,
    ) -> EvaluationScores:
        """Score the model on labeled rows.

        Args:
            data: The input with its labels: a path, a data frame, or a pair (features, labels).
            decoder: The name of a decoder that overrides the model's default.
            by_class: Adds the key `by_class`, with each class's row count, precision, recall and F1.
            accept: A precision, as in `predictions`. Adds the keys `acceptance_threshold`, `coverage` and
                `accepted_precision`.
            confidence: The probability with which the guarantee of `accept` holds.
            **read_options: How to read `data`.

        Returns:
            A dict of scores under the keys of metrics.json, such as `accuracy`, `log_loss` and `calibration_error`.
            `unseen_classes` counts the rows of each class that the model lacks.

        Examples:
            >>> scores = model.evaluate("test.csv", by_class=True)
            >>> recalls = {label: row["recall"] for label, row in scores["by_class"].items()}
        """
        options = self.resolve_output_options(decoder=decoder, accept=accept, confidence=confidence)
        summary = InputSummary()
        totals = self.accumulate_totals(self._iter_input(data, "test", read_options, summary), options)
        return totals.compute_scores(self.classes, summary, by_class, self.manifest.names)

    def compute_fingerprint(self) -> str:
        """Return a hash of what this object predicts with, whatever its directory now contains."""
        decoder_arrays = [part.to_arrays() for part in (self.margin_model, self.reranker) if part]
        digest = hashlib.sha256()
        for arrays in (*self.stored_heads.blocks, self.preprocessor.to_arrays(), *decoder_arrays):
            for name in sorted(arrays):
                digest.update(np.ascontiguousarray(arrays[name]).data)
        return compute_fingerprint(digest.hexdigest(), self.manifest.to_json())

    def resolve_output_options(
        self,
        top_k: int = 1,
        decoder: str | None = None,
        accept: float | None = None,
        confidence: float = 0.95,
        novelty: bool = False,
        costs: Any = None,
    ) -> OutputOptions:
        """Validate these arguments of `predictions`."""
        if top_k < 1:
            raise InputError(f"`top_k` must be at least 1, not {top_k}")
        row_decoder = self.get_decoder(decoder)
        if accept is not None and (costs is not None or row_decoder is not self.get_decoder()):
            raise InputError("`accept` is valid only for the model's own ranking, so not with `decoder` or `costs`")
        if self.schema.has_tags and costs is not None:
            raise InputError("`costs` needs a single-label model")
        cost_matrix = None if costs is None else build_cost_matrix(costs, self.classes)
        threshold = None
        if accept is not None:
            threshold = find_acceptance_threshold(self.manifest.rule.acceptance, accept, confidence)
            logger.info(f"acceptance threshold {threshold:.4f}: precision {accept:.1%} at {confidence:.0%} confidence")
        return OutputOptions(top_k, decoder, threshold, novelty, cost_matrix)

    def create_reader(self, role: Literal["test", "predict"], read_options: dict[str, Any]) -> InputReader:
        """Return a reader that uses the options of the training data, unless `read_options` override them."""
        manifest_keys = ("label", "label_separator", "id_column", "ignored", "decimal_comma", "quoting")
        options: dict[str, Any] = {key: getattr(self.manifest, key) for key in manifest_keys}
        options |= {"cache": self.cache, "requires_id_column": bool(read_options.get("id_column")), **read_options}
        options |= resolve_label_setting(options["label"])
        options["fallbacks"] = {key: value for key, value in self.manifest.read_fallbacks.items() if key not in options}
        if options.get("image_folder"):
            options["image_folder"] = parse_storage_path(options["image_folder"]).absolute()
        context_keys = options.keys() & {field.name for field in fields(SourceContext)}
        context = SourceContext(**{key: options.pop(key) for key in context_keys})
        require_distinct_names(options.get("keep_columns", ()), bool(self.manifest.names))
        return InputReader(ReadOptions(role, self.schema, scratch_directory=context.cache, **options), context)

    def iter_margins(
        self, data: Any, reader: InputReader, device: Device, summary: InputSummary
    ) -> Iterator[MarginChunk]:
        """Yield chunks of bounded size, and count their rows in `summary`. `device` is for the backbone."""
        is_lazy = get_config_class(self.head).trainer.has_lazy_margins
        margins_per_row = self.codebook.decoded_margin_count if is_lazy else self.codebook.column_count
        step = max(1, MAX_CHUNK_VALUES // margins_per_row)
        with translate_device_errors():
            for batch in reader.iter_rows(data, device, summary):
                summary.unseen_features |= self.preprocessor.find_unseen_features(batch.features)
                for rows in batch.split(step):
                    chunk = self._compute_margins(rows)
                    if not is_lazy and not np.isfinite(chunk.margins.to_dense()).all():
                        is_finite = np.isfinite(chunk.margins.to_dense()).all(1)
                        if not reader.options.tolerates_bad_rows:
                            row_id = rows.get_readable_ids()[find_first_true(~is_finite)]
                            raise InputError(f"{summary.name}: row {row_id} {NON_FINITE_MESSAGE}")
                        chunk = self._compute_margins(reject_non_finite_rows(rows, is_finite))
                    summary.add_errors(chunk.rows.errors)
                    if chunk.inlier_weights is not None:
                        summary.out_of_range_count += int((chunk.inlier_weights < 0.5).sum())
                    yield chunk

    def build_table(self, chunk: MarginChunk, options: OutputOptions) -> pa.Table:
        """Return a row for each input row of `chunk`: its id, its kept columns, its predictions and its error."""
        decoder = self.get_decoder(options.decoder)
        ranking = self._rank_classes(decoder, chunk, options.top_k, options.cost_matrix)
        columns = {}
        for rank in range(min(options.top_k, ranking.classes.shape[1])):
            suffix = f"_{rank + 1}" if rank else ""
            columns[f"label{suffix}"] = self._output_labels.take(ranking.classes[:, rank])
            columns[f"probability{suffix}"] = pa.array(ranking.probabilities[:, rank], pa.float32())
            if self.manifest.names:
                columns[f"label_name{suffix}"] = self._output_names.take(ranking.classes[:, rank])
        if isinstance(decoder, TagDecoder):
            columns |= self._build_tag_lists(decoder, ranking)
        if options.acceptance_threshold is not None:
            confidences = self.manifest.rule.compute_confidences(decoder, ranking)
            columns["accepted"] = pa.array(confidences >= options.acceptance_threshold)
        if options.novelty:
            columns["novelty"] = pa.array(self._compute_novelty(chunk, ranking), pa.float32())
        rows = chunk.rows
        if rows.errors.null_count < len(rows.errors):
            is_readable = np.asarray(rows.errors.is_null())
            indices = pa.array(np.cumsum(is_readable) - 1, mask=~is_readable)
            columns = {name: column.take(indices) for name, column in columns.items()}
        kept = {} if rows.kept is None else dict(zip(rows.kept.column_names, rows.kept.columns, strict=True))
        return pa.table({"id": rows.ids, **kept, **columns, ERROR_COLUMN: rows.errors})

    def accumulate_totals(
        self, chunks: Iterable[MarginChunk], options: OutputOptions, retains_rows: bool = False
    ) -> EvaluationTotals:
        """Return the totals of the labeled `chunks`, with each row's prediction if `retains_rows`."""
        decoder = self.get_decoder(options.decoder)
        totals = EvaluationTotals(decoder, options.acceptance_threshold, self.manifest.rule.accepts_sets)
        for rows, margins, inlier_weights in chunks:
            if len(rows.labels):
                ids = rows.get_readable_ids() if retains_rows else None
                totals.add_chunk(margins, rows.labels, inlier_weights, self._class_names, ids)
        return totals

    def get_decoder(self, name: str | None = None) -> Decoder:
        """Return the calibrated decoder `name`, or the model's own."""
        name = name or self.manifest.rule.decoder
        if name not in self._decoders:
            rule = self.manifest.rule
            self._decoders[name] = rule.build_decoder(self.codebook, name, self.margin_model, self.reranker)
        return self._decoders[name]

    def _validate(self) -> None:
        margins = as_margins(self.heads(self._create_zero_row()))
        actual = len(self._class_names.unique()), margins.to_dense().shape[1]
        expected = self.codebook.class_count, self.codebook.column_count
        if actual != expected:
            raise ValueError(f"the numbers of classes and heads are {actual}, but the codebook's shape is {expected}")
        if len(self.manifest.names) not in (0, len(self.classes)):
            raise ValueError(f"there are {len(self.manifest.names)} names for {len(self.classes)} classes")
        if not np.isfinite(self.get_decoder().rank_classes(margins).probabilities).all():
            raise ValueError("the weights are not finite")

    def _create_zero_row(self) -> Features:
        shape = (1, self.schema.width)
        return sparse.csr_array(shape, dtype=np.float32) if self.schema.sparse else np.zeros(shape, np.float32)

    def _iter_input(
        self, data: Any, role: Literal["test", "predict"], read_options: dict[str, Any], summary: InputSummary
    ) -> Iterator[MarginChunk]:
        """Call `iter_margins` on a whole input, show the progress, and then log the warnings."""
        device = Device(self.device, get_default_fixed_point())
        keywords = {f"data.{item.name}": item.name for item in (*fields(ReadOptions), *fields(SourceContext))}
        if unknown := read_options.keys() - keywords.values():
            names = [*keywords.values(), *inspect.signature(self.predictions).parameters, "by_class"]
            raise create_keyword_error(min(unknown), {name: repr(name) for name in names if name not in unknown})
        with name_keywords(keywords), ProgressBar("predict", None, "rows") as progress:
            for chunk in self.iter_margins(data, self.create_reader(role, read_options), device, summary):
                yield chunk
                progress.update(len(chunk.rows.ids))
        summary.report()

    def _compute_margins(self, rows: InputRows) -> MarginChunk:
        if not rows.errors.null_count:
            return MarginChunk(rows, as_margins(self.heads(self._create_zero_row())), None)
        margins = as_margins(self.heads(rows.features))
        return MarginChunk(rows, margins, self.preprocessor.compute_inlier_weights(rows.features))

    def _rank_classes(self, decoder: Decoder, chunk: MarginChunk, top_k: int, cost_matrix: Floats | None) -> Ranking:
        if cost_matrix is None:
            return decoder.rank_classes(chunk.margins, top_k, inlier_weights=chunk.inlier_weights)
        probabilities = decoder.compute_probabilities(chunk.margins, chunk.inlier_weights)
        classes = find_top_indices(-probabilities @ cost_matrix, min(top_k, len(self.classes)))
        return Ranking(classes, np.take_along_axis(probabilities, classes, 1), np.empty(0, np.float32))

    def _compute_novelty(self, chunk: MarginChunk, ranking: Ranking) -> Floats:
        # In a graph code or a single column, the distance to the nearest codeword carries almost no information.
        if not isinstance(self.codebook, MatrixCodebook) or self.codebook.column_count == 1:
            return np.asarray(1 - ranking.probabilities.max(1))
        if self.margin_model:
            novelty = self.margin_model.compute_novelty(chunk.margins.to_dense())
        else:
            novelty = compute_codeword_novelty(self.codebook, chunk.margins.to_dense())
        return novelty if chunk.inlier_weights is None else np.maximum(novelty, 1 - chunk.inlier_weights)

    def _build_tag_lists(self, decoder: TagDecoder, ranking: Ranking) -> dict[str, pa.Array]:
        is_predicted = decoder.apply_thresholds(ranking)
        offsets = np.append(0, np.cumsum(is_predicted.sum(1))).astype(np.int32)
        tags = ranking.classes[is_predicted]
        columns = {"labels": pa.ListArray.from_arrays(offsets, self._output_labels.take(tags))}
        if self.manifest.names:
            columns["label_names"] = pa.ListArray.from_arrays(offsets, self._output_names.take(tags))
        return columns

    @cached_property
    def _class_names(self) -> pa.Array:
        return pa.array(self.classes, pa.string())

    @cached_property
    def _output_labels(self) -> pa.Array:
        return self._class_names.cast(pa.int64()) if self.schema.integer_labels else self._class_names

    @cached_property
    def _output_names(self) -> pa.Array:
        return pa.array([name or None for name in self.manifest.names], pa.string())


def _insert_nan_rows(values: Floats, rows: InputRows) -> Floats:
    """Expand the `values` of the readable rows to all `rows`."""
    if rows.errors.null_count == len(rows.errors):
        return values
    expanded = np.full((len(rows.errors), values.shape[1]), np.nan, values.dtype)
    expanded[np.asarray(rows.errors.is_null())] = values
    return expanded
