"""Write self-contained outputs: the features of a directory of images, or a model."""

import re
from dataclasses import replace
from functools import partial

from codebooks import InputError
from orchestrator.config.sections import ComputeSettings
from orchestrator.executors.factory import LazyExecutor
from tasks.datasets.features import FEATURES_MANIFEST, FeatureSet
from tasks.datasets.options import ReadOptions
from tasks.encoders.backbone import BACKBONE_WEIGHTS_FILE
from tasks.encoders.pretrained import create_encoder
from tasks.encoders.settings import ImageSettings
from tasks.encoders.transforms import CENTRE_VIEW, MIRROR_VIEW
from tasks.model.model import Model
from tasks.readers.image_files import UnlabelledError
from tasks.runtime.executor import Executor, InProcessExecutor
from tasks.runtime.logs import logger
from tasks.sources.base import VIEWS_DIRECTORY, RowSource, SourceContext
from tasks.sources.encoding import PayloadSource
from tasks.sources.opening import open_source
from tasks.storage.files import write_atomically
from tasks.storage.locks import hold_cache_lease
from tasks.storage.outputs import open_output_directory, resolve_output_file
from tasks.storage.paths import PathLike, StoragePath, parse_storage_path


def export_features(
    images: StoragePath, out: StoragePath, settings: ImageSettings, compute: ComputeSettings, options: ReadOptions
) -> FeatureSet:
    """Extract the features of every view of `images` to `out`, which must be new, empty or an earlier export."""
    with open_output_directory(out) as output:
        old_names = _list_feature_files(out)
        # A newly formatted volume contains lost+found.
        if not old_names and any(not path.name.startswith(".") and path.name != "lost+found" for path in out.iterdir()):
            raise InputError(f"{out} contains other files. Choose a new or empty directory for `out`.")
        extra_views = [name for name in settings.view_names if name != CENTRE_VIEW]
        with hold_cache_lease(compute.cache.absolute()):
            with LazyExecutor(compute) as workers:
                source = _open_images(images, settings, workers, options)
                centre, *views = _encode_views(source, extra_views, workers)
            with output.replace_files(old_names, keep_backup=False) as staging:
                centre.write_features(staging)
                source.schema.copy_weights(staging)
                for name, view in zip(extra_views, views, strict=True):
                    view.write_features(staging / VIEWS_DIRECTORY / name)
        return FeatureSet.open(out)


def _list_feature_files(directory: StoragePath) -> list[str]:
    """Return the files that an export's manifests list, including its views'. The shards may be corrupt or missing."""
    if not (directory / FEATURES_MANIFEST).exists():
        return []
    features = FeatureSet.read(directory)
    names = [FEATURES_MANIFEST, *(path.name for path in features.paths)]
    if features.schema.backbone and features.schema.backbone.has_custom_weights:
        names.append(BACKBONE_WEIGHTS_FILE)
    for view in (directory / VIEWS_DIRECTORY).iterdir() if (directory / VIEWS_DIRECTORY).is_dir() else ():
        if re.fullmatch(rf"{MIRROR_VIEW}|random-\d+", view.name):
            view_names = [name for name in _list_feature_files(view) if name != BACKBONE_WEIGHTS_FILE]
            names += [f"{VIEWS_DIRECTORY}/{view.name}/{name}" for name in view_names]
    return names


def _open_images(
    images: StoragePath, settings: ImageSettings, workers: LazyExecutor, options: ReadOptions
) -> PayloadSource:
    cache = workers.compute.cache.absolute()
    backbone = settings.resolve_backbone(cache)
    start_executor = partial(workers.start, [images])
    context = SourceContext(cache=cache, backbone=backbone, images=settings, start_executor=start_executor)
    try:
        source = open_source(images, options, context)
    except UnlabelledError:
        if options.label or options.label_columns:
            raise
        source = open_source(images, replace(options, role="predict"), context)
    if not isinstance(source, PayloadSource):
        raise InputError(f"{images} is not a directory of images. Pass it to train directly.")
    if source.held_out_splits:
        raise InputError(f"{images} contains splits. Extract each split to its own directory.")
    return source


def _encode_views(source: PayloadSource, extra_views: list[str], workers: LazyExecutor) -> list[RowSource]:
    """Encode the centre view and then `extra_views`. Workers start only if the cache lacks some features."""
    miss_count = sum(map(source.count_cache_misses, [CENTRE_VIEW, *extra_views]))
    executor: Executor = workers.start(source.worker_paths) if miss_count else InProcessExecutor()
    if miss_count and source.schema.backbone:
        executor.prepare_stage(create_encoder(source.schema.backbone).get_resources(miss_count))
        logger.info(executor.describe_workers())
    centre = source.encode(executor, CENTRE_VIEW)
    return [centre, *(centre.encode(executor, view) for view in extra_views)]


def export_model(model: Model, out: PathLike) -> None:
    """Write `model` as one file if `out` ends in .onnx, else as a directory that includes its backbone."""
    path = parse_storage_path(out)
    if path.suffix.lower() == ".onnx":
        from tasks.model.onnx_export import is_exported_onnx_file, serialize_onnx_model

        path = resolve_output_file(out, is_exported_onnx_file)
        content = serialize_onnx_model(model)
        with write_atomically(path) as temporary_path:
            temporary_path.write_bytes(content)
        return
    with open_output_directory(path) as output:
        if any(not entry.name.startswith(".") for entry in path.iterdir()):
            raise InputError(f"{out} contains other files. Choose a new or empty directory, or a name ending in .onnx.")
        with output.replace_files([], keep_backup=False) as staging:
            model.manifest.write_self_contained_copy(staging)
