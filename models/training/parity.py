"""Compares one training step of an engine with the same step of the plain module.

The two never agree exactly. A deep network amplifies rounding, and where it changes the winner of a maximum, a gradient
takes another route. So a tensor is wrong only if it strays further than rounding would take it, on several batches.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from paceline.models.device import without_tf32
from paceline.models.engine import OPTIMIZER, Engine, State
from paceline.models.engines.graphs import Graph
from paceline.models.model import Model
from paceline.models.tape import Tape
from paceline.models.training.cohort import Cohort, Member
from paceline.models.training.subsets import DeviceData

BATCHES, MAX_BATCH_SIZE, PREDICTED_ROWS = 3, 128, 16
# Whatever the trial asks for, this step neither diverges nor is drowned by its penalties.
SETTINGS = {"eta": 0.01, "lambda1": 1e-6, "lambda2": 1e-5, "schedule": "constant"}
TOLERANCE = 0.01  # as a share of how far the step moves a tensor
SMALL_MOVE = 0.02  # a tensor counts as having moved at least this share of the usual, as a gradient can be all noise
NOISE_FACTOR = 2  # how much further an engine may stray, in multiples of what its rounding does to the plain module
GRADIENT = "the gradient of "


class Mismatch(Exception):
    pass


@dataclass(frozen=True)
class _Step:
    loss: Tensor
    state: State


class Reference:
    """The plain module's step on a batch of the real data. Making one raises whatever that module raises."""

    def __init__(self, model: Model[Any], like: Member, data: DeviceData, seed: int = 0) -> None:
        settings = SETTINGS | {"batch_size": min(like.params.batch_size, MAX_BATCH_SIZE)}
        self._model, self._data = model, data
        self._member = Member(like.params.model_copy(update=settings), seed, like.rows)
        self._start = model.random_state(like.params, seed, data.schema)
        with without_tf32():
            cohort = self._plain()
            self._step = self._take_step(cohort, self._start)
            self._outputs = _predict(cohort)

    @without_tf32()
    def check(self, engine: Engine, slots: int) -> None:
        """Raises `Mismatch`, or whatever the engine raises. Where the step is recorded, it judges a replay."""
        cohort = Cohort(self._model, self._member, self._data, slots, engine)
        if cohort.graphed:
            _fill(cohort, replace(self._member, seed=BATCHES + slots), self._start)
            for _ in range(Graph.REAL_STEPS):
                cohort.train_steps(1)
        errors: dict[str, float] = {}  # the least of each, over the batches
        noise: dict[str, float] = {}  # and the most
        for seed in range(BATCHES):
            batch = Reference(self._model, self._member, self._data, seed) if seed else self
            errors = {name: min(error, errors.get(name, error)) for name, error in batch._try(cohort).items()}
            if max(errors.values()) > TOLERANCE:
                noise = {name: max(error, noise.get(name, 0)) for name, error in batch._noise(engine.rounding).items()}
            wrong = [name for name, error in errors.items() if error > TOLERANCE + NOISE_FACTOR * noise.get(name, 0)]
            if not wrong:
                return
        worst = max(wrong, key=errors.__getitem__)
        size = f"by {errors[worst]:.0%}" if math.isfinite(errors[worst]) else "and is not finite"
        raise Mismatch(f"after one step, {worst} differs from the plain module's {size}")

    def _try(self, cohort: Cohort) -> dict[str, float]:
        step = self._take_step(cohort, self._start)
        _fill(cohort, self._member, self._step.state)
        return self._errors(step, _predict(cohort))

    def _plain(self) -> Cohort:
        engine = self._model.plain_engine()(self._model, self._member.params, self._data.schema, 1, self._data.device)
        return Cohort(self._model, self._member, self._data, 1, engine)

    def _take_step(self, cohort: Cohort, start: State) -> _Step:
        _fill(cohort, self._member, start)
        if cohort.taped:
            _record(cohort)
        return _Step(cohort.train_steps(1)[-1].cpu(), cohort.engine.state(cohort.slots - 1))

    def _noise(self, rounding: float) -> dict[str, float]:
        """The errors of the plain module itself, when each of its weights is off by about that share."""
        generator = torch.Generator().manual_seed(0)
        shifts = {
            name: rounding * tensor * torch.randn(tensor.shape, generator=generator)
            for name, tensor in self._start.items()
            if tensor.is_floating_point()
        }

        def shifted(state: State, sign: int) -> State:
            return state | {name: state[name] + sign * shift for name, shift in shifts.items()}

        step = self._take_step(self._plain(), shifted(self._start, 1))
        errors = self._errors(replace(step, state=shifted(step.state, -1)), self._outputs)
        # Which gradients a changed winner reaches is luck, so each is allowed at least the mean.
        usual = fmean([error for name, error in errors.items() if name.startswith(GRADIENT)] or [0])
        return {name: max(error, usual) if name.startswith(GRADIENT) else error for name, error in errors.items()}

    @cached_property
    def _moves(self) -> dict[str, float]:
        """How far the step moves each tensor that can be compared. After one step, a velocity is a gradient.

        AdamW's first step is the gradient's sign, which blows up noise, so its gradients stand in for its weights.
        """
        state, squares = self._step.state, f"{OPTIMIZER}square/"
        moves = {
            name: _norm(tensor.double() - self._start.get(name, torch.zeros(())).double())
            for name, tensor in state.items()
            if squares + name not in state and not name.startswith(squares)
        }
        moves = {name: move for name, move in moves.items() if math.isfinite(move)}
        for gradients in (True, False):
            sizes = {name: state[name].numel() for name in moves if name.startswith(OPTIMIZER) == gradients}
            usual = math.hypot(*(moves[name] for name in sizes)) / math.sqrt(sum(sizes.values()) or 1)
            for name, size in sizes.items():
                resolution = 1e-4 * _norm(state[name])  # float32 cannot hold a smaller move to the tolerance
                moves[name] = max(moves[name], SMALL_MOVE * usual * math.sqrt(size), resolution)
        return moves

    def _errors(self, step: _Step, outputs: Tensor) -> dict[str, float]:
        pairs = {
            "the loss": (step.loss, self._step.loss, _norm(self._step.loss)),
            "the output": (outputs, self._outputs, _norm(self._outputs)),
        }
        for name, move in self._moves.items():
            if name in step.state or not name.startswith(OPTIMIZER):  # an engine may keep other moments
                pairs[name.replace(f"{OPTIMIZER}velocity/", GRADIENT)] = step.state[name], self._step.state[name], move
        return {
            name: _norm(actual.double() - expected.double()) / max(scale, 1e-30) if math.isfinite(scale) else 0
            for name, (actual, expected, scale) in pairs.items()
        }


def _fill(cohort: Cohort, member: Member, state: State) -> None:
    """The member takes the last slot, behind neighbours with other seeds."""
    for slot in list(cohort.members):
        cohort.remove(slot)
    for offset in reversed(range(cohort.slots)):
        cohort.add(replace(member, seed=member.seed + offset), state)


def _record(cohort: Cohort) -> None:
    """Has it record its tape on another epoch's rows and masks, and leaves its members as they were."""
    memory = cohort.engine.memory()
    assert memory
    with memory.restored():
        cohort.epochs = dict.fromkeys(cohort.epochs, 1)
        for _ in range(Tape.REAL_STEPS):
            cohort.train_steps(1)
        cohort.epochs = dict.fromkeys(cohort.epochs, 0)


def _predict(cohort: Cohort) -> Tensor:
    rows = cohort.subset(0).train[:PREDICTED_ROWS].repeat(cohort.slots, 1)
    return cohort.evaluate(cohort.engine.predict, rows)[-1].float().cpu()


def _norm(tensor: Tensor) -> float:
    """Infinite for a tensor that holds a NaN."""
    return tensor.double().norm().nan_to_num(math.inf, math.inf).item()
