"""The stages from an experiment's inputs to the rows that heads train on: scan, encode, split and preprocess.

The scan opens and validates the inputs. It starts workers only to list and hash many images.
"""

import itertools
import threading
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, cast

from codebooks import InputError
from codebooks.designs.registry import GRAPH_CODES
from codebooks.errors import format_items
from orchestrator.config.experiment import Experiment
from orchestrator.config.sections import DataSettings
from orchestrator.executors.factory import LazyExecutor, has_cluster
from orchestrator.runs import RUN_MANIFEST_FILE
from tasks.datasets.annotation import compute_group_indices, warn_about_shared_groups
from tasks.datasets.label_names import add_empty_classes, read_label_names
from tasks.datasets.labels import merge_class_sizes, warn_about_suspicious_classes
from tasks.datasets.options import ReadOptions
from tasks.datasets.schema import Schema
from tasks.datasets.unseen import report_unseen_classes
from tasks.encoders.backbone import TEXT
from tasks.encoders.transforms import CENTRE_VIEW
from tasks.heads.base import InputFormat
from tasks.preprocessing.preprocessor import Preprocessor, fit_preprocessor
from tasks.preprocessing.vectors import infer_pixel_shape
from tasks.runtime.executor import Executor
from tasks.runtime.logs import collect_warnings, logger
from tasks.sources.base import Source, SourceContext, convert_sparsity
from tasks.sources.opening import open_source
from tasks.storage.files import compute_fingerprint, get_content_fingerprint
from tasks.storage.paths import StoragePath
from tasks.subsets.splitters import Dataset, Splitter, StratifiedSplitter
from tasks.subsets.subset import DatasetSubset, Split

MAX_EXACTLY_ROUNDED_CLASSES = 128


@dataclass(frozen=True, eq=False)
class InputManifest:
    """A run's opened inputs. Images have been listed and hashed, but encoding may still find some unreadable."""

    train: Source  # Dense or sparse, as the head requires.
    validation: Source | None
    test: Source | None
    views: Sequence[str]  # The views of the training images. Empty if only the centre crop is used.
    input_schema: Schema  # The training schema before the conversion between dense and sparse.
    input_class_count: int  # For the default head. It is counted only for text.
    class_sizes: dict[str, int]  # In the order of the codebook's rows.
    unseen_class_sizes: dict[str, int]  # The test row count of each class that is absent from training.
    label_names: Mapping[str, str] = field(default_factory=dict)

    @property
    def sources(self) -> list[Source]:
        """The training, validation and test sources that exist, in this order."""
        return [source for source in (self.train, self.validation, self.test) if source]

    @property
    def row_count(self) -> int:
        """The number of training rows."""
        return self.train.row_count

    @property
    def test_row_count(self) -> int:
        """The number of test rows."""
        return self.test.row_count if self.test else 0

    @property
    def worker_paths(self) -> list[StoragePath]:
        """The paths outside the cache that workers must be able to read."""
        return [path for source in self.sources for path in source.worker_paths]

    def count_cache_misses(self) -> int:
        """Return the number of (payload, view) pairs that are missing from the feature cache."""
        centre_count = sum(source.count_cache_misses() for source in self.sources)
        return centre_count + sum(self.train.count_cache_misses(view) for view in self.views if view != CENTRE_VIEW)


def scan_inputs(experiment: Experiment, start_executor: Callable[[], Executor] | None = None) -> InputManifest:
    """Open the inputs of `experiment`. Without `start_executor`, any workers that the scan starts also end with it."""
    data = experiment.data
    if start_executor is None:
        with LazyExecutor(experiment.compute) as executor:
            return _open_sources(experiment, lambda: executor.start([data.train, data.test]), executor_required=False)
    # An existing run may be identical to this one, and then no workers are needed.
    return _open_sources(experiment, start_executor, not (experiment.out / RUN_MANIFEST_FILE).exists())


def _open_sources(
    experiment: Experiment, start_executor: Callable[[], Executor], executor_required: bool
) -> InputManifest:
    data = experiment.data
    cache = experiment.compute.cache.absolute()
    input_format = experiment.head.spec.input_format
    images = replace(experiment.images, combine=False) if input_format.is_pixels else experiment.images
    images, text_backbone = images.split_text_backbone(cache)
    workers = experiment.compute.workers
    context = SourceContext(
        cache=cache,
        backbone=images.resolve_backbone(cache, input_format.image_size, input_format.uses_last_layer),
        text_backbone=text_backbone,
        images=images,
        start_executor=start_executor,
        executor_required=executor_required,
        has_workers=has_cluster(experiment.compute) if workers is None else workers > 0,
    )
    options = ReadOptions(**data.get_read_options())
    source = open_source(data.train, options, context)
    class_count = len(source.class_sizes) if source.schema.text_column_count else 0
    resolved = experiment.resolve_defaults(source.schema, class_count)
    input_format = resolved.head.spec.input_format
    train = source if input_format.is_sparse is None else convert_sparsity(source, as_sparse=input_format.is_sparse)
    _check_backbones(train, context)
    if input_format.is_pixels:
        infer_pixel_shape(train.schema)  # Raises an error unless the rows are pixels.
    if source.schema.names is None and not train.has_columns:
        data.reject_table_options()

    validation, test = _open_held_out_data(data, train, replace(options, training_schema=train.schema), context)
    class_sizes = merge_class_sizes(train.name, train.class_sizes)
    names = read_label_names(data.label_names, class_sizes, train.schema.integer_labels) if data.label_names else {}
    if names and input_format.is_sparse and resolved.code.name == "tree" and train.schema.text_column_count:
        class_sizes = add_empty_classes(class_sizes, names)  # The reranker can predict these from their names.
    unseen = report_unseen_classes(test.name, test.class_sizes, class_sizes, train.schema.has_tags) if test else {}
    return InputManifest(
        train, validation, test, images.view_names, source.schema, class_count, class_sizes, unseen, names
    )


def _check_backbones(train: Source, context: SourceContext) -> None:
    """Raise `InputError` if the `images` settings request a backbone that does not produce the training features."""
    images = context.images
    if images.nested_classes and not train.schema.nested_classes:
        raise InputError(f"`images.nested_classes` requires images in class directories, which {train.name} is not")
    backbones = {backbone.modality: backbone for backbone in train.schema.backbones}
    requests = [context.text_backbone] if context.text_backbone else []
    if images.specifies_backbone:
        requests.append(context.backbone)
    elif images.bits:
        requests.append(backbones.get(context.backbone.modality, context.backbone))
    for requested in requests:
        actual = backbones.get(requested.modality)
        if not actual and requested.modality == TEXT:
            raise InputError(
                f"{train.name} contains no text for {requested}. To add some, set `data.types=COLUMN=text`"
            )
        if not actual:
            raise InputError(f"{train.name} contains no images for the backbone {requested}")
        expected = requested if requested.modality == TEXT else replace(requested, bits=images.bits or actual.bits)
        if expected != actual:
            raise InputError(f"{train.name} contains features of {actual}, but the settings request {expected}")


def _open_held_out_data(
    data: DataSettings, train: Source, options: ReadOptions, context: SourceContext
) -> tuple[Source | None, Source | None]:
    """Return the validation source and the test source."""
    splits = train.held_out_splits
    validation_options = replace(options, role="validation")
    if not data.test and "test" not in splits:  # A validation split then serves as the test data.
        return None, open_source(data.train, validation_options, context) if splits else None
    test = open_source(data.test or data.train, replace(options, role="test"), context)
    if data.test and data.test != data.train and "test" in splits:
        logger.info(f"The scores are computed on `data.test`, not on the test split in {data.train}")
    if "validation" not in splits:
        return None, test
    if data.validation is not None or data.folds:
        logger.warning(f"The validation split in {data.train} is not used, as `data.validation` or `data.folds` is set")
        return None, test
    validation = open_source(data.train, validation_options, context)
    is_test_data = get_content_fingerprint(validation.fingerprint) == get_content_fingerprint(test.fingerprint)
    return None if is_test_data else validation, test


class StageCache:
    """Memoizes stages, so that a sweep's runs share their results. It is thread-safe, and the results are immutable."""

    def __init__(self) -> None:
        self.results: dict[Hashable, Any] = {}
        self._locks: dict[Hashable, threading.Lock] = {}

    def get_or_compute[Value](self, key: Hashable, stage: Callable[..., Value], *arguments: Any) -> Value:
        """Return `stage(*arguments)`, or the result of the first call with the same `stage` and `key`.

        Concurrent calls wait for the first. An exception is not cached, so the next of them then runs the stage.
        """
        with self._locks.setdefault((stage, key), threading.Lock()):
            if (stage, key) not in self.results:
                self.results[stage, key] = stage(*arguments)
            return cast(Value, self.results[stage, key])

    @property
    def manifests(self) -> list[InputManifest]:
        """The inputs that have been scanned so far."""
        return [result for result in self.results.copy().values() if isinstance(result, InputManifest)]


@dataclass(frozen=True, eq=False)
class EncodedData:
    """The stored features of all inputs, and what encoding them found."""

    dataset: Dataset
    class_sizes: dict[str, int]  # without the classes that have no readable image
    unseen_class_sizes: dict[str, int]  # test rows of the classes that the training data lacks
    skipped: dict[str, dict[str, str]]  # the cause, by input and then by row id
    extracted_count: int  # (image, view) pairs that this run extracted
    decoder_counts: dict[str, int]  # those pairs, by image decoder


@dataclass(frozen=True, eq=False)
class PreparedData:
    """The encoded, split and preprocessed rows of an experiment."""

    encoded: EncodedData
    splitter: Splitter
    split: Split  # with a fitted preprocessor, but without principal components

    @property
    def classes(self) -> list[str]:
        """The class names, in the order of the codebook's rows."""
        return self.encoded.dataset.classes


def open_inputs(
    experiment: Experiment, cache: StageCache, start_executor: Callable[[], Executor] | None = None
) -> tuple[Experiment, InputManifest]:
    """Scan the inputs, and return them with the experiment's defaults resolved for their schema."""
    input_format = experiment.head.spec.input_format if experiment.head.name else None
    code = experiment.code
    # These settings determine whether named labels without rows become classes.
    naming = experiment.data.label_names and (experiment.head.name, code.name, code.width, code.columns)
    key = (experiment.data, experiment.images, input_format, naming)
    manifest = cache.get_or_compute(key, scan_inputs, experiment, start_executor)
    return experiment.resolve_defaults(manifest.input_schema, manifest.input_class_count), manifest


def prepare_data(
    experiment: Experiment,
    manifest: InputManifest,
    executor: Executor,
    cache: StageCache,
    splitter: Splitter | None = None,
) -> PreparedData:
    """Encode the inputs, split their rows, and fit the head's preprocessor on the training rows.

    `splitter` replaces the one that `experiment.data` selects.
    """
    encoded = cache.get_or_compute(manifest, encode_inputs, manifest, executor)
    run_index = next(cache.get_or_compute(encoded, itertools.count))
    if run_index:  # Only the first run of a sweep counts the extraction.
        encoded = replace(encoded, extracted_count=0, decoder_counts={})
    dataset = encoded.dataset
    if splitter is None:
        row_count = sum(dataset.train.shard_sizes)
        label_count = sum(encoded.class_sizes.values()) if experiment.head.spec.input_format.is_sparse else 0
        splitter = experiment.data.create_splitter(row_count, bool(dataset.test), bool(dataset.validation), label_count)
        # Rounding by the largest remainder never holds out a row of a small class, so a reranker would learn that
        # those never occur. Matrix codes keep it, because extending a stored run must reproduce its split.
        has_long_tail = dataset.train.schema.sparse and len(dataset.classes) > MAX_EXACTLY_ROUNDED_CLASSES
        if has_long_tail and experiment.code.name in GRAPH_CODES and isinstance(splitter, StratifiedSplitter):
            splitter = replace(splitter, rounds_randomly=True)
    split_key = (dataset, experiment.data.folds, splitter.rounds_randomly)
    split = cache.get_or_compute(split_key, type(splitter).split, splitter, dataset, executor)
    input_format = experiment.head.spec.input_format
    split = cache.get_or_compute((split.training, input_format), _preprocess_split, split, input_format, executor)
    return PreparedData(encoded, splitter, split)


def encode_inputs(manifest: InputManifest, executor: Executor) -> EncodedData:
    """Encode every input and every view of the training data, through the feature cache."""
    train = manifest.train.encode(executor)
    validation = manifest.validation.encode(executor) if manifest.validation else None
    test = manifest.test.encode(executor) if manifest.test else None
    views = [train.encode(executor, view) for view in manifest.views]
    class_sizes = merge_class_sizes(train.name, train.class_sizes)
    if empty_classes := [label for label, size in manifest.class_sizes.items() if not size]:
        class_sizes = add_empty_classes(class_sizes, empty_classes)
    unseen_class_sizes = manifest.unseen_class_sizes
    if dropped_classes := sorted(manifest.class_sizes.keys() - class_sizes.keys()):
        logger.warning(f"Dropped classes with no readable image: {format_items(dropped_classes)}")
        unseen_class_sizes = report_unseen_classes(test.name, test.class_sizes, class_sizes) if test else {}
    dataset = Dataset(
        train=train.feature_set,
        classes=list(class_sizes),
        test=test.feature_set if test else None,
        validation=validation.feature_set if validation else None,
        views=[view.feature_set for view in views],
        weights=train.weights,
        groups=compute_group_indices(manifest.train.groups, train.feature_set) if manifest.train.groups else None,
    )
    if validation and manifest.validation and manifest.validation.groups:
        validation_groups = compute_group_indices(manifest.validation.groups, validation.feature_set)
        dataset = replace(dataset, validation_groups=validation_groups)
    warn_about_suspicious_classes(dataset.classes, train.schema.has_tags)
    warn_about_shared_groups(manifest.train.groups, manifest.test and manifest.test.groups)
    sources = [source for source in (train, validation, test) if source]
    skipped = {source.name: dict(source.skipped) for source in sources if source.skipped}
    extracted_count = sum(source.encoded_count for source in (*sources, *views))
    decoder_counts = sum((Counter(source.decoder_counts) for source in (*sources, *views)), Counter[str]())
    return EncodedData(dataset, class_sizes, unseen_class_sizes, skipped, extracted_count, dict(decoder_counts))


def _preprocess_split(split: Split, input_format: InputFormat, executor: Executor) -> Split:
    schema = split.training.features.schema
    is_sparse = input_format.is_sparse
    if is_sparse is None:
        is_sparse = not schema.embeddings and (schema.is_text_only or not schema.text_column_count)

    def fit(training: DatasetSubset) -> Preprocessor:
        return fit_preprocessor(training, executor, input_format.is_pixels, is_sparse, input_format.is_unscaled)

    preprocessor = fit(split.training)
    if not preprocessor.depends_on_labels:
        return split.with_preprocessor(preprocessor)

    def fit_fold(fold: Split) -> Preprocessor:
        try:
            return fit(fold.training)
        except InputError:  # The fold's rows alone have no usable feature.
            return preprocessor

    with collect_warnings():  # They would repeat those of the fit on all rows.
        fold_preprocessors = tuple(map(fit_fold, split.get_fold_splits()))
    return split.with_preprocessor(preprocessor)._replace(fold_preprocessors=fold_preprocessors)


def fingerprint_training_rows(experiment: Experiment, data: PreparedData) -> str:
    """Return a fingerprint that is equal for runs whose heads were trained on the same rows."""
    settings = experiment.data
    validation_fraction = 0 if data.splitter.folds else data.splitter.validation_fraction
    grouping = [settings.group, settings.group_equal_rows] if settings.group or settings.group_equal_rows else []
    features = data.encoded.dataset.train.fingerprint
    view_names = experiment.images.view_names
    rounding = ["random rounding"] if validation_fraction and data.splitter.rounds_randomly else []
    return compute_fingerprint(features, validation_fraction, settings.split_seed, view_names, *grouping, *rounding)
