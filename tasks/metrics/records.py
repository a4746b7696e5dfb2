"""The keys and types of metrics.json. They are `TypedDict`s, so users get plain dicts and mypy checks the keys."""

from typing import Any, NotRequired, TypedDict

from codebooks.codebook import CodeSummary
from tasks.heads.datatypes import PruningMetrics


class SingleLabelScores(TypedDict, total=False):
    """Scores that exist only for single-label data."""

    top5_accuracy: float
    macro_recall: float
    class_calibration_error: float
    p_ce: float
    mean_column_error: float
    mean_margin: float


class TagScores(TypedDict, total=False):
    """Scores that exist only for multi-label data."""

    precision_at_1: float
    precision_at_3: float
    precision_at_5: float
    ndcg_at_1: float
    ndcg_at_3: float
    ndcg_at_5: float
    propensity_scored_precision_at_1: float
    propensity_scored_precision_at_3: float
    propensity_scored_precision_at_5: float
    micro_f1: float
    macro_f1: float
    mean_average_precision: float


class Scores(SingleLabelScores, TagScores):
    """The scores of a classifier on a set of rows."""

    accuracy: float  # of the top-ranked label
    log_loss: float
    calibration_error: float
    rows: int


class ExcludedCounts(TypedDict):
    """The parts of an input that were not scored."""

    unseen_classes: dict[str, int]  # name -> row count
    unseen_features: int
    skipped: int  # unreadable files


class ClassScores(TypedDict):
    """The scores of one class."""

    rows: int
    precision: float | None  # None if the class was never predicted
    recall: float | None
    f1: float
    name: NotRequired[str]  # from `data.label_names`
    coverage: NotRequired[float | None]  # with `accept`: the fraction of its rows that are accepted
    accepted_precision: NotRequired[float | None]  # with `accept`: its precision in the accepted rows


class EvaluationScores(Scores, ExcludedCounts, total=False):
    """The result of `Model.evaluate`."""

    by_class: dict[str, ClassScores]
    acceptance_threshold: float
    coverage: float  # the fraction of all rows that `accept` accepts
    accepted_precision: float | None  # the fraction of those that are correct


class DecoderScores(TypedDict):
    """The accuracy with one decoder."""

    accuracy: float
    validation_accuracy: float | None


class ValidationScores(TypedDict, total=False):
    """Scores that need validation rows, and the comparison of decoders."""

    validation_accuracy: float
    validation_rows: int
    fold_accuracies: list[float]  # only with several folds
    fold_mean: float
    fold_spread: float  # the standard deviation of `fold_accuracies`
    decoders: dict[str, DecoderScores]


class HeldOutScores(Scores, PruningMetrics, ValidationScores):
    """The scores and timings of a run on its held-out rows."""

    scored_on: str
    mean_binary_loss: float
    predict_microseconds: float
    fit_seconds: float


class BaselineScores(TypedDict):
    """The result of one baseline classifier."""

    accuracy: float
    validation_accuracy: float
    lead: float  # the output code's accuracy minus the baseline's
    lead_error: float  # the half-width of that difference's 95 % interval
    settings: dict[str, Any]
    seconds: float


class WidthScores(TypedDict):
    """The result for one width of a graph code."""

    mean_binary_loss: float
    validation_accuracy: float | None


class HeadTrial(TypedDict):
    """The validation result of one candidate in model selection."""

    head: str
    settings: dict[str, Any]
    code: str  # the design method
    columns: int
    decoder: str
    rows: int  # held out
    accuracy: float
    log_loss: float


class TrialRecords(TypedDict, total=False):
    """The results of all candidates and baselines."""

    heads_tried: list[HeadTrial]
    baselines: dict[str, BaselineScores]
    baselines_skipped: list[str]  # because of the time limit
    widths_tried: dict[str, WidthScores]


class RunMetrics(HeldOutScores, CodeSummary, ExcludedCounts, TrialRecords):
    """The content of metrics.json."""

    code: str  # the kind of code
    head: str
    decoder: str
    seed: int
    training_rows: int
    training_data: str  # a fingerprint
    scored_data: str  # a fingerprint
    configuration: str  # a fingerprint of the data and of all settings except seeds
    images_extracted: int
    rows_in_training: int  # scored rows that have a duplicate among the training rows
    images_in_training: int
    seconds: dict[str, float]  # by stage
    model_bytes: int
    backbone_bytes: int  # of default weights, which the model needs but does not contain
    mlflow_run_id: str | None
