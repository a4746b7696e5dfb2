"""Decoders for single-label and multi-label (tag) data. They process rows in chunks of bounded memory."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from codebooks.arrays import (
    MAX_CHUNK_VALUES,
    MAX_THREADS,
    Floats,
    Integers,
    Labels,
    get_blas_thread_count,
    list_row_slices,
    open_thread_pool,
)
from codebooks.codebook import Codebook, MatrixCodebook
from codebooks.decoding.calibration import (
    CalibrationSample,
    ScoreSample,
    ShortlistSample,
    compute_logits,
    compute_shortlist_features,
    concatenate_samples,
    find_true_entries,
    fit_shortlist_calibration,
    fit_softmax_calibration,
)
from codebooks.decoding.fitted import FITTED_DECODER, MarginModel
from codebooks.errors import InputError, require_choice
from codebooks.margin_scoring import LOSSES, SHORTLIST_LENGTH, Loss, Margins, as_margins, find_top_indices, log_softmax

if TYPE_CHECKING:
    from scipy import sparse

DEFAULT_DECODER = "logistic"
AUTO_DECODER = "auto"  # selects DEFAULT_DECODER or FITTED_DECODER on held-out rows
DECODERS = (*LOSSES, FITTED_DECODER)
CPU_CACHE_VALUES = 1 << 18  # a chunk of this size stays in a core's cache
MIN_PRODUCT_ROWS = 128  # with fewer rows, the product with the code matrix is memory-bound
MAX_BALANCED_SIZE_RATIO = 1.25  # class priors are ignored if all class sizes are within this ratio
MIN_CLASS_PRIOR = 1e-12  # for a class without training rows
DEFAULT_COSINE_WEIGHT = 14.0

MAX_UNTRUNCATED_TAGS = 128  # up to this many classes, the shortlist contains all of them
SHORTLIST_ENTRIES_PER_TAG = 3
DEFAULT_TAG_CALIBRATION = (2.0, 3.0, 0.0, 0.0, 0.0, 0.0, 0.0)
THRESHOLD_PRIOR_COUNT = 10  # the weight, in held-out rows, that shrinks a tag's threshold toward the global one
TAG_LOGIT_RANGE = (-30, 15)  # the upper limit keeps a float32 probability below 1


class Ranking(NamedTuple):
    """Each row's most probable classes, in descending order."""

    classes: Integers  # [rows, top_k]
    probabilities: Floats  # [rows, top_k]
    log_losses: Floats  # [rows]; empty unless the true labels were given


class ShortlistReranker(Protocol):
    """A fitted model that replaces a decoder's shortlist and its calibration."""

    def compute_logits(self, margins: Margins, codebook: Codebook, loss: Loss, length: int) -> tuple[Integers, Floats]:
        """Return at least `length` distinct classes for each row, and their logits.

        A tag's probability is the sigmoid of its logit. With one label a row, all unlisted classes share a logit of 0.
        """


class Decoder:
    """Loss-based decoding: a class's score is the negative sum of the losses of its codeword's signs.

    Args:
        codebook: The code that the heads were trained on.
        name: A key of `LOSSES`, or "fitted" for the scores of `margin_model`.
        calibration: The result of `fit_calibration`, or empty for the defaults.
        rescore: Whether the shortlist is reranked with the cosines to the class centroids.
        class_sizes: The number of training rows in each class.
        balance: Classes are ranked by probability / class size ** balance.
        margin_model: Required by the decoder "fitted", and ignored by the others.
        reranker: Replaces `calibration`. It requires `rescore`.
    """

    def __init__(
        self,
        codebook: Codebook,
        name: str = DEFAULT_DECODER,
        calibration: Sequence[float] = (),
        rescore: bool = False,
        class_sizes: Sequence[float] = (),
        balance: float = 0,
        margin_model: MarginModel | None = None,
        reranker: ShortlistReranker | None = None,
    ) -> None:
        require_choice("decoder", name, DECODERS)
        if name == FITTED_DECODER and margin_model is None:
            raise InputError(f"this model has no decoder {name!r}: train it with the setting decoder={name}")
        self.codebook = codebook
        self.loss = LOSSES.get(name, LOSSES[DEFAULT_DECODER])
        self.rescore = rescore
        self.reranker = reranker
        self.balance = balance
        self.margin_model = margin_model if name == FITTED_DECODER else None
        # Set if all classes are scored. Otherwise only a shortlist is.
        self.matrix_codebook = codebook if isinstance(codebook, MatrixCodebook) and not rescore else None
        self.log_priors = None
        if len(class_sizes) and max(class_sizes) > MAX_BALANCED_SIZE_RATIO * min(class_sizes):
            priors = np.maximum(np.divide(class_sizes, sum(class_sizes)), MIN_CLASS_PRIOR)
            self.log_priors = np.log(priors).astype(np.float32)
        self.chunk_rows, self.max_threads = _plan_chunks(codebook)
        self.calibration = list(calibration) or [self._estimate_scale(), DEFAULT_COSINE_WEIGHT * rescore, 0.0]
        # Added to the logits for ranking. If None, the scores have the same order as the probabilities.
        self.ranking_offsets = None
        if self.log_priors is not None and any(self.calibration[2:]):
            self.ranking_offsets = np.float32(-balance) * self.log_priors

    def _estimate_scale(self) -> float:
        """Return the inverse temperature that is used without calibration."""
        if not isinstance(self.codebook, MatrixCodebook):
            return 1
        # Each column that separates two classes repeats their log odds.
        return self.margin_model.initial_inverse_temperature if self.margin_model else 1 / self.codebook.mean_distance

    def rank_classes(
        self,
        margins: Floats | Margins,
        top_k: int = 1,
        labels: Labels | None = None,
        inlier_weights: Floats | None = None,
    ) -> Ranking:
        """Return the `top_k` most probable classes for each row of `margins` [rows, columns].

        With the true `labels`, the result has log losses. A row's probabilities are mixed with the uniform
        distribution, whose weight is 1 - `inlier_weights` [rows].
        """
        margins = as_margins(margins)
        top_k = min(top_k, self.codebook.class_count)

        def rank_slice(rows: slice) -> Ranking:
            return self._rank_chunk(margins[rows], top_k, None if labels is None else labels[rows])

        ranking = Ranking(*map(np.concatenate, zip(*self._map_chunks(rank_slice, len(margins)), strict=True)))
        return ranking if inlier_weights is None else _mix_uniform(ranking, inlier_weights, self.codebook.class_count)

    def predict_classes(self, margins: Margins) -> Integers:
        """Return the first class of each row's ranking, without computing probabilities where that is faster."""
        if not self.matrix_codebook:
            return self.rank_classes(margins).classes[:, 0]

        def predict_slice(rows: slice) -> Integers:
            scores = self._compute_scores(margins[rows].to_dense())
            if self.ranking_offsets is not None:
                scores = compute_logits(scores, self.log_priors, self.calibration) + self.ranking_offsets
            return np.asarray(scores.argmax(1))

        return np.concatenate(self._map_chunks(predict_slice, len(margins)))

    def compute_probabilities(self, margins: Margins, inlier_weights: Floats | None = None) -> Floats:
        """Return [rows, classes]. The classes outside a shortlist share the remaining probability."""
        class_count = self.codebook.class_count
        if not self.matrix_codebook:
            ranking = self.rank_classes(margins, SHORTLIST_LENGTH, inlier_weights=inlier_weights)
            remainders = np.maximum(0, 1 - ranking.probabilities.sum(1, keepdims=True))
            return _scatter_probabilities(ranking, remainders / max(1, class_count - SHORTLIST_LENGTH), class_count)

        def compute_slice(rows: slice) -> Floats:
            logits = compute_logits(self._compute_scores(margins[rows].to_dense()), self.log_priors, self.calibration)
            return np.exp(log_softmax(logits), order="C")

        probabilities = np.concatenate(self._map_chunks(compute_slice, len(margins)))
        if inlier_weights is None:
            return probabilities
        weights = inlier_weights[:, None]
        return np.asarray(weights * probabilities + (1 - weights) / np.float32(class_count))

    def create_calibration_sample(self, margins: Margins, labels: Labels) -> CalibrationSample:
        """Return what `fit_calibration` needs of held-out rows. `concatenate_samples` joins those of folds."""
        if not self.matrix_codebook:
            classes, features = self._compute_shortlist(margins, 1)
            return ShortlistSample(classes, features, find_true_entries(classes, labels))
        values = margins.to_dense()
        samples = []
        for rows in list_row_slices(len(labels), max(self.chunk_rows, MAX_CHUNK_VALUES // self.codebook.class_count)):
            samples.append(ScoreSample.from_scores(self._compute_scores(values[rows]), labels[rows], self.log_priors))
        return concatenate_samples(samples)

    def fit_calibration(self, sample: CalibrationSample, row_weights: Floats | None = None) -> list[float]:
        """Return the `calibration` that minimizes the log loss of `sample`."""
        if isinstance(sample, ScoreSample):
            return fit_softmax_calibration(sample, self.calibration[0], row_weights, self.balance)
        return fit_shortlist_calibration(sample.features, sample.targets, self.calibration)

    def _map_chunks[Result](self, function: Callable[[slice], Result], row_count: int) -> list[Result]:
        """Use at most as many threads as BLAS may, so that a worker with one core starts none."""
        slices = list_row_slices(row_count, self.chunk_rows)
        thread_count = min(self.max_threads, get_blas_thread_count()) if len(slices) > 1 else 1
        if thread_count < 2:
            return list(map(function, slices))
        with open_thread_pool(thread_count) as pool:
            return list(pool.map(function, slices))

    def _compute_scores(self, margins: Floats) -> Floats:
        assert self.matrix_codebook
        if self.margin_model:
            return np.asarray(self.margin_model.compute_scores(margins))
        return self.matrix_codebook.compute_scores(margins, self.loss)

    def _compute_shortlist(self, margins: Margins, top_k: int) -> tuple[Integers, Floats]:
        length = min(self.codebook.class_count, max(top_k, SHORTLIST_LENGTH))
        shortlist = self.codebook.compute_shortlist(margins, self.loss, length)
        cosines = margins.compute_centroid_cosines(shortlist.classes) if self.rescore else None
        return shortlist.classes, compute_shortlist_features(shortlist, cosines, self.codebook.class_count)

    def _compute_shortlist_logits(self, margins: Margins, top_k: int) -> tuple[Integers, Floats]:
        """Return the shortlist and its logits, followed by that of the unlisted classes if there are any."""
        if not self.reranker:
            classes, features = self._compute_shortlist(margins, top_k)
            return classes, features @ np.array(self.calibration, np.float32)
        classes, logits = self.reranker.compute_logits(margins, self.codebook, self.loss, top_k)
        return classes, np.pad(logits, ((0, 0), (0, int(classes.shape[1] < self.codebook.class_count))))

    def _rank_chunk(self, margins: Margins, top_k: int, labels: Labels | None) -> Ranking:
        if self.matrix_codebook:
            return self._rank_all_classes(margins, top_k, labels)
        shortlist, logits = self._compute_shortlist_logits(margins, top_k)
        length = shortlist.shape[1]
        log_probabilities = log_softmax(logits)
        log_probabilities[:, length:] -= np.log(max(1, self.codebook.class_count - length))  # per unlisted class
        entries = find_top_indices(log_probabilities[:, :length], top_k)
        probabilities = np.exp(np.take_along_axis(log_probabilities, entries, 1))
        losses = np.empty(0, np.float32)
        if labels is not None:
            losses = -log_probabilities[np.arange(len(labels)), find_true_entries(shortlist, labels)]
        return Ranking(np.take_along_axis(shortlist, entries, 1), probabilities, losses)

    def _rank_all_classes(self, margins: Margins, top_k: int, labels: Labels | None) -> Ranking:
        """Reuse one buffer [rows, classes], which stays in the CPU cache, and normalize only the `top_k` entries."""
        scores = self._compute_scores(margins.to_dense())
        if self.ranking_offsets is None:  # Rounding may tie the logits of different scores.
            classes = find_top_indices(scores, top_k)
        logits = compute_logits(scores, self.log_priors, self.calibration)
        if self.ranking_offsets is not None:
            classes = find_top_indices(logits + self.ranking_offsets, top_k)
        logits -= logits.max(1, keepdims=True)
        rows = np.arange(len(logits))
        top_logits = logits[rows[:, None], classes]
        true_logits = None if labels is None else logits[rows, labels]
        log_totals = np.log(np.exp(logits, out=logits).sum(1))
        losses = np.empty(0, np.float32) if true_logits is None else log_totals - true_logits
        return Ranking(classes, np.exp(top_logits - log_totals[:, None]), losses)


def _plan_chunks(codebook: Codebook) -> tuple[int, int]:
    """Return the number of rows in a chunk, and the number of chunks that may be in memory at once."""
    if isinstance(codebook, MatrixCodebook):
        max_values = max(MAX_CHUNK_VALUES, codebook.matrix.size // 2)  # the code matrix takes more memory anyway
        row_values = max(codebook.class_count, codebook.column_count)
        chunk_rows = max(1, CPU_CACHE_VALUES // 2 // row_values, min(MIN_PRODUCT_ROWS, max_values // 2 // row_values))
    else:
        max_values = MAX_CHUNK_VALUES
        row_values = codebook.decoded_margin_count
        chunk_rows = max(1, CPU_CACHE_VALUES // row_values)
    return chunk_rows, min(MAX_THREADS, max_values // (chunk_rows * row_values))


def _scatter_probabilities(ranking: Ranking, unlisted: np.ndarray | float, class_count: int) -> Floats:
    probabilities = np.full((len(ranking.classes), class_count), unlisted, np.float32)
    np.put_along_axis(probabilities, ranking.classes, ranking.probabilities, 1)
    return probabilities


def _mix_uniform(ranking: Ranking, weights: Floats, class_count: int) -> Ranking:
    uniform = (1 - weights) / np.float32(class_count)
    losses = ranking.log_losses
    if len(losses):
        losses = np.where(weights < 1, -np.log(np.maximum(weights * np.exp(-losses) + uniform, 1e-38)), losses)
    return Ranking(ranking.classes, weights[:, None] * ranking.probabilities + uniform[:, None], losses)


class TagPrior(NamedTuple):
    """The tag frequencies of the training set."""

    tag_counts: Sequence[float]  # [classes]: the number of training rows with each tag
    row_count: float


class TagDecoder(Decoder):
    """A multi-label decoder. Each shortlisted tag's probability is a logistic regression, mainly on its loss.

    A tag is predicted if its probability reaches its entry in `thresholds`, the result of `fit_thresholds`.
    """

    def __init__(
        self,
        codebook: Codebook,
        name: str,
        calibration: Sequence[float],
        rescore: bool,
        prior: TagPrior,
        thresholds: Sequence[float] = (),
        reranker: ShortlistReranker | None = None,
    ) -> None:
        super().__init__(codebook, name, calibration or DEFAULT_TAG_CALIBRATION, rescore, reranker=reranker)
        self.prior = prior
        self.log_tag_counts = np.log1p(prior.tag_counts, dtype=np.float32)
        self.thresholds = np.array(thresholds or [0.5] * codebook.class_count, np.float32)
        self.shortlist_length = codebook.class_count
        if codebook.class_count > MAX_UNTRUNCATED_TAGS:
            length = round(SHORTLIST_ENTRIES_PER_TAG * sum(prior.tag_counts) / prior.row_count)
            self.shortlist_length = min(codebook.class_count, max(SHORTLIST_LENGTH, length))

    def rank_classes(
        self,
        margins: Floats | Margins,
        top_k: int = 1,
        labels: Labels | None = None,
        inlier_weights: Floats | None = None,
    ) -> Ranking:
        """Rank the entire shortlist, or `top_k` tags if that is more. `inlier_weights` scales the probabilities."""
        ranking = super().rank_classes(margins, max(top_k, self.shortlist_length))
        if inlier_weights is None:
            return ranking
        return ranking._replace(probabilities=inlier_weights[:, None] * ranking.probabilities)

    def compute_probabilities(self, margins: Margins, inlier_weights: Floats | None = None) -> Floats:
        """Return [rows, classes], with 0 for the tags outside the shortlist."""
        ranking = self.rank_classes(margins, inlier_weights=inlier_weights)
        return _scatter_probabilities(ranking, 0, self.codebook.class_count)

    def apply_thresholds(self, ranking: Ranking) -> NDArray[np.bool]:
        """Return whether each entry of `ranking.classes` is a predicted tag."""
        return np.asarray(ranking.probabilities >= self.thresholds[ranking.classes])

    def create_calibration_sample(self, margins: Margins, labels: "sparse.csr_array") -> CalibrationSample:
        """Return what `fit_calibration` needs of held-out rows with the true tags `labels`."""
        classes, features = self._compute_tag_features(margins, self.shortlist_length)
        return ShortlistSample(classes, features, compute_tag_mask(labels, classes))

    def fit_calibration(self, sample: CalibrationSample, row_weights: Floats | None = None) -> list[float]:
        """Fit the logistic regression by Newton's method, with a weak L2 penalty around the default weights."""
        assert isinstance(sample, ShortlistSample)
        inputs = sample.features.reshape(-1, sample.features.shape[2]).astype(np.float64)
        targets = sample.targets.ravel()
        initial = np.array(DEFAULT_TAG_CALIBRATION)

        def compute_objective(weights: NDArray[np.float64]) -> float:
            losses = np.logaddexp(0, np.where(targets, -1, 1) * (inputs @ weights))
            return float(losses.sum() + np.square(weights - initial).sum() / 20)

        weights, objective = initial, compute_objective(initial)
        for _ in range(30):
            probabilities = _compute_sigmoid(inputs @ weights)
            hessian = (inputs.T * (probabilities * (1 - probabilities))) @ inputs + np.eye(len(initial)) / 10
            step = np.linalg.solve(hessian, inputs.T @ (probabilities - targets) + (weights - initial) / 10)
            trials = ((compute_objective(trial), trial) for trial in (weights - step / 2**i for i in range(12)))
            new_objective, weights = next((pair for pair in trials if pair[0] < objective), (objective, weights))
            if new_objective > objective * (1 - 1e-5):
                break
            objective = new_objective
        return [float(weight) for weight in weights]

    def fit_thresholds(self, classes: Integers, logits: Floats, labels: "sparse.csr_array") -> list[float]:
        """Return half of each tag's best F1, the optimal threshold for true probabilities (Lipton et al., 2014).

        `classes` and `logits` [rows, length] are the shortlists of held-out rows with the true tags `labels`.
        """
        is_true = compute_tag_mask(labels, classes)
        probabilities = _compute_sigmoid(logits)
        class_count = self.codebook.class_count
        true_counts = np.bincount(labels.indices, minlength=class_count)[:class_count]
        best_f1 = np.zeros(class_count)
        best_micro_f1 = 0.0
        for threshold in np.arange(0.05, 0.6, 0.05):
            is_predicted = probabilities >= threshold
            hit_counts = np.bincount(classes[is_predicted & is_true], minlength=class_count)
            totals = np.bincount(classes[is_predicted], minlength=class_count) + true_counts
            best_f1 = np.maximum(best_f1, 2 * hit_counts / np.maximum(totals, 1))
            best_micro_f1 = max(best_micro_f1, 2 * hit_counts.sum() / max(1, int(totals.sum())))
        shrunk = (true_counts * best_f1 + THRESHOLD_PRIOR_COUNT * best_micro_f1) / (true_counts + THRESHOLD_PRIOR_COUNT)
        return [round(max(0.05, float(threshold)), 3) for threshold in shrunk / 2]

    def _rank_chunk(self, margins: Margins, top_k: int, labels: Labels | None) -> Ranking:
        if self.reranker:
            classes, logits = self.reranker.compute_logits(margins, self.codebook, self.loss, top_k)
        else:
            classes, features = self._compute_tag_features(margins, top_k)
            logits = features @ np.array(self.calibration, np.float32)
        order = np.argsort(-logits, axis=1, kind="stable")
        probabilities = _compute_sigmoid(np.take_along_axis(logits, order, 1))
        return Ranking(np.take_along_axis(classes, order, 1), probabilities, np.empty(0, logits.dtype))

    def _compute_tag_features(self, margins: Margins, length: int) -> tuple[Integers, Floats]:
        """Return the shortlisted tags [rows, length] and their regression inputs [rows, length, 7]."""
        classes, scores = self.codebook.compute_shortlist(margins, self.loss, length)
        costs = np.clip(-scores, 0, 1e4)
        root_scores = -np.sqrt(costs)
        cosines = margins.compute_centroid_cosines(classes) if self.rescore else None
        cosines = np.zeros_like(costs) if cosines is None else 10 * cosines
        tag_features = (root_scores, -np.log(costs + np.float32(0.01)), cosines, self.log_tag_counts[classes])
        row_features = (root_scores[:, :1], cosines.max(1, keepdims=True))  # the best tag is informative about the rest
        return classes, np.stack(np.broadcast_arrays(np.float32(1), *tag_features, *row_features), 2)


def compute_tag_mask(tags: "sparse.csr_array", classes: Labels) -> NDArray[np.bool]:
    """Return whether each entry of `classes` [rows, length] is set in its row of `tags` [rows, classes]."""
    rows = np.repeat(np.arange(len(classes)), classes.shape[1])
    return np.asarray(tags[rows, classes.ravel()] > 0).reshape(classes.shape)


def _compute_sigmoid(logits: np.ndarray) -> np.ndarray:
    return np.asarray(1 / (1 + np.exp(-logits.clip(*TAG_LOGIT_RANGE))))
