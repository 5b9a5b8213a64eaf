"""The interface that the online predictors share: timing, gaps, files and bad input."""

import math
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

from cp_base import CalibrationWarning, NotCalibratedError, Region, load
from cp_base.scores import APS, THR
from cp_dev.synthetic import classification, generator
from cp_regression import ABS, R2CCP, Joint, TwoTailed
from cp_regression.online import ACI, PID, AgACI, DtACI, EnbPI

HELD = 40


def shifted(x, y):
    """Fit a constant correction to a forecast."""
    shift = (y - x).mean(0)
    return lambda x: x + shift


def enbpi(score, **options):
    return EnbPI(score, shifted, n_models=8, gamma=0.02, **options)


@pytest.fixture(params=[ACI, AgACI, DtACI, PID, enbpi], ids=lambda kind: kind.__name__)
def kind(request):
    return request.param


def stream(steps, *series):
    x, noise = torch.randn(2, HELD + steps, *series, dtype=torch.float64, generator=generator(0))
    return x, x + noise * (1 + noise.cumsum(0).abs() / 5)


def started(kind, steps, *series, score=ABS, copies=2):
    """Equal calibrated predictors, then the rest of a stream."""
    x, y = stream(steps, *series)
    made = [kind(score(), window=30, seed=0).calibrate(x[:HELD], y[:HELD]) for _ in range(copies)]
    return *made, x[HELD:], y[HELD:]


def assert_equal(first, second):
    torch.testing.assert_close(vars(first), vars(second), rtol=0, atol=0)


def assert_same_state(first, second):
    torch.testing.assert_close(
        first.state_dict(), second.state_dict(), rtol=0, atol=0, equal_nan=True
    )


@pytest.mark.parametrize("series", [(), (3,), (5, 6)])
@pytest.mark.parametrize("delay", [0, 4])
def test_backtest_is_the_loop(kind, series, delay):
    whole, looped, x, y = started(kind, 40, *series, score=lambda: TwoTailed(ABS()))
    missing = torch.rand(y.shape) < 0.2
    y = y.masked_fill(missing, math.nan)
    regions = []
    for t in range(len(x)):
        regions.append(looped.predict(x[t : t + 1]))
        if t >= delay:
            looped.update(y[t - delay][None], missing=missing[t - delay][None])
    assert_equal(whole.backtest(x, y, missing=missing, delay=delay), Region.cat(regions))
    for predictor in (whole, looped):
        assert (predictor.outstanding == delay).all()
        predictor.update(y[len(y) - delay :], missing=missing[len(y) - delay :])
    assert_same_state(whole, looped)


@pytest.mark.parametrize("steps", [1, 3])
def test_a_long_window_gives_the_same_regions_in_short_calls(kind, steps):
    x, y = stream(4000)
    whole, pieces = (kind(ABS(), window=4010, seed=0).calibrate(x[:4000], y[:4000]) for _ in "ab")
    regions = map(pieces.backtest, x[4000:].split(steps), y[4000:].split(steps))
    assert_equal(whole.backtest(x[4000:], y[4000:]), Region.cat(list(regions)))
    assert_same_state(whole, pieces)


def test_each_horizon_has_its_own_delay(kind):
    delays = [0, 1, 3]
    whole, looped, x, y = started(kind, 40, 3)
    regions = []
    for t in range(len(x)):
        regions.append(looped.predict(x[t : t + 1]))
        looped.update([[y[t - d, h].item() for h, d in enumerate(delays)]], delay=delays)
    assert_equal(whole.backtest(x, y, delay=delays), Region.cat(regions))
    assert looped.outstanding.tolist() == delays
    for h, delay in enumerate(delays):
        alike, _, _ = started(kind, 40, 3, copies=1)
        assert alike.backtest(x, y, delay=delay).upper[:, h].equal(Region.cat(regions).upper[:, h])


def test_a_block_of_predictions_shares_a_threshold_and_is_answered_in_order(kind):
    blocked, looped, x, y = started(kind, 9)
    regions = Region.cat([looped.predict(step) for step in x[:8].split(1)])
    assert_equal(blocked.predict(x[:8]), regions)
    assert regions.size.std() < 1e-12
    blocked.update(y[:8])
    for target in y[:8].tolist():
        looped.update(target)
    assert_same_state(blocked, looped)


def test_missing_targets_teach_nothing(kind):
    gapped, dense, x, y = started(kind, 60, 2)
    absent = torch.arange(60) % 3 == 0
    regions = gapped.backtest(x, y * torch.where(absent, math.inf, 1)[:, None], missing=absent)
    assert_equal(regions[~absent], dense.backtest(x[~absent], y[~absent]))


@pytest.mark.parametrize("delay", [0, [5, 2]])
def test_saved_predictor_resumes_mid_stream(kind, delay, tmp_path):
    whole, first, x, y = started(kind, 80, 2)
    expected = whole.backtest(x, y, delay=delay)[30:]
    first.backtest(x[:30], y[:30], delay=delay)
    first.save(tmp_path / "saved.safetensors")
    given = {"models": first.models} if kind is enbpi else {}
    fresh = kind(ABS(), window=30, **given)
    fresh.load_state_dict(first.state_dict())
    for resumed in (load(tmp_path / "saved.safetensors", **given), fresh, first.half()):
        assert_equal(resumed.backtest(x[30:], y[30:], delay=delay), expected)


def test_random_stream_resumes_in_a_new_process(tmp_path):
    x, y = classification(160, 5)
    aci = ACI(APS(), gamma=0.1).calibrate(x[:50], y[:50])
    aci.predict(x[50:53])
    aci.save(tmp_path / "aci")
    torch.save((x, y), tmp_path / "data")
    script = (
        "import cp_base, torch; x, y = torch.load('data');"
        "torch.save(cp_base.load('aci').update(y[50:53]).backtest(x[53:], y[53:]).mask, 'sets')"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    assert torch.load(tmp_path / "sets").equal(aci.update(y[50:53]).backtest(x[53:], y[53:]).mask)


@pytest.mark.parametrize("kind", [ACI, AgACI, DtACI, PID])
def test_a_format_1_file_still_loads(kind):
    saved = load(Path(__file__).with_name("online_files") / f"{kind.__name__}.safetensors")
    y = torch.arange(40.0) * 7 % 11
    fresh = kind(ABS()).calibrate(torch.zeros(20), y[:20])
    fresh.backtest(torch.zeros(20), y[20:], delay=2)
    expected = fresh.backtest(torch.zeros(40), y)
    torch.testing.assert_close(vars(saved.backtest(torch.zeros(40), y)), vars(expected))


@pytest.mark.parametrize(("series", "delay"), [((), 2), ((30,), 0), ((1030,), 2)])
def test_long_and_wide_streams_do_not_depend_on_their_blocks(series, delay):
    whole, parts, x, y = started(ACI, 1100 if series else 17_000, *series)
    pieces = [parts.backtest(*p, delay=delay) for p in zip(x.chunk(3), y.chunk(3), strict=True)]
    assert_equal(whole.backtest(x, y, delay=delay), Region.cat(pieces))


@pytest.mark.parametrize("kind", [ACI, AgACI, DtACI, PID])
def test_any_mix_of_calls_treats_a_series_in_a_crowd_as_it_would_alone(kind):
    x, y = stream(150, 56)
    missing, random = torch.rand(y.shape) < 0.1, np.random.default_rng(0)
    crowd = kind(ABS(), window=30).calibrate(x[:HELD], y[:HELD])
    alone = kind(ABS(), window=30).calibrate(x[:HELD, -1], y[:HELD, -1])
    for steps in torch.arange(HELD, len(y)).split(6):
        delays = random.choice([0, 0, 1, 5], 2).repeat(28)
        live, found = random.random() < 0.3, []
        for predictor, series in ((crowd, slice(None)), (alone, -1)):
            inputs, targets, absent = (values[steps][:, series] for values in (x, y, missing))
            if live:
                found.append(predictor.predict(inputs))
                predictor.update(targets, missing=absent)
                while predictor.outstanding.any():
                    predictor.update(targets[:1], delay=0)
            else:
                found.append(
                    predictor.backtest(inputs, targets, missing=absent, delay=delays[series])
                )
        torch.testing.assert_close(found[0].upper[:, -1], found[1].upper)


def read_only(tensor):
    array = tensor.numpy()[::-1].copy()[::-1]
    array.flags.writeable = False
    return array


FORMS = {
    "numpy": read_only,
    "pandas": lambda tensor: pd.Series(tensor.numpy(), index=range(len(tensor), 0, -1)),
    "list": torch.Tensor.tolist,
    "column": lambda tensor: tensor[:, None],
    "half": torch.Tensor.half,
    "bfloat16": torch.Tensor.bfloat16,
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
@pytest.mark.parametrize("kind", [ACI, AgACI])
def test_forms_of_input_agree(kind, form):
    x, y = ((4 * values).round() for values in stream(30))
    missing = torch.arange(len(y)) % 5 == 0

    def regions(form):
        predictor = kind(ABS()).calibrate(form(x), form(y), missing=missing)
        first = predictor.predict(form(x[:3]))
        return Region.cat([first, predictor.update(form(y[:3])).backtest(form(x), form(y))])

    assert_equal(regions(form), regions(torch.Tensor.double))


def test_float32_calibration_does_not_narrow_later_targets():
    aci = ACI(ABS(), gamma=0, window=9).calibrate(torch.zeros(9), torch.zeros(9))
    aci.predict(np.array([1.7e9]))
    assert aci.update(np.array([1.7e9 + 0.25])).threshold() == 0.25


def test_results_stay_on_the_device(kind, device):
    x, y = stream(20, 2)
    expected = kind(ABS(), seed=0).calibrate(x, y).backtest(x, y, delay=1)
    x, y = x.to(device), y.to(device)
    predictor = kind(ABS(), seed=0).calibrate(x, y).to(device)
    regions = predictor.backtest(x, y, delay=1)
    assert regions.upper.device == predictor.update(y[-1:]).predict(x[:1]).upper.device == x.device
    torch.testing.assert_close(regions.upper.cpu(), expected.upper)


def test_a_reused_input_buffer_does_not_change_what_waits():
    reusing, clean, x, y = started(ACI, 2)
    buffer = x[:1].clone()
    reusing.predict(buffer)
    clean.predict(x[:1])
    buffer.fill_(1e6)
    assert_same_state(reusing.update(y[:1]), clean.update(y[:1]))


def test_batches_and_a_model_in_train_mode():
    x, y = torch.randn(700, 3), torch.randn(700)
    model = nn.Sequential(nn.BatchNorm1d(3), nn.Linear(3, 1))
    batches = list(zip(x.split(2), y.split(2), strict=True))
    found = ACI(ABS(), model).calibrate(batches).backtest(iter(batches), delay=1)
    assert model.training
    assert model[0].num_batches_tracked == 0
    outputs = model.eval()(x)
    expected = ACI(ABS()).calibrate(outputs, y).backtest(outputs, y, delay=1)
    torch.testing.assert_close(found.upper.float(), expected.upper.float())


@pytest.mark.parametrize("kind", [ACI, DtACI, PID])
def test_label_sets_loop_with_names_and_gaps(kind):
    x, y = classification(100, 3)
    missing, names = torch.arange(100) % 4 == 0, ["ant", "bee", "caterpillar"]
    labels = [None if gap else names[label] for label, gap in zip(y, missing, strict=True)]
    numbered = kind(APS(), seed=0, ignore_index=-1).calibrate(x, y.masked_fill(missing, -1))
    named = kind(APS(), seed=0, classes=names).calibrate(x, labels, missing=missing)
    sets = []
    for t, label in enumerate(labels):
        sets.append(named.predict(x[t : t + 1]))
        named.update([label], missing=label is None)
    assert Region.cat(sets).mask.equal(numbered.backtest(x, y.masked_fill(missing, -1)).mask)
    assert set(Region.cat(sets).labels()[0]) <= set(names)


def test_ignored_labels_in_batches_calibrate_but_cannot_be_backtested():
    x, y = classification(100, 3)
    aci = ACI(THR(), ignore_index=0).calibrate([(x, y)])
    assert aci.threshold() == ACI(THR()).calibrate(x[y > 0], y[y > 0]).threshold()
    with pytest.raises(ValueError, match="give the labels as y"):
        aci.backtest([(x, y)])


class TestSwappingTheModel:
    @pytest.mark.parametrize("kind", [ACI, DtACI])
    def test_the_level_stays_and_old_predictions_keep_their_outputs(self, kind):
        swapped, kept, x, y = started(kind, 60)
        for predictor in (swapped, kept):
            predictor.backtest(x, 3 * y, delay=1)
        swapped.swap_model(nn.Threshold(math.inf, 100.0))
        assert swapped.update(y[-1:]).level == kept.update(y[-1:]).level != 0.1
        assert_same_state(swapped, kept)
        assert_equal(swapped.predict(x), kept.predict(torch.full_like(x, 100)))

    def test_held_out_steps_replace_the_window(self):
        aci, x, y = started(ACI, 60, copies=1)
        aci.backtest(x, y)
        level = aci.level
        assert aci.swap_model(lambda x: x + 5, x, x).threshold().item() == pytest.approx(5)
        assert aci.level == level

    def test_a_failed_swap_keeps_the_old_model(self):
        aci, twin, x, y = started(ACI, 60)
        with pytest.raises(ValueError, match=r"row 0: .*NaN"):
            aci.swap_model(lambda x: x * math.nan, x, y)
        with pytest.raises(TypeError, match="callable"):
            aci.swap_model("model.pt")
        assert_equal(aci.backtest(x, y), twin.backtest(x, y))


@pytest.mark.parametrize("kind", [ACI, AgACI, DtACI, PID])
@pytest.mark.parametrize("series", [1, 30])
def test_too_few_rows_give_everything_until_more_arrive(kind, series):
    x, y = stream(400, series)
    with pytest.warns(CalibrationWarning, match="8 calibration rows .* needs 9") as caught:
        predictor = kind(ABS()).calibrate(x[:8], y[:8])
    regions = predictor.backtest(x, y)
    assert len(caught) == 1
    assert (regions.size[0] == math.inf).all()
    assert regions.size[20:].isfinite().double().mean() > 0.9
    assert regions.contains(y).double().mean() == pytest.approx(0.9, abs=0.04)


@pytest.mark.parametrize("kind", [ACI, AgACI, DtACI, PID])
def test_a_series_may_start_with_no_history(kind):
    x, y = stream(100, 30)
    missing = (torch.arange(30) == 3).expand_as(y)
    with pytest.warns(CalibrationWarning, match="0 calibration rows"):
        regions = kind(ABS()).calibrate(x, y, missing=missing).backtest(x, y)
    assert regions.size[0].isinf().equal(missing[0])
    assert regions.size[:, 3].median().isfinite()


def test_bad_steps_are_named_and_change_nothing(kind):
    predictor, twin, x, y = started(kind, 50)
    bad = y.clone()
    bad[37] = math.nan
    for call in (predictor.calibrate, predictor.backtest):
        with pytest.raises(ValueError, match=r"row 37: .*NaN"):
            call(x, bad)
    with pytest.raises(ValueError, match=r"row 37: .*NaN"):
        predictor.predict(bad)
    assert_equal(predictor.predict(x), twin.predict(x))
    with pytest.raises(ValueError, match=r"row 37: .*NaN"):
        predictor.update(bad)
    assert_same_state(predictor.update(y), twin.update(y))


def test_a_late_failure_undoes_the_steps_before_it():
    x, y = classification(2500, 600)
    aci, twin = (ACI(APS(), seed=0).calibrate(x[:50], y[:50]) for _ in range(2))
    for predictor in (aci, twin):
        predictor.backtest(x[:5], y[:5], delay=3)
    x[2400] = math.nan
    with pytest.raises(ValueError, match="row 2400: "):
        aci.backtest(x, y, delay=3)
    assert_same_state(aci, twin)


def test_calls_out_of_order(kind):
    for call in (
        lambda p: p.predict([0.0]),
        lambda p: p.update([0.0]),
        lambda p: p.backtest([0.0], [0.0]),
        lambda p: p.threshold(),
    ):
        with pytest.raises(NotCalibratedError):
            call(kind(ABS()))
    predictor, x, y = started(kind, 5, copies=1)
    with pytest.raises(RuntimeError, match="1 steps of targets for 0 outstanding"):
        predictor.update(y[:1])
    predictor.predict(x[:1])
    with pytest.raises(RuntimeError, match="earlier predictions are outstanding"):
        predictor.backtest(x, y)
    assert len(predictor.update(y[:1]).backtest(x[:0], y[:0])) == 0


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda p, x, y: p.predict(x[0]), ValueError, r"shape \(3,\)"),
        (lambda p, x, y: p.predict(iter([])), ValueError, "no batches"),
        (lambda p, x, y: p.calibrate(x[:0], y[:0]), ValueError, "no rows"),
        (lambda p, x, y: p.backtest(x, y[1:]), ValueError, "lengths differ"),
        (lambda p, x, y: p.backtest(x, y, delay=-1), ValueError, "negative"),
        (lambda p, x, y: p.backtest(x, y, delay=0.5), ValueError, "whole numbers"),
        (lambda p, x, y: p.backtest(x, y, delay=[1, 2]), ValueError, "delay must broadcast"),
        (lambda p, x, y: p.backtest(x, y, missing=[1] * 9), TypeError, "True or False"),
        (lambda p, x, y: p.backtest(x, y, missing=[True] * 3), ValueError, "missing has 3"),
        (lambda p, x, y: p.backtest([(x, y)], missing=True), ValueError, "targets as y"),
        (lambda p, x, y: (p.predict(x), p.update(y[0])), ValueError, "needs targets"),
    ],
)
def test_bad_calls(call, error, message):
    with pytest.raises(error, match=message):
        call(*started(ACI, 9, 3, copies=1))


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: ACI(ABS(), gamma=-1), ValueError, "gamma"),
        (lambda: ACI(ABS(), decay=1), ValueError, "decay"),
        (lambda: ACI(ABS(), window=8), ValueError, "at least 9"),
        (lambda: DtACI(ABS(), gammas=[]), ValueError, "one or more"),
        (lambda: AgACI(ABS(), gammas=[0.1, math.nan]), ValueError, "each of gammas"),
        (lambda: AgACI(APS()), TypeError, "APS"),
        (lambda: AgACI(Joint(ABS())), TypeError, "Joint"),
        (lambda: AgACI(R2CCP([0, 1])), TypeError, "R2CCP"),
        (lambda: PID(ABS(), saturation=0), ValueError, "saturation"),
        (lambda: PID(ABS(), scorecaster=3), TypeError, "callable"),
    ],
)
def test_bad_options(make, error, message):
    with pytest.raises(error, match=message):
        make()


def test_a_small_alpha_gets_a_window_that_can_reach_it():
    y = torch.randn(6000)
    assert ACI(ABS(), alpha=0.001).calibrate(0 * y, y).threshold() == pytest.approx(3.3, abs=0.4)


def test_probabilities_are_not_taken_for_logits():
    x, y = classification(50, 4)
    with pytest.raises(ValueError, match="probabilities=True"):
        ACI(THR()).calibrate(x.softmax(1), y)


def test_a_scorecaster_must_be_finite_and_given_again(tmp_path):
    x, y = stream(10)
    with pytest.raises(ValueError, match="one finite number"):
        PID(ABS(), scorecaster=lambda scores: scores).calibrate(x, y)
    pid = PID(ABS(), scorecaster=np.median).calibrate(x, y)
    pid.save(tmp_path / "pid")
    with pytest.raises(RuntimeError, match="scorecaster="):
        load(tmp_path / "pid").predict(x)
    assert_equal(load(tmp_path / "pid", scorecaster=np.median).backtest(x, y), pid.backtest(x, y))
