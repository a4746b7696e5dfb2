"""Helpers that open and encode images with the `pixels` backbone, which needs no network."""

from pathlib import Path

from tasks.datasets.options import ReadOptions
from tasks.encoders.settings import ImageSettings
from tasks.runtime.executor import InProcessExecutor
from tasks.sources.base import SourceContext
from tasks.sources.opening import open_source

IMAGE_SIDE = 8
PIXEL_RUN_OPTIONS = {"backbone": "pixels", "size": 16, "head": "kernel"}


def open_images(data, cache="cache", bits=None, nested_classes=False, **options):
    """Open `data`. `options` are fields of `ReadOptions`."""
    settings = ImageSettings("pixels", size=IMAGE_SIDE, bits=bits, nested_classes=nested_classes)
    context = SourceContext(Path(cache).absolute(), settings.resolve_backbone(Path(cache)), settings)
    return open_source(data, ReadOptions(**options), context)


def encode_images(data, **options):
    """Open and encode `data`. `options` are those of `open_images`."""
    return open_images(data, **options).encode(InProcessExecutor())


def read_rows(source):
    """Return the only batch of an encoded source."""
    [rows] = source.iter_batches()
    return rows
