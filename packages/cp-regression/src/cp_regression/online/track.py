"""The one loop behind ``predict``, ``update`` and ``backtest``: issue, wait, learn."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain
from typing import NamedTuple, final

import numpy as np
import torch
from torch import Tensor

from cp_base import Component
from cp_regression.online.windows import MOST_LONE, Array, Brief, Lone, N, Panel, Window, slid

# A panel's counts then stay in the cache.
_MOST_IN_PANEL = 1024
_PANEL_STEPS = 512
# For this few steps, sorting again costs less than setting up a panel or several lists of floats.
_BRIEF_STEPS, _BRIEF_SERIES, _BRIEF_WINDOW = 4, 2, 3000


class Recursion(ABC):
    """A method's update rule, in arithmetic that floats and arrays both accept.

    Its state and its records are flat sequences of numbers, and it changes neither in place.
    """

    @property
    def answers(self) -> int:
        """How many of a record's first entries the caller gets."""
        return 1

    @property
    def lone(self) -> bool:
        """Whether it must see one series at a time."""
        return False

    @abstractmethod
    def start(self, alpha: N, window: Window) -> Sequence[N]:
        """The first state, for a series that may miss the share ``alpha``."""

    @abstractmethod
    def issue(self, state: Sequence[N], given: Sequence[N], window: Window) -> Sequence[N]:
        """A step's record: its answers, then whatever :meth:`learn` must know of it."""

    @abstractmethod
    def learn(
        self, state: Sequence[N], record: Sequence[N], score: N, window: Window
    ) -> Sequence[N]:
        """The state once the step of ``record`` has its score, which is not yet in the window."""


class Schedule(NamedTuple):
    """What one call does. The series take their scores in the order of their steps.

    Attributes:
        steps: How many steps are issued.
        waiting: For each series, how many earlier steps have no score yet.
        lag: For each series, how many steps may be left waiting; any more take their score.
    """

    steps: int
    waiting: Array
    lag: Array

    def groups(self, columns: int) -> Iterator[tuple[Array, int, int]]:
        """The columns that share a ``waiting`` and a ``lag``; a series may have several."""
        if self.waiting.size == 1:
            yield np.arange(columns), self.waiting.item(), self.lag.item()
            return
        width = columns // self.waiting.size
        waiting, lag = self.waiting.repeat(width), self.lag.repeat(width)
        for pair in set(zip(waiting.tolist(), lag.tolist(), strict=True)):
            yield np.flatnonzero((waiting == pair[0]) & (lag == pair[1])), *pair


@final
class Track(Component):
    """Where a recursion stands, with a column for each series.

    Attributes:
        state: ``(fields, columns)``.
        recent: The window, ``(time, columns)``, with NaN before a column's first score.
        records: ``(time, fields, columns)``; a column's last ones wait for their scores.
    """

    state: Tensor
    recent: Tensor
    records: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.declare("state", "recent", "records")

    def start(self, recursion: Recursion, alphas: Array, scores: Array, capacity: int) -> None:
        """Begin afresh, with ``alphas`` ``(columns,)`` and a window of the last ``scores``."""
        self.refill(scores, capacity)
        recent, states = self.recent.numpy(), []
        for kind, columns in _lanes(recursion, np.arange(len(alphas)), 1, len(recent)):
            window = kind(recent[:, columns], recent[:0, columns], capacity)
            with np.errstate(invalid="ignore"):
                state = recursion.start(_numbers(kind, alphas[None, columns])[0], window)
            states.append(np.vstack([np.broadcast_to(field, len(columns)) for field in state]))
        self.state = torch.from_numpy(np.hstack(states, dtype=float))
        self.records = self.state.new_empty(0)

    def refill(self, scores: Array, capacity: int) -> None:
        """Replace the window by the last of ``scores`` ``(time, columns)``."""
        self.recent = torch.from_numpy(slid(scores[:0], scores, capacity))

    def play(
        self,
        recursion: Recursion,
        schedule: Schedule,
        scores: Array,
        capacity: int,
        given: Array | None = None,
    ) -> Array:
        """Follow a schedule, and return the new steps' answers, ``(steps, answers, columns)``.

        Args:
            recursion: The update rule.
            schedule: When steps are issued and scores arrive.
            scores: ``(time, columns)``, from the oldest step that any series waits for, to the
                last that takes its score in this call. NaN is a score that never comes.
            capacity: The window's length.
            given: What the recursion is told at each new step, ``(steps, fields, columns)``.
        """
        state, recent, records = (
            b.numpy(force=True) for b in (self.state, self.recent, self.records)
        )
        width, steps = state.shape[1], schedule.steps
        given = np.empty((steps, 0, width)) if given is None else given
        answers = np.empty((steps, recursion.answers, width))
        ends: list[tuple[Array, list[Array]]] = []
        for group, waiting, lag in schedule.groups(width):
            first, due = len(records) - waiting, max(0, waiting + steps - lag)
            held, arriving = records[first:], scores[first : first + due]
            for kind, columns in _lanes(recursion, group, max(steps, due), len(recent)):
                own = partial(_columns_of, columns=columns, width=width)
                lane = _Lane(kind, own(state), own(recent), own(held) if waiting else (), capacity)
                answers[..., columns] = lane.run(recursion, own(given), own(arriving), lag)
                ends.append((columns, lane.tables()))
        self.state, self.recent, self.records = (
            _side_by_side([(columns, tables[part]) for columns, tables in ends], width)
            for part in range(3)
        )
        return answers


Kind = type[Lone] | type[Panel] | type[Brief]


class _Lane:
    """Series that keep one schedule, held as the numbers that their kind of window takes."""

    def __init__(self, kind: Kind, state: Array, recent: Array, held: N, capacity: int) -> None:
        self.kind, self.recent, self.capacity = kind, recent, capacity
        self.state: Sequence[N] = _numbers(kind, state)
        self.waiting: deque[Sequence[N]] = deque(_numbers(kind, held) if len(held) else ())

    def run(self, recursion: Recursion, given: Array, scores: Array, lag: int) -> Array:
        """Work through the steps in blocks, since a panel sorts all of a block's scores."""
        size = max(_PANEL_STEPS, len(self.recent)) * (32 if self.kind is Lone else 1)
        answers = np.empty((len(given), recursion.answers, scores.shape[1]))
        for start in range(0, max(1, len(given)), size):
            block = given[start : start + size]
            due = max(0, len(self.waiting) + len(block) - lag)
            arriving, scores = scores[:due], scores[due:]
            window = self.kind(self.recent, arriving, self.capacity)
            found = self._steps(recursion, window, _numbers(self.kind, block), lag)
            answers[start : start + size] = np.array(found).reshape(-1, *answers.shape[1:])
            if due:
                self.recent = slid(self.recent, arriving, self.capacity)
        return answers

    def tables(self) -> list[Array]:
        """The state, the window and the waiting records, each with a last axis of columns."""
        state, records = np.array(self.state, float), np.array(self.waiting, float)
        width, fields = self.recent.shape[1], len(self.waiting[0]) if self.waiting else 0
        return [state.reshape(-1, width), self.recent, records.reshape(len(records), fields, width)]

    # Arithmetic on infinities gives NaN only where a recursion then discards it.
    @np.errstate(invalid="ignore")
    def _steps(self, recursion: Recursion, window: Window, givens: list[N], lag: int) -> list[N]:
        issue, learn, settle = recursion.issue, recursion.learn, window.settle
        state, waiting, count = self.state, self.waiting, recursion.answers
        answers: list[N] = []
        for given in chain(givens, [None]):
            while len(waiting) > lag:
                state = settle(learn, state, waiting.popleft())
            if given is not None:
                record = issue(state, given, window)
                waiting.append(record)
                answers += record[:count]
        self.state = state
        return answers


def _columns_of(table: Array, columns: Array, width: int) -> Array:
    return table if len(columns) == width else table.take(columns, -1)


def _lanes(recursion: Recursion, columns: Array, steps: int, held: int) -> list[tuple[Kind, Array]]:
    large = len(columns) >= _BRIEF_SERIES or held >= _BRIEF_WINDOW
    if large and steps <= _BRIEF_STEPS and not recursion.lone:
        return [(Brief, columns)]
    if recursion.lone or len(columns) <= MOST_LONE:
        return [(Lone, column) for column in columns[:, None]]
    return [(Panel, part) for part in np.array_split(columns, -(-len(columns) // _MOST_IN_PANEL))]


def _numbers(kind: Kind, table: Array) -> list[N]:
    """A table whose last axis is the columns, with floats in place of that axis for one series."""
    if not table.size:
        # A list for each step of a long stream would keep the garbage collector busy.
        return [()] * len(table)
    numbers: list[N] = table[..., 0].tolist() if kind is Lone else list(table)
    return numbers


def _side_by_side(tables: list[tuple[Array, Array]], width: int) -> Tensor:
    """Tables of some columns each as one, their last rows level and NaN above the shorter."""
    if len(tables) == 1:
        return torch.from_numpy(tables[0][1])
    longest = max((table for _, table in tables), key=len)
    whole = np.full((*longest.shape[:-1], width), np.nan)
    for columns, table in tables:
        if len(table):
            whole[-len(table) :, ..., columns] = table
    return torch.from_numpy(whole)
