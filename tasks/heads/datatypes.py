"""The inputs and outputs of a head's trainer."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypedDict

from numpy.typing import NDArray

from codebooks.arrays import Floats, Indices
from codebooks.decoding.decoder import Decoder
from codebooks.margin_scoring import Margins
from tasks.datasets.schema import Schema
from tasks.preprocessing.preprocessor import Preprocessor
from tasks.runtime.executor import Device
from tasks.storage.paths import StoragePath
from tasks.storage.shards import Features
from tasks.subsets.subset import DatasetSubset, SparseRowCache, Split, Targets

TRUST_HINT = "If you trust the source, allow each name with `compute.trust`, or with load_model(..., trust=[...])"
NamedArrays = dict[str, NDArray[Any]]
Predictor = Callable[[Features], Floats | Margins]  # maps stored features to margins [rows, columns]


@dataclass(frozen=True, eq=False)
class TrainingRequest:
    """A block of columns to train, and the rows to train it on."""

    targets: Targets
    subset: DatasetSubset
    seed: int
    device: Device
    checkpoint_directory: StoragePath  # persists across failed attempts
    leave_one_out_indices: Indices | None = None  # into `subset`; requires `HeadTrainer.supports_leave_one_out`
    # For a `ClosedFormTrainer`, which computes the first two itself if they are None.
    basis: NamedArrays | None = None  # the result of `create_basis`
    sums: NamedArrays | None = None  # the total of `sum_equations` over all rows
    defers_margins: bool = False  # allows `leave_one_out_factors` instead of `leave_one_out_margins` in the result
    row_cache: SparseRowCache | None = None  # set in the driver's process, whose threads share one copy of the rows

    @property
    def column_seeds(self) -> list[int]:
        """The random seed of each column."""
        return self.targets.derive_column_seeds(self.seed)


class TrainingResult(NamedTuple):
    """A trained block."""

    weights: NamedArrays
    losses: list[float]  # the mean training loss of each column
    device: str  # describes the device, precision and code path
    predictor: Predictor | None = None  # set if loading `weights` would require trusted names
    leave_one_out_margins: Floats | None = None  # [leave_one_out_indices, columns], each excluding the row's group
    leave_one_out_factors: NamedArrays | None = None  # for `ClosedFormTrainer.compute_left_out_margins`


class StoredHeads(NamedTuple):
    """A model's stored weights, with the input description that is needed to load them."""

    blocks: list[NamedArrays]  # in column order
    schema: Schema
    preprocessor: Preprocessor
    trusted_names: Sequence[str] = ()  # user-defined classes and functions that may be imported; "*" allows all


class FinalizationRequest(NamedTuple):
    """All trained blocks of a model: the input of `HeadTrainer.finalize_blocks`."""

    weight_files: list[StoragePath]  # in column order
    losses: list[float]
    split: Split
    decoder: Decoder  # not yet calibrated
    count_other_bytes: Callable[[], int]  # returns the size to reserve for the model's other files


class PruningMetrics(TypedDict, total=False):
    """The keys that finalization adds to metrics.json."""

    weights: int  # the number of weights after pruning
    weight_threshold: float
    training_error_bound: float


class FinalizationResult(NamedTuple):
    """The weights of all columns, merged into one block."""

    weights: NamedArrays
    metrics: PruningMetrics
