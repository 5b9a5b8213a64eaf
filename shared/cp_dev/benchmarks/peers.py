"""How each peer calibrates and predicts label sets."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from cp_dev.benchmarks.harness import Job
from cp_dev.synthetic import classification


class Halves(NamedTuple):
    """Calibration outputs and labels, then test outputs and labels."""

    x: Tensor
    y: Tensor
    test: Tensor
    truth: Tensor

    @classmethod
    def of(cls, rows, classes, device, *, spread=4.0, dtype=torch.float32):
        """Normal logits, with labels drawn from their softmax."""
        parts = [
            classification(rows, classes, seed, spread=spread, true_spread=spread, device=device)
            for seed in (1, 2)
        ]
        return cls(*(t for x, y in parts for t in (x.to(dtype), y)))

    def describe(self, sets):
        sets = torch.as_tensor(sets).bool()
        hits = sets.gather(1, self.truth[: len(sets), None].to(sets.device))
        return f"coverage {hits.float().mean():.3f}, size {sets.count_nonzero() / len(sets):.2f}"

    def head(self, share):
        return Halves(*(column[: max(20, int(len(column) * share))] for column in self))


def torchcp_predictor(score, device, kind="SplitPredictor", model=None):
    from torchcp.classification import predictor
    from torchcp.classification import score as theirs

    makers = {
        "THR": theirs.LAC,
        "RAPS": lambda: theirs.RAPS(penalty=0.01, kreg=5),
        "Entmax": lambda: theirs.EntmaxScore(1.5),
    }
    if isinstance(score, str):
        score = (makers.get(score) or getattr(theirs, score))()
    return getattr(predictor, kind)(score, model, device=device)


def torchcp(halves, score, kind="SplitPredictor", share=1):
    predictor, part = torchcp_predictor(score, halves.x.device, kind), halves.head(share)

    predictor.num_classes = halves.x.shape[1]

    def run():
        # Its own route from a model widens the logits, too.
        predictor.calculate_threshold(part.x.float(), part.y, 0.1)
        return predictor.predict_with_logits(part.test.float())

    return Job(run, halves.describe, share)


def torchcp_on_loaders(score, model, calibration, test, describe, device):
    predictor = torchcp_predictor(score, device, model=model)

    def run():
        predictor.calibrate(calibration, 0.1)
        return torch.cat([predictor.predict(x) for x, _ in test])

    return Job(run, describe)


def mapie(halves, name):
    """Its time includes the softmax that it needs. None where MAPIE lacks the score."""
    from mapie.classification import SplitConformalClassifier
    from sklearn.base import BaseEstimator, ClassifierMixin

    classes = halves.x.shape[1]
    method = {"THR": "lac", "APS": "aps", "TOPK": "top_k"}.get(name)
    if method is None or (classes == 2 and method != "lac"):
        return None

    class Softmax(ClassifierMixin, BaseEstimator):
        def fit(self, x=None, y=None):
            self.classes_, self.n_features_in_ = np.arange(classes), classes
            return self

        def predict_proba(self, x):
            return torch.as_tensor(x).softmax(1).numpy()

        def predict(self, x):
            return x.argmax(1)

    part = halves if method == "lac" else halves.head(min(1, 5e6 / halves.x.numel()))
    options = {"include_last_label": "randomized"} if method == "aps" else None

    def run():
        predictor = SplitConformalClassifier(
            Softmax().fit(), conformity_score=method, random_state=0
        )
        predictor.conformalize(part.x.numpy(), part.y.numpy())
        return predictor.predict_set(part.test.numpy(), options)[1][..., 0]

    return Job(run, halves.describe, len(part.y) / len(halves.y))


def crepes(halves, name, bins=None):
    """Its time includes the softmax that it needs. None where crepes lacks the score."""
    from crepes import ConformalClassifier
    from crepes.extras import hinge, margin

    score = {"THR": hinge, "Margin": margin}.get(name)
    if score is None:
        return None
    part = halves.head(min(1, 4e4 / halves.x.numel()))
    classes, bins = np.arange(halves.x.shape[1]), None if bins is None else bins[: len(part.y)]

    def run():
        own = score(part.x.softmax(1).numpy(), classes, part.y.numpy())
        predictor = ConformalClassifier().fit(own, bins)
        return predictor.predict_set(
            score(part.test.softmax(1).numpy()), bins, confidence=0.9, smoothing=False
        )

    return Job(run, halves.describe, len(part.y) / len(halves.y))
