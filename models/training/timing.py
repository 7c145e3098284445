"""Times a network's training on this device, in about a second."""

import math
import time
from collections.abc import Callable
from dataclasses import replace

import torch

from paceline.models.engines.graphs import Graph
from paceline.models.tape import Tape
from paceline.models.training import heads
from paceline.models.training.cohort import EVALUATION_ROWS, Cohort, Member

MAX_HEAD_SECONDS = 1.0  # of a pass over the training rows, past which fitting the heads is not tried but estimated
HEAD_PASSES = 4  # about as long as that many passes


def fill(cohort: Cohort, like: Member) -> Cohort:
    """Puts untrained members in every slot, and takes the steps that compile the kernels and record the step."""
    for seed in range(cohort.slots):
        cohort.add(replace(like, seed=seed), cohort.model.random_state(like.params, seed, cohort.data.schema))
    for _ in range(Graph.REAL_STEPS if cohort.graphed else Tape.REAL_STEPS if cohort.taped else 1):
        cohort.train_steps(1)
    return cohort


def step_seconds(cohort: Cohort, seconds: float) -> float:
    """For a step of the whole cohort, from an epoch of them or about `seconds`, whichever is shorter."""
    cohort.plan_epoch()
    start, steps = time.perf_counter(), 0
    while steps < cohort.steps and (not steps or time.perf_counter() - start < seconds):
        cohort.take_step()
        steps += 1
    if cohort.data.device.type == "cuda":
        torch.cuda.synchronize()
    return (time.perf_counter() - start) / steps


def epoch_seconds(cohort: Cohort, seconds: float) -> float:
    """For an epoch of the whole cohort, validation included."""
    training = step_seconds(cohort, seconds / 2) * cohort.steps
    if training < seconds / 2:
        return _timed(cohort.train_epoch, seconds / 2)
    return training + _pass_seconds(cohort, len(cohort.subset(0).validation))


def head_seconds(cohort: Cohort) -> float:
    """For choosing among the heads of the whole cohort's members."""
    names = cohort.model.heads(cohort.members[0].params)
    if len(names) == 1 or cohort.data.schema.task != "classification":
        return 0
    if (one_pass := _pass_seconds(cohort, len(cohort.subset(0).train))) > MAX_HEAD_SECONDS:
        return HEAD_PASSES * one_pass
    return _timed(lambda: heads.score_heads(cohort, list(cohort.members), names), 0)


def _pass_seconds(cohort: Cohort, rows: int) -> float:
    chunk = cohort.subset(0).train[: EVALUATION_ROWS[cohort.data.device.type]].repeat(cohort.slots, 1)
    with torch.no_grad():
        return _timed(lambda: cohort.evaluate(cohort.engine.predict, chunk).cpu(), 0) * rows / chunk.shape[1]


def _timed(work: Callable[[], object], seconds: float) -> float:
    """The mean over as many calls as fill `seconds`, and at least one."""
    start, calls, elapsed = time.perf_counter(), 0, -math.inf
    while elapsed < seconds:
        work()
        calls, elapsed = calls + 1, time.perf_counter() - start
    return elapsed / calls
