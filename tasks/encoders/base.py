"""The interface that image and text encoders share, and the batching of payloads for a network."""

from abc import ABC, abstractmethod
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple, Protocol

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from codebooks import InputError
from tasks.encoders.backbone import Backbone
from tasks.encoders.transforms import CENTRE_VIEW
from tasks.readers.image_decoding import UnreadableError
from tasks.runtime.executor import Device, StageResources
from tasks.runtime.gpu import translate_device_errors
from tasks.runtime.logs import logger
from tasks.runtime.threads import map_in_batches
from tasks.storage.files import compute_fingerprint

CPU_DECODER = "cpu"

Payload = bytes | OSError  # The content of an image or a text, or the reason why an image cannot be read.
# A picklable function that yields the payload of each row of a reference table.
PayloadReader = Callable[[pa.Table], Iterator[bytes]]


class EncodedBatch(NamedTuple):
    """The result of encoding consecutive payloads."""

    features: NDArray[np.float16]  # [readable payloads, width]
    problems: list[str | None]  # For each payload, the reason why it is unreadable, or None.
    decoder_counts: dict[str, int]  # decoder name -> payload count


def concatenate_features(batches: list[NDArray[np.float16]], width: int) -> NDArray[np.float16]:
    """Return the features [rows, width] of `batches`. Raise `InputError` unless all are finite."""
    features = np.concatenate([batch for batch in batches if len(batch)] or [np.empty((0, width), np.float16)])
    if not np.isfinite(features).all():
        raise InputError("The backbone's features are not finite in float16. Check its weights")
    return features


class EncoderNetwork(Protocol):
    """The forward pass of an encoder."""

    batch_size: int  # Halved after an out-of-memory error.

    def __call__(self, inputs: NDArray[Any], /) -> NDArray[np.float16]:
        """Map stacked outputs of `Encoder.decode` to features [rows, width]."""


@dataclass(frozen=True)
class Encoder(ABC):
    """A frozen function from payloads to features. It is picklable, and imports torch only in `encode`."""

    backbone: Backbone
    view: str = CENTRE_VIEW

    @property
    def identity(self) -> str:
        """The subdirectory of the cache that contains the features. It changes whenever they would."""
        directory = f"images-v1/{compute_fingerprint(self.backbone.identity)}"
        return directory if self.view == CENTRE_VIEW else f"{directory}/{self.view}"

    @abstractmethod
    def get_resources(self, item_count: int) -> StageResources:
        """Return the resources for encoding `item_count` payloads."""

    @abstractmethod
    def get_shard_size_range(self, on_gpu: bool) -> tuple[int, int]:
        """Return the minimum and maximum payload count of a task. Tasks of a few seconds limit the loss on Ctrl-C."""

    @abstractmethod
    def decode(self, payload: bytes) -> NDArray[Any]:
        """Return the network input for one payload, or raise `UnreadableError`."""

    @abstractmethod
    def encode(self, payloads: Iterable[Payload], device: Device) -> EncodedBatch:
        """Decode and encode `payloads` in order, with the fastest pipeline that `device` supports."""


class HostPipeline:
    """The pipeline in which the CPU decodes every payload."""

    payloads_per_call = 1  # The number of payloads that are passed to a decoding thread at once.

    def __init__(self, encoder: Encoder, network: EncoderNetwork) -> None:
        self.encoder = encoder
        self.network = network

    def prepare_input(self, payload: Payload) -> Any:
        """Return the network input, or an error message as a `str`. This method runs on a decoding thread."""
        if isinstance(payload, OSError):
            return str(payload.strerror)
        try:
            return self.encoder.decode(payload)
        except UnreadableError as error:
            return str(error)

    def start_batch(self, inputs: list[Any]) -> Callable[[], EncodedBatch]:
        """Start encoding outputs of `prepare_input`, and return a function that waits for the result."""
        problems = [item if isinstance(item, str) else None for item in inputs]
        arrays = [item for item in inputs if not isinstance(item, str)]
        if not arrays:
            return lambda: EncodedBatch(np.empty((0, self.encoder.backbone.width), np.float16), problems, {})
        features = self.network(np.stack(arrays))
        return lambda: EncodedBatch(features, problems, {CPU_DECODER: len(arrays)})

    def encode_payloads(self, payloads: Iterable[Payload]) -> EncodedBatch:
        """Encode `payloads`, and concatenate the batches."""
        batches = list(self._iter_batches(payloads))
        return EncodedBatch(
            concatenate_features([batch.features for batch in batches], self.encoder.backbone.width),
            [problem for batch in batches for problem in batch.problems],
            dict(sum((Counter(batch.decoder_counts) for batch in batches), Counter[str]())),
        )

    def _iter_batches(self, payloads: Iterable[Payload]) -> Iterator[EncodedBatch]:
        """Encode `payloads` in order, halving the batch size after each out-of-memory error.

        Each batch starts before the previous one is awaited, so that a GPU is never idle.
        """
        import torch

        network = self.network
        thread_count = torch.get_num_threads()
        inputs = map_in_batches(self.prepare_input, payloads, thread_count, network.batch_size, self.payloads_per_call)
        pending: list[Any] = []
        running: deque[Callable[[], EncodedBatch]] = deque()
        while pending := [*pending, *islice(inputs, max(0, network.batch_size - len(pending)))]:
            batch = pending[: network.batch_size]
            try:
                with translate_device_errors():
                    running.append(self.start_batch(batch))
                del pending[: len(batch)]
            except MemoryError:
                if len(batch) == 1:
                    raise
                network.batch_size = len(batch) // 2
                logger.warning(f"Out of memory: reducing the backbone's batch size to {network.batch_size}")
            if len(running) > 1:
                yield running.popleft()()
        yield from (wait_for_batch() for wait_for_batch in running)
