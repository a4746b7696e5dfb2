"""The image encoder and the text encoder. Their networks, which import torch, are loaded on first use."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import batched
from typing import cast, override

import numpy as np
from numpy.typing import NDArray
from PIL import UnidentifiedImageError

from tasks.encoders.backbone import PIXELS, TEXT, Backbone
from tasks.encoders.base import EncodedBatch, Encoder, EncoderNetwork, HostPipeline, Payload, concatenate_features
from tasks.encoders.transforms import CENTRE_VIEW, load_pixels
from tasks.readers.image_decoding import UnreadableError
from tasks.runtime.executor import Device, StageResources


def create_encoder(backbone: Backbone, view: str = CENTRE_VIEW, gpu_decoding: bool = True) -> Encoder:
    """Return the encoder for the modality of `backbone`. `view` and `gpu_decoding` apply only to images."""
    return SentenceEncoder(backbone) if backbone.modality == TEXT else ImageEncoder(backbone, view, gpu_decoding)


class _FlattenPixels:
    """The network of the `pixels` backbone."""

    batch_size = 256

    def __call__(self, pixels: NDArray[np.uint8]) -> NDArray[np.float16]:
        return pixels.reshape(len(pixels), -1).astype(np.float16)


@dataclass(frozen=True)
class ImageEncoder(Encoder):
    """Encodes one view of each image. With `gpu_decoding`, a GPU also decodes JPEG files."""

    gpu_decoding: bool = True

    @override
    def get_resources(self, item_count: int) -> StageResources:
        gpu_fraction = int(self.backbone.name != PIXELS)
        return StageResources(math.ceil(item_count / 16), gpu_fraction, preload_module="tasks.encoders.image_network")

    @override
    def get_shard_size_range(self, on_gpu: bool) -> tuple[int, int]:
        return (128, 4096) if on_gpu or self.backbone.name == PIXELS else (16, 64)

    @override
    def decode(self, payload: bytes) -> NDArray[np.uint8]:
        try:
            return load_pixels(payload, self.backbone, self.view)
        except UnidentifiedImageError:
            raise UnreadableError("not an image in a supported format" if payload else "empty file") from None
        except MemoryError:
            raise
        except Exception as error:  # Pillow's decoders raise many exception types for corrupt files.
            raise UnreadableError(str(error) or type(error).__name__) from None

    def load_network(self, device: Device) -> EncoderNetwork:
        """Return the network on `device`."""
        if self.backbone.name == PIXELS:
            return _FlattenPixels()
        from tasks.encoders.image_network import load_image_network
        from tasks.runtime.devices import resolve_device

        return load_image_network(self.backbone, resolve_device(device.name), device.fixed_point)

    @override
    def encode(self, payloads: Iterable[Payload], device: Device) -> EncodedBatch:
        network = self.load_network(device)
        if self.backbone.name != PIXELS:
            from tasks.encoders.gpu_decoding import GpuPipeline
            from tasks.encoders.image_network import ImageNetwork

            if isinstance(network, ImageNetwork) and network.device.type == "cuda":
                return GpuPipeline(self, network, self.gpu_decoding).encode_payloads(payloads)
        return HostPipeline(self, network).encode_payloads(payloads)


class SentenceEncoder(Encoder):
    """Encodes UTF-8 text with a sentence model."""

    @override
    def get_resources(self, item_count: int) -> StageResources:
        return StageResources(math.ceil(item_count / 256), preload_module="tasks.encoders.sentence_network")

    @override
    def get_shard_size_range(self, on_gpu: bool) -> tuple[int, int]:
        return 256, 4096

    @override
    def decode(self, payload: bytes) -> NDArray[np.object_]:
        return np.array(payload.decode(), object)

    def load_network(self, device: Device) -> EncoderNetwork:
        """Return the network on `device`."""
        from tasks.encoders.sentence_network import load_sentence_network
        from tasks.runtime.devices import resolve_device

        return load_sentence_network(self.backbone, resolve_device(device.name), device.fixed_point)

    @override
    def encode(self, payloads: Iterable[Payload], device: Device) -> EncodedBatch:
        network = self.load_network(device)
        texts = map(self.decode, cast(Iterable[bytes], payloads))  # Only an image can be unreadable.
        batches = [network(np.stack(batch)) for batch in batched(texts, network.batch_size)]
        features = concatenate_features(batches, self.backbone.width)
        return EncodedBatch(features, [None] * len(features), {})
