import math
from fractions import Fraction

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from cp_base import (
    CalibrationWarning,
    ClassWisePredictor,
    GroupPredictor,
    LabelShiftPredictor,
    SplitPredictor,
    WeightedPredictor,
)
from cp_base.planning import coverage_band, rows_needed
from cp_base.quantiles import conformal_quantile, conformal_rank, fewest_rows
from cp_base.scores import Precomputed
from cp_dev import oracles

ALPHA = st.integers(1, 99).map(lambda percent: percent / 100)
ROWS = st.lists(
    st.tuples(st.integers(0, 6), st.integers(0, 2), st.integers(1, 9)), min_size=1, max_size=60
)
few_rows_allowed = pytest.mark.filterwarnings("ignore::cp_base.CalibrationWarning")


def calibrated(kind, scores, labels=None, options=None, **context):
    table = torch.as_tensor(scores, dtype=torch.float64)[:, None].expand(-1, 3)
    labels = torch.zeros(len(table), dtype=torch.int64) if labels is None else labels
    return kind(Precomputed(), **options or {}).calibrate(table, labels, **context)


@pytest.mark.parametrize(
    ("n", "alpha", "expected"),
    [
        (9, 0.1, 9),
        (19, 0.1, 18),
        (149, 0.18, 123),
        (149, np.float32(0.18), 123),
        (9, torch.tensor(0.1), 9),
        (9, Fraction(1, 10), 9),
    ],
)
def test_the_rank_is_exact(n, alpha, expected):
    assert (
        calibrated(SplitPredictor, range(1, n + 1), options={"alpha": alpha}).threshold()
        == expected
    )
    assert conformal_quantile(range(1, n + 1), alpha) == expected


def test_eight_rows_give_full_regions_and_one_warning():
    with pytest.warns(CalibrationWarning, match="9 calibration rows") as caught:  # noqa: PT031
        predictor = calibrated(SplitPredictor, range(1, 9))
        assert predictor.threshold() == math.inf
        assert predictor.predict(torch.full((2, 3), math.inf)).mask.all()
    assert len(caught) == 1
    assert predictor.threshold(0.5) == 5
    with pytest.warns(CalibrationWarning, match="99 calibration rows"):
        predictor.threshold(0.01)


@pytest.mark.parametrize("period", [1, 61])
def test_selection_is_exact_when_its_sample_misleads(period):
    scores = torch.rand(200_000).round(decimals=4)
    scores[::period] += 1
    assert conformal_quantile(scores, 0.1) == scores.sort().values[180_000]


def test_17_million_scores():
    scores = torch.arange(17_000_000, 0, -1, dtype=torch.float64)
    predictor = SplitPredictor(Precomputed())
    predictor.calibrate(scores[:, None].expand(-1, 2), torch.zeros(len(scores), dtype=torch.int64))
    assert predictor.threshold() == 15_300_001


@few_rows_allowed
@given(rows=ROWS, alpha=ALPHA, test_weight=st.integers(0, 9))
def test_thresholds_equal_their_definitions(rows, alpha, test_weight):
    scores, segments, weights = map(list, zip(*rows, strict=True))
    options = {"alpha": alpha}
    within = [oracles.threshold([s for s, g, _ in rows if g == k], alpha) for k in range(3)]
    assert calibrated(SplitPredictor, scores, None, options).threshold() == oracles.threshold(
        scores, alpha
    )
    assert conformal_quantile(
        torch.tensor(scores).float().requires_grad_(), alpha
    ) == oracles.threshold(scores, alpha)
    assert calibrated(ClassWisePredictor, scores, segments, options).threshold().tolist() == within
    grouped = calibrated(GroupPredictor, scores, None, options, groups=segments)
    assert grouped.threshold(groups=[0, 1, 2]).tolist() == within
    weighted = calibrated(WeightedPredictor, scores, None, options, weights=weights)
    assert weighted.threshold(weights=[test_weight]) == oracles.weighted_threshold(
        scores, weights, test_weight, alpha
    )
    priors = {"source_priors": [1, 1, 2], "target_priors": [3, 1, 1]}
    ratios = [3, 1, 0.5]
    expected = [
        oracles.weighted_threshold(scores, [ratios[k] for k in segments], r, alpha) for r in ratios
    ]
    assert (
        calibrated(LabelShiftPredictor, scores, segments, options | priors).threshold().tolist()
        == expected
    )


@few_rows_allowed
@given(rows=ROWS, value=st.integers(0, 7))
def test_p_values_equal_their_definitions(rows, value):
    scores, segments, weights = map(list, zip(*rows, strict=True))
    test = torch.full((1, 3), float(value))

    def expected(pairs, own=1):
        return (sum(w for s, w in pairs if s >= value) + own) / (sum(w for _, w in pairs) + own)

    within = [expected([(s, 1) for s, g, _ in rows if g == k]) for k in range(3)]
    assert calibrated(SplitPredictor, scores).p_values(test)[0, 0] == pytest.approx(
        expected([(s, 1) for s in scores])
    )
    assert calibrated(ClassWisePredictor, scores, segments).p_values(test)[
        0
    ].tolist() == pytest.approx(within)
    grouped = calibrated(GroupPredictor, scores, groups=segments)
    assert grouped.p_values(
        test.expand(3, 3), [0, 0, 0], groups=[0, 1, 2]
    ).tolist() == pytest.approx(within)
    weighted = calibrated(WeightedPredictor, scores, weights=weights).p_values(test, weights=4)
    assert weighted[0, 0] == pytest.approx(expected(list(zip(scores, weights, strict=True)), 4))


@given(n=st.integers(1, 400), alpha=ALPHA, delta=ALPHA)
def test_delta_gives_the_least_rank_that_the_binomial_law_allows(n, alpha, delta):
    delta *= 0.987
    allowed = [k for k in range(1, n + 1) if stats.binom.sf(k - 1, n, 1 - alpha) <= delta]
    assert conformal_rank(n, alpha, delta) == min(allowed, default=n + 1)
    assert bool(allowed) == (n >= fewest_rows(alpha, delta))


def test_the_planner_agrees_with_a_simulation():
    n = rows_needed(0.1, tolerance=0.03, confidence=0.8)

    def coverages(n):
        return conformal_quantile(torch.rand(n, 4000), 0.1)

    assert ((coverages(n) - 0.9).abs() <= 0.03).float().mean() == pytest.approx(0.8, abs=0.03)
    assert ((coverages(n // 2) - 0.9).abs() <= 0.03).float().mean() < 0.7
    assert coverage_band(n, 0.1) == pytest.approx(
        coverages(n).quantile(torch.tensor([0.025, 0.975])).tolist(), abs=0.004
    )
    measured = torch.distributions.Binomial(100, coverages(n)).sample() / 100
    assert coverage_band(n, 0.1, test_rows=100) == pytest.approx(
        measured.quantile(torch.tensor([0.025, 0.975])).tolist(), abs=0.011
    )
    assert coverage_band(5, 0.1) == (1, 1)
    with pytest.raises(ValueError, match="needs more than"):
        rows_needed(0.1, tolerance=1e-9)


@pytest.mark.parametrize(("rows", "test_rows"), [(9, 1), (9, 3000), (2000, 7), (2000, 3000)])
def test_the_measured_band_is_the_beta_binomial_interval(rows, test_rows):
    rank = math.ceil((rows + 1) * 9 / 10)
    counts = stats.betabinom.interval(0.99, test_rows, rank, rows + 1 - rank)
    found = coverage_band(rows, 0.1, confidence=0.99, test_rows=test_rows)
    assert found == tuple(count / test_rows for count in counts)


@pytest.mark.parametrize("alpha", [0, 1, -0.1, 90, math.nan, "0.1", [0.1, 0.2]])
def test_a_bad_level_is_named(alpha):
    with pytest.raises((ValueError, TypeError), match="alpha must be"):
        SplitPredictor(Precomputed(), alpha=alpha)
