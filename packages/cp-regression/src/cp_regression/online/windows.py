"""Sliding windows of scores that give order statistics.

Over many steps, neither a :class:`Lone` window of one series in Python floats nor a :class:`Panel`
of many in arrays is sorted again. A :class:`Brief` one is, and costs nothing to set up. All take
tables of ``(time, series)`` in which NaN stands for no score, and know from the start which scores
will arrive.
"""

import math
import operator
from abc import ABC, abstractmethod
from bisect import bisect_left, insort
from collections.abc import Callable, Sequence
from functools import cached_property
from types import SimpleNamespace
from typing import Any, final

import numpy as np
from numpy.typing import NDArray

N = Any
"""A float for one series, or an array with an entry for each of several."""
Array = NDArray[Any]
Learn = Callable[[Sequence[N], Sequence[N], N, "Window"], Sequence[N]]

MOST_LONE = 24
"""Up to this many series, a loop of floats for each beats NumPy's fixed cost for a step."""

# A level that meets a rank exactly, as 0.1 does with 19 scores, must not round past it.
_RANK_SLACK = 1e-9


class Window(ABC):
    """The latest scores.

    Attributes:
        count: How many scores it holds.
        maths: The functions that suit its kind of number, under NumPy's names.
    """

    count: N
    maths: Any

    def threshold(self, level: N) -> N:
        """The conformal quantile: +inf for a level of 0 or less, and -inf for 1 or more."""
        places = self.count + 1
        return self.smallest(places - self.maths.floor(places * level + _RANK_SLACK))

    @abstractmethod
    def smallest(self, rank: N) -> N:
        """The score of a rank from 1; -inf before the first and +inf past the last."""

    @abstractmethod
    def below_next(self) -> N:
        """How many scores are less than the one that is arriving."""

    @abstractmethod
    def settle(self, learn: Learn, state: Sequence[N], record: Sequence[N]) -> Sequence[N]:
        """Learn from the next score and slide over it. Where it is NaN, nothing changes."""


@final
class Lone(Window):
    """One series, as a sorted list: a step is two bisections."""

    maths = SimpleNamespace(
        floor=math.floor,
        exp=math.exp,
        sqrt=math.sqrt,
        tan=math.tan,
        isfinite=math.isfinite,
        minimum=min,
        maximum=max,
        where=lambda condition, yes, no: yes if condition else no,
    )

    def __init__(self, recent: Array, upcoming: Array, capacity: int) -> None:
        held = recent[~np.isnan(recent)]
        self.count = len(held)
        self._arrived: list[float] = held.tolist()
        self._ordered: list[float] = np.sort(held).tolist()
        self._upcoming: list[float] = upcoming[::-1, 0].tolist()
        self._capacity = capacity

    def scores(self) -> Array:
        """The scores, oldest first."""
        return np.array(self._arrived[len(self._arrived) - self.count :])

    def smallest(self, rank: int) -> float:
        if rank > self.count:
            return math.inf
        return self._ordered[rank - 1] if rank > 0 else -math.inf

    def below_next(self) -> int:
        return bisect_left(self._ordered, self._upcoming[-1])

    def settle(self, learn: Learn, state: Sequence[N], record: Sequence[N]) -> Sequence[N]:
        score, ordered = self._upcoming[-1], self._ordered
        if not math.isnan(score):
            state = learn(state, record, score, self)
            if self.count == self._capacity:
                del ordered[bisect_left(ordered, self._arrived[-self.count])]
            else:
                self.count += 1
            insort(ordered, score)
            self._arrived.append(score)
        self._upcoming.pop()
        return state


@final
class Panel(Window):
    """Many series at once, for a block of steps.

    Each series' past and coming scores are sorted once, into a square of buckets. The window is
    then only which of those places are in use: running counts over the buckets, and within each.
    A step costs the side of the square, which is about the root of the window's length.
    """

    maths = np

    def __init__(self, recent: Array, upcoming: Array, capacity: int) -> None:
        side = math.isqrt(len(recent) + len(upcoming)) + 1
        series, places = recent.shape[1], side * side
        # The last place stays spare, so that an index may rest one past the last score.
        scores = np.full((series, places), np.nan)
        scores[:, -1 - len(recent) - len(upcoming) : -1] = packed(np.vstack([recent, upcoming])).T
        absent = np.isnan(scores)
        scores[absent] = np.inf
        order = np.argsort(scores)

        self.count = np.count_nonzero(~np.isnan(recent), axis=0)
        oldest = np.count_nonzero(absent, axis=1) - 1
        used = (order >= oldest[:, None]) & (order < (oldest + self.count)[:, None])
        self._within = used.reshape(-1, side).cumsum(1, dtype=np.int32)
        self._through = self._within[:, -1].reshape(series, side).cumsum(1, dtype=np.int32)

        self._side, self._capacity, self._upcoming = side, capacity, iter(upcoming)
        self._first_bucket = np.arange(series) * side
        first_place = self._first_bucket * side
        order += first_place[:, None]
        self._ordered = scores.take(order)
        self._place = np.empty(order.size, np.int64)
        self._place[order] = np.arange(places)
        self._oldest = first_place + oldest
        # Row i is what a score in place i adds to running counts. The last row adds nothing.
        self._steps = np.triu(np.ones((side + 1, side), np.int32))

    def smallest(self, rank: Array) -> Array:
        wanted = np.minimum(np.maximum(rank, 1), self.count).astype(np.int32)
        bucket = self._first_bucket + (self._through >= wanted[:, None]).argmax(1)
        within = self._within.take(bucket, 0)
        wanted += within[:, -1] - self._through.take(bucket)
        found = self._ordered.take(bucket * self._side + (within >= wanted[:, None]).argmax(1))
        return _bounded(found, rank, self.count)

    def below_next(self) -> Array:
        place = self._first_tied.take(self._first_bucket * self._side + self._next_place())
        bucket, offset = np.divmod(place, self._side)
        bucket += self._first_bucket
        earlier = self._through.take(bucket) - self._within[bucket, -1]
        below: Array = earlier + self._within[bucket, offset - 1] * (offset > 0)
        return below

    def settle(self, learn: Learn, state: Sequence[N], record: Sequence[N]) -> Sequence[N]:
        state, seen = _learnt(learn, state, record, next(self._upcoming), self)
        leaving = seen & (self.count == self._capacity)
        self._mark(self._next_place(), seen, operator.iadd)
        self._mark(self._place.take(self._oldest), leaving, operator.isub)
        self._oldest += leaving
        self.count = self.count + (seen ^ leaving)
        return state

    @cached_property
    def _first_tied(self) -> Array:
        """For each place, the first one that holds the same score."""
        starts = np.zeros(self._ordered.shape, np.int64)
        rises = self._ordered[:, 1:] > self._ordered[:, :-1]
        starts[:, 1:] = rises * np.arange(1, self._side**2)
        return np.maximum.accumulate(starts, axis=1)

    def _next_place(self) -> Array:
        places: Array = self._place.take(self._oldest + self.count)
        return places

    def _mark(self, places: Array, chosen: Array, apply: Callable[[Array, Array], Array]) -> None:
        bucket, offset = np.divmod(places, self._side)
        apply(self._through, self._steps.take(np.where(chosen, bucket, -1), 0))
        change = self._steps.take(np.where(chosen, offset, -1), 0)
        bucket += self._first_bucket
        self._within[bucket] = apply(self._within.take(bucket, 0), change)


@final
class Brief(Window):
    """Any number of series for a few steps, as in a live stream. It sorts only when asked."""

    # NumPy's last digit can differ from Python's, and a live stream must equal its backtest.
    _as_lone = SimpleNamespace(
        **{name: getattr(np, name) for name in vars(Lone.maths)}
        | {name: np.vectorize(getattr(math, name), [float]) for name in ("exp", "tan")}
    )

    def __init__(self, recent: Array, upcoming: Array, capacity: int) -> None:
        self.maths = self._as_lone if recent.shape[1] <= MOST_LONE else np
        self._table, self._upcoming, self._capacity = recent, upcoming, capacity
        self._ordered: Array | None = None
        self._unslid = 0
        self.count = np.full(recent.shape[1], len(recent))
        # A series' gaps all come before its scores.
        if np.isnan(recent[:1]).any():
            self.count -= np.count_nonzero(np.isnan(recent), axis=0)

    def smallest(self, rank: Array) -> Array:
        if self._ordered is None:
            self._ordered = self._held().T.copy()
            self._ordered.sort()
        if not self._ordered.size:
            return np.where(rank > self.count, np.inf, -np.inf)
        places = np.maximum(np.minimum(rank, self.count), 1).astype(np.int64) - 1
        return _bounded(self._ordered[np.arange(len(places)), places], rank, self.count)

    def below_next(self) -> Array:
        return np.asarray(np.count_nonzero(self._held() < self._upcoming[self._unslid], axis=0))

    def settle(self, learn: Learn, state: Sequence[N], record: Sequence[N]) -> Sequence[N]:
        state, seen = _learnt(learn, state, record, self._upcoming[self._unslid], self)
        self.count = np.minimum(self.count + seen, self._capacity)
        self._ordered, self._unslid = None, self._unslid + 1
        return state

    def _held(self) -> Array:
        if self._unslid:
            arrived, self._upcoming = np.split(self._upcoming, [self._unslid])
            self._table, self._unslid = slid(self._table, arrived, self._capacity), 0
        return self._table


def _learnt(
    learn: Learn, state: Sequence[N], record: Sequence[N], scores: Array, window: Window
) -> tuple[Sequence[N], Array]:
    """The state, changed only for the series that have a score, and which those are."""
    seen, learnt = ~np.isnan(scores), learn(state, record, scores, window)
    return learnt if seen.all() else list(np.where(seen, learnt, state)), seen


def _bounded(found: Array, rank: Array, count: Array) -> Array:
    return np.where(rank > count, np.inf, np.where(rank > 0, found, -np.inf))


def packed(scores: Array) -> Array:
    """The table with each series' NaN moved before its scores, which keep their order."""
    seen = ~np.isnan(scores)
    if (seen[1:] >= seen[:-1]).all():
        return scores
    return np.take_along_axis(scores, np.argsort(seen, axis=0, kind="stable"), 0)


def slid(recent: Array, arrived: Array, capacity: int) -> Array:
    """The table of each series' latest ``capacity`` scores, once ``arrived`` are among them."""
    if not (np.isnan(recent[:1]).any() or np.isnan(arrived).any()):
        older = recent[max(0, len(recent) + len(arrived) - capacity) :]
        return np.concatenate([older, arrived[-capacity:]])
    latest = packed(np.concatenate([recent, arrived]))[-capacity:]
    kept: Array = latest[~np.isnan(latest).all(1)]
    return kept
