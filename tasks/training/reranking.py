"""Cross-fit a reranker on the validation rows, and keep it only if it ranks them better than the decoder alone."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from codebooks.arrays import Doubles, Floats, Indices, Integers, limit_blas_threads, list_row_slices
from codebooks.decoding.decoder import TagDecoder, compute_tag_mask
from codebooks.margin_scoring import SHORTLIST_LENGTH
from tasks.datasets.schema import Schema
from tasks.encoders.backbone import Backbone
from tasks.metrics.decision_rule import DecisionRule
from tasks.reranking.embeddings import EmbeddingIndex
from tasks.reranking.names import NameIndex
from tasks.reranking.network import Network
from tasks.reranking.reranker import INELIGIBLE_LOGIT, Reranker
from tasks.runtime.executor import Device, Executor, StageResources
from tasks.runtime.logs import logger
from tasks.sources.encoding import encode_texts
from tasks.subsets.subset import DatasetSubset
from tasks.training.calibration import assign_cross_fit_folds
from tasks.training.margins import HeldOutRows

FOLD_COUNT = 4
MAX_SHORTLIST_ENTRIES = 200_000  # of the rows to fit on: 10,000 rows, unless they have many labels each
NAMES_PER_TASK = 8192  # of a sentence backbone
CUTOFF = 5  # of the nDCG by which rankings are compared
MAX_MASKED_FRACTION = 0.1  # of the classes, which stand for those without training rows


class RerankerFit(NamedTuple):
    """The result of `fit_reranker`."""

    reranker: Reranker  # for the final heads
    rule: DecisionRule  # with the reranker's thresholds
    validation: HeldOutRows  # each with a network that was fitted without it


class _Sample(NamedTuple):
    """The candidates of validation rows."""

    classes: Integers  # [rows, candidates]
    inputs: Floats  # [rows, candidates, inputs]
    is_eligible: NDArray[np.bool]
    masked_inputs: Floats  # as if the rarest classes had no training rows
    is_fitted: NDArray[np.bool]  # whether the network is fitted on the candidate
    decoder_classes: Integers  # [rows, CUTOFF]: the ranking without a reranker


def fit_reranker(
    validation: HeldOutRows,
    group_trainings: Sequence[DatasetSubset],
    final_training: DatasetSubset,
    rule: DecisionRule,
    names: Sequence[str],
    executor: Executor,
) -> RerankerFit | None:
    """Fit a network without each fold of `validation`, and average them. Return None if they do not gain.

    Args:
        validation: The rows to fit on.
        group_trainings: The rows that the heads of each of its groups were trained on.
        final_training: The rows that the model's heads were trained on.
        rule: The calibrated rule to compare with.
        names: The names of the classes, or empty if they are not matched against the text.
        executor: Decodes the rows.
    """
    folds = assign_cross_fit_folds(validation.subset, FOLD_COUNT)
    class_count = validation.groups[0].codebook.class_count
    name_embeddings = _embed_names(names, final_training.features.schema, executor)
    trainings = {*group_trainings, final_training}
    rerankers = {rows: _index_classes(rows, class_count, names, name_embeddings) for rows in trainings}
    groups = zip(validation.groups, group_trainings, strict=True)
    validation = validation._replace(groups=[group._replace(reranker=rerankers[rows]) for group, rows in groups])
    decoder = rule.build_decoder(validation.groups[0].codebook)
    length = decoder.shortlist_length if isinstance(decoder, TagDecoder) else SHORTLIST_LENGTH
    sampled = validation.sample_rows(math.ceil(len(folds) * length / MAX_SHORTLIST_ENTRIES))
    subset = sampled.subset
    sample_folds = folds[np.searchsorted(validation.subset.row_indices, subset.row_indices)]
    if len(np.unique(sample_folds)) < FOLD_COUNT:
        return None
    partitions = sampled.map_partitions(partial(_collect_sample, rule, length), executor)
    sample = _Sample._make(map(np.concatenate, zip(*partitions, strict=True)))

    row_weights = subset.compute_row_weights(0)
    networks, logits = _cross_fit_networks(sample, subset, sample_folds)
    reranked_classes = np.take_along_axis(sample.classes, np.argsort(-logits, axis=1)[:, :CUTOFF], 1)
    before, after = (row_weights * _compute_ndcg(subset, top) for top in (sample.decoder_classes, reranked_classes))
    final = replace(rerankers[final_training], network=Network.average(networks))
    # Only a reranker can predict a class without training rows, which validation rows may not show as a gain.
    has_empty_classes = bool(names) and not final.class_sizes.all()
    gains = after - before
    standard_error = gains.std() / math.sqrt(len(gains))
    is_kept = gains.mean() >= -standard_error if has_empty_classes else gains.mean() > standard_error
    outcome = "kept" if is_kept else "not kept"
    logger.info(f"Reranker {outcome}: validation nDCG@{CUTOFF} is {after.mean():.2%}, and {before.mean():.2%} without")
    if not is_kept:
        if has_empty_classes:
            logger.warning("Labels without training rows are not predicted, as reranking lowered the validation scores")
        if final.mean_embeddings and not final_training.preprocessor.embeddings:
            logger.warning("`images.backbone` has no effect without the reranker, and only slows prediction")
        return None

    rule = replace(rule, is_reranked=True)
    if isinstance(decoder, TagDecoder):
        tags = subset.get_ground_truth(np.arange(len(subset)))
        rule = replace(rule, thresholds=decoder.fit_thresholds(sample.classes, logits, tags))
    fold_groups = [
        group.select_rows(folds[group.positions] == fold)._replace(reranker=replace(rerankers[rows], network=network))
        for group, rows in zip(validation.groups, group_trainings, strict=True)
        for fold, network in enumerate(networks)
    ]
    return RerankerFit(final, rule, validation._replace(groups=fold_groups))


def _cross_fit_networks(sample: _Sample, subset: DatasetSubset, folds: Indices) -> tuple[list[Network], Floats]:
    """Return a network without each fold, and each row's logits from the network that was fitted without it."""
    is_true = _find_true_classes(subset, sample.classes)
    weights = sample.is_fitted * subset.compute_row_weights(0)[:, None]
    has_tags = subset.tags is not None
    logits = np.empty(is_true.shape, np.float32)
    networks = []
    for fold in range(FOLD_COUNT):
        rows = folds != fold
        with limit_blas_threads():
            networks.append(Network.fit(sample.masked_inputs[rows], is_true[rows], weights[rows], has_tags, fold))
        logits[~rows] = networks[-1].compute_logits(sample.inputs[~rows])
    return networks, np.where(sample.is_eligible, logits, INELIGIBLE_LOGIT)


class _EmbeddingTask(NamedTuple):
    backbone: Backbone
    texts: Sequence[str]

    def run(self, device: Device) -> NDArray[np.float16]:
        return encode_texts(self.backbone, self.texts, device)


def _embed_names(names: Sequence[str], schema: Schema, executor: Executor) -> EmbeddingIndex | None:
    """Embed `names` with the sentence backbone that embeds the rows' text, if there is one."""
    if not (names and schema.embedded_text_names):
        return None
    backbone = schema.backbones[-1]
    tasks = [_EmbeddingTask(backbone, names[rows]) for rows in list_row_slices(len(names), NAMES_PER_TASK)]
    executor.prepare_stage(StageResources(len(tasks)))
    embeddings = np.concatenate(list(executor.run_tasks(tasks, ordered=True)), dtype=np.float32)
    return EmbeddingIndex.from_names(embeddings * np.array(list(map(bool, names)))[:, None])


def _index_classes(
    training: DatasetSubset, class_count: int, names: Sequence[str], name_embeddings: EmbeddingIndex | None
) -> Reranker:
    class_sizes = np.array(replace(training, weights=None).compute_class_sizes(class_count), np.float32)
    schema = training.features.schema
    mean_embeddings = None
    if schema.embedded_text_names:
        mean_embeddings = EmbeddingIndex.fit_class_means(training, class_count, schema.backbones[-1].width)
    return Reranker(class_sizes, NameIndex.fit(names, training) if names else None, name_embeddings, mean_embeddings)


def _mask_rare_classes(reranker: Reranker) -> Reranker:
    """Return a reranker in which the rarest classes have no training rows, about as many as truly have none.

    The network learns from these how to score a class by its name alone. Classes that truly have no rows would
    mislead it: validation rows that come from the training data never have one as their only label, and have those
    tags far too often if the names were listed from that data.
    """
    sizes = reranker.class_sizes.copy()
    if reranker.name_index:
        empty_count = int(np.count_nonzero(sizes == 0))
        masked_count = min(empty_count, math.ceil(MAX_MASKED_FRACTION * (len(sizes) - empty_count)))
        order = np.lexsort((np.random.default_rng(0).random(len(sizes)), sizes))
        sizes[order[: empty_count + masked_count]] = 0
    return replace(reranker, class_sizes=sizes)


def _collect_sample(rule: DecisionRule, length: int, rows: HeldOutRows) -> _Sample:
    chunks = []
    for group in rows.groups:
        reranker = group.reranker
        assert isinstance(reranker, Reranker)
        masked_reranker = _mask_rare_classes(reranker)
        decoder = rule.build_decoder(group.codebook)
        for _, margins in group.iter_chunks():
            candidates = reranker.find_candidates(margins, group.codebook, decoder.loss, length)
            masked_inputs, is_fitted = masked_reranker.build_inputs(candidates)
            is_fitted &= reranker.class_sizes[candidates.classes] > 0
            top = decoder.rank_classes(margins, CUTOFF).classes[:, :CUTOFF]
            chunks.append((candidates.classes, *reranker.build_inputs(candidates), masked_inputs, is_fitted, top))
    order = np.argsort(np.concatenate([group.positions for group in rows.groups]))
    return _Sample._make(np.concatenate(arrays)[order] for arrays in zip(*chunks, strict=True))


def _find_true_classes(subset: DatasetSubset, classes: Integers) -> NDArray[np.bool]:
    if subset.tags is None:
        return np.asarray(classes == subset.labels[:, None])
    return compute_tag_mask(subset.tags[subset.labels], classes)


def _compute_ndcg(subset: DatasetSubset, ranked_classes: Integers) -> Doubles:
    discounts = 1 / np.log2(2 + np.arange(ranked_classes.shape[1]))
    true_counts = 1 if subset.tags is None else np.diff(subset.tags.indptr)[subset.labels]
    ideal_gains = np.cumsum(discounts)[np.clip(true_counts, 1, len(discounts)) - 1]
    return np.asarray(_find_true_classes(subset, ranked_classes) @ discounts / ideal_gains)
