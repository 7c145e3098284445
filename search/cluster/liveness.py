"""The driver's side of its workers' watchdogs: it ends a worker that has gone silent, and finds out why one died."""

import pickle
from contextlib import suppress
from dataclasses import dataclass, replace

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from paceline.search.worker.messages import Pulse
from paceline.search.worker.watchdog import REPEATED, Death, post_mortem


@dataclass
class _Heard:
    pulse: Pulse
    silence: float = 0.0  # seconds
    ended: bool = False


class Liveness:
    def __init__(self, stall: float) -> None:
        self._limit = REPEATED * stall
        self._heard: dict[str, _Heard] = {}  # by actor
        self._dead: set[str] = set()

    def hear(self, pulse: Pulse) -> None:
        if pulse.worker not in self._dead:
            self._heard[pulse.worker.partition("/")[0]] = _Heard(pulse)

    def tick(self, seconds: float) -> None:
        for heard in list(self._heard.values()):
            heard.silence += seconds
            if heard.silence > self._limit and not heard.ended:
                heard.ended = True
                ray.kill(pickle.loads(heard.pulse.actor))

    def death(self, actor: str) -> tuple[Death, str | None]:
        """With it, the cause if the worker was ended from here."""
        if not (heard := self._heard.pop(actor, None)):
            return Death(), None
        pulse = heard.pulse
        self._dead.add(pulse.worker)
        death = Death(pulse.keys)  # all that is known if its node has gone too
        if pulse.node == ray.get_runtime_context().get_node_id():
            death = post_mortem(pulse.record)
        else:
            task = ray.remote(num_cpus=0, max_retries=0)(post_mortem)
            with suppress(RayError):
                there = NodeAffinitySchedulingStrategy(pulse.node, soft=False)
                death = ray.get(task.options(scheduling_strategy=there).remote(pulse.record), timeout=10)
        if heard.ended:
            return death, f"it was silent for {self._limit:.0f} seconds"
        # A thread that was held up for a while, and went on, has no part in a later death.
        return (replace(death, fault=None) if "GIL" in (death.fault or "") else death), None
