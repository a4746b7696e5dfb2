import numpy as np
import pytest
from scipy.special import log_softmax

from codebooks import design
from codebooks.decoding.calibration import ScoreSample
from codebooks.decoding.decoder import Decoder
from codebooks.margin_scoring import LOSSES, DenseMargins
from tests.samples import SINGLE_FIT_SETTINGS, train_small_model


def create_calibrated_decoder(codebook, margins, labels):
    decoder = Decoder(codebook)
    sample = decoder.create_calibration_sample(DenseMargins(margins), labels)
    return Decoder(codebook, calibration=decoder.fit_calibration(sample))


def test_calibration_recovers_true_temperature(rng):
    codebook = design(12, code="hadamard")
    margins = rng.normal(0, 2, (4000, codebook.column_count)).astype(np.float32)
    labels = (codebook.compute_scores(margins, LOSSES["logistic"]) / 1.5 + rng.gumbel(size=(4000, 12))).argmax(1)
    actual = create_calibrated_decoder(codebook, margins, labels).rank_classes(margins).probabilities
    expected = Decoder(codebook, calibration=[1 / 1.5]).rank_classes(margins).probabilities
    assert np.abs(actual - expected).mean() < 0.02


@pytest.mark.slow
def test_two_validation_rows_of_each_rare_class_do_not_make_the_priors_dominate(rng):
    training, test = (
        (rng.normal(1.5 * np.eye(3)[labels]), labels)
        for labels in (np.repeat([0, 1, 2], [2000, 40, 40]), np.arange(900) % 3)
    )
    assert train_small_model(training, settings=SINGLE_FIT_SETTINGS, head="kernel", test=test)["macro_recall"] > 0.35


def test_asinh_beats_every_temperature_when_margin_scale_varies(rng):
    codebook = design(32, code="hadamard")
    labels = rng.integers(0, 32, 4000)
    margins = (rng.normal(0.5 * codebook.encode(labels)) * rng.lognormal(0, 0.7, (4000, 1))).astype(np.float32)

    def compute_log_loss(decoder):
        return decoder.rank_classes(margins, 1, labels).log_losses.mean()

    baselines = [Decoder(codebook, calibration=[2.0**-power]) for power in np.arange(0, 4, 0.25)]
    calibrated = create_calibrated_decoder(codebook, margins, labels)
    assert compute_log_loss(calibrated) < min(map(compute_log_loss, baselines)) - 0.03


@pytest.mark.parametrize("inverse_temperature", [0.2, 1, 4])
def test_score_sample_estimates_full_log_loss(inverse_temperature, rng):
    labels = rng.integers(5000, size=300)
    scores = rng.standard_normal((300, 5000), np.float32)
    scores[np.arange(300), labels] += 3
    expected = -log_softmax(inverse_temperature * scores, axis=1)[np.arange(300), labels]
    actual = ScoreSample.from_scores(scores, labels, None).compute_log_losses([inverse_temperature])
    assert actual.mean() == pytest.approx(expected.mean(), abs=0.02)


@pytest.mark.slow
@pytest.mark.parametrize("top_k", [1, 20])
def test_shortlist_probability_matches_top_k_accuracy(top_k, rng):
    trellis = design(500, code="trellis", width=5)
    labels = rng.integers(0, 500, 3000)
    margins = rng.normal(0.7 * trellis.encode(labels)).astype(np.float32)
    ranking = create_calibrated_decoder(trellis, margins, labels).rank_classes(margins, top_k)
    accuracy = (ranking.classes == labels[:, None]).any(1).mean()
    assert ranking.probabilities.sum(1).mean() == pytest.approx(accuracy, abs=0.03)
