import math

import pytest
import torch

from cp_base import SplitPredictor
from cp_base.scores import THR
from cp_regression import ABS, CQR, R2CCP, Clipped, Joint, OneSided, TwoTailed

N = 40_000
ZEROS = torch.zeros(N)


def rate(events):
    return events.double().mean(0).tolist()


def skewed():
    return torch.randn(N).exp()


def two_series(n=N):
    return torch.zeros(n, 2), torch.randn(n, 2) * torch.tensor([1, 1000])


def test_each_tail_misses_at_its_own_rate():
    predictor = SplitPredictor(TwoTailed(ABS(), lower_share=0.1)).calibrate(ZEROS, skewed())
    region, y = predictor.predict(ZEROS), skewed()
    assert rate(y < region.lower) == pytest.approx(0.01, abs=0.003)
    assert rate(y > region.upper) == pytest.approx(0.09, abs=0.008)


@pytest.mark.parametrize(("side", "ends"), [("upper", (-math.inf, 18)), ("lower", (2, math.inf))])
def test_one_side_takes_all_of_alpha(side, ends):
    predictor = SplitPredictor(OneSided(ABS(), side=side)).calibrate(ZEROS[:19], range(1, 20))
    region = predictor.predict([0.0])
    assert (region.lower.item(), region.upper.item()) == pytest.approx(ends)


def test_each_target_has_its_own_threshold():
    y = torch.randn(N, 10) * torch.logspace(0, 3, 10)
    predictor = SplitPredictor(ABS()).calibrate(0 * y, y)
    torch.testing.assert_close(
        predictor.threshold().float(), 1.645 * torch.logspace(0, 3, 10), rtol=0.02, atol=0
    )
    assert predictor.predict(0 * y).contains(y).shape == (N, 10)


@pytest.mark.parametrize("score", [ABS(), TwoTailed(ABS()), Clipped(ABS(), low=-1e9)], ids=repr)
def test_joint_band_covers_all_targets_and_shares_the_misses(score):
    joint = Joint.scaled_on(score, *two_series(5000))
    x, y = two_series()
    region = SplitPredictor(joint).calibrate(*two_series()).predict(x)
    assert rate(region.contains(y)) == pytest.approx(0.9, abs=0.01)
    # Two independent targets each need the root of 0.9.
    each = rate((region.lower <= y) & (y <= region.upper))
    assert each == pytest.approx([0.949, 0.949], abs=0.012)


def test_scales_of_mostly_and_always_exact_targets_are_positive():
    y = torch.zeros(100, 2)
    y[0, 0] = 7
    assert Joint.scaled_on(ABS(), 0 * y, y).scales.tolist() == [7, 1]
    with pytest.raises(ValueError, match="no rows"):
        Joint.scaled_on(ABS(), y[:0], y[:0])


def test_clipping_keeps_every_hit_and_empties_what_is_out_of_range():
    x, y = 3 * torch.rand(500, 2) - 1, torch.rand(500, 2) * torch.tensor([1, 2])
    plain = SplitPredictor(ABS(), alpha=0.5).calibrate(x, y).predict(x)
    clipped = SplitPredictor(Clipped(ABS(), low=0, high=[1, 2]), alpha=0.5).calibrate(x, y)
    region = clipped.predict(x)
    assert torch.equal(region.contains(y), plain.contains(y))
    assert region.lower.min() == 0
    assert region.upper.amax(0).tolist() == [1, 2]
    assert clipped.predict([[50.0, -50.0]]).empty.all()


def test_a_float32_target_on_an_end_is_inside():
    y = torch.tensor([0.1, -0.1] * 10)
    predictor = SplitPredictor(Clipped(ABS(), low=-0.1, high=0.1)).calibrate(0 * y, y)
    assert predictor.predict(0 * y).contains(y).all()


def test_a_target_outside_the_range_is_refused():
    with pytest.raises(ValueError, match=r"row 2: the target -1\.0 is outside the range"):
        SplitPredictor(Clipped(ABS(), low=0)).calibrate([0.0] * 3, [0.0, 5.0, -1.0])


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: TwoTailed(R2CCP([0, 1])), TypeError, "wraps a score of intervals"),
        (lambda: OneSided(Joint(ABS())), TypeError, "variants nest"),
        (lambda: Clipped(THR()), TypeError, "wraps a score of intervals"),
        (lambda: Joint(Clipped(Joint(CQR()))), TypeError, "joint already"),
        (lambda: Joint(ABS(), scales=[1, 0]), ValueError, "above 0"),
        (lambda: TwoTailed(ABS(), lower_share=1), ValueError, "lower_share"),
        (lambda: OneSided(ABS(), side="both"), ValueError, "side"),
        (lambda: Clipped(ABS(), low=1, high=0), ValueError, "below high"),
        (lambda: Clipped(ABS(), low=math.nan), ValueError, "below high"),
        (lambda: Clipped(ABS(), low=[0, 0], high=[1, 1, 1]), ValueError, "below high"),
    ],
)
def test_bad_settings_are_refused(make, error, message):
    with pytest.raises(error, match=message):
        make()


def test_one_joint_scale_divides_the_largest_score_and_leaves_the_band():
    outputs, targets = torch.zeros(9, 2), torch.tensor([[1.0, -8.0]] * 9)
    predictor = SplitPredictor(Joint(ABS(), scales=4)).calibrate(outputs, targets)
    assert predictor.threshold() == 2
    assert predictor.predict(outputs[:1]).upper[0].tolist() == pytest.approx([8, 8])
