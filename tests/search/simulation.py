"""Drives the real coordinator and storage with made-up learning curves, in place of Ray and training."""

import math

from paceline.models import checksums, registry
from paceline.models.errors import Unbuildable
from paceline.search.results.summary import summarise
from paceline.search.spec.space import Space
from paceline.search.spec.study_spec import parse_spec
from paceline.search.stages.coordinator import Coordinator
from paceline.search.studies import Studies
from paceline.search.worker.curves import plain
from paceline.search.worker.messages import Report, Request

EPOCHS = 9


def spec_of(params=None, **changes):
    searched = {"eta": {"low": 1e-3, "high": 1, "log": True}, "p_s": {"low": 0, "high": 1}}
    base = {"name": "sim", "data": "digits", "budget": {"trials": 20}, "confirm": "none", "pruner": "asha", "grace": 1}
    return parse_spec(base | {"params": {"epochs": EPOCHS} | (params or searched)} | changes)


def bowl(assignment, epoch):
    """Best at eta = 0.03 and p_s = 0.3."""
    values = assignment.values
    loss = math.log10(values.get("eta", 0.03) / 0.03) ** 2 + (values.get("p_s", 0.3) - 0.3) ** 2 + 1 / epoch
    return {"train_loss": loss, "val_loss": loss, "val_error": loss / 100, "parameters": 100 * values.get("width", 1)}


class Simulation:
    def __init__(self, spec, curve=bowl, slots=4, **algorithms):
        self.study, self.curve, self.slots = Studies().admit(spec), curve, slots
        self.coordinator = Coordinator(self.study, Space(spec, registry.find(spec.model)), **algorithms)
        self.coordinator.advance()
        self.held, self.given = {}, []

    def step(self):
        """One epoch of everything held, which takes a second, and one exchange."""
        reports = []
        for key, (assignment, epoch) in self.held.items():
            self.held[key] = assignment, epoch + 1
            try:
                metrics = self.curve(assignment, epoch + 1)
            except RuntimeError as error:
                reports.append(Report(key, epoch, end="failed", reason=str(error)))
                continue
            except Unbuildable as error:
                reports.append(Report(key, epoch, end="skipped", reason=str(error)))
                continue
            last = "complete" if epoch + 1 == (assignment.until or assignment.values["epochs"]) else None
            if last and assignment.kind == "refit":
                (self.study.store / "refits").put(key, checksums.dumps({}))
            heads = metrics.pop("heads", {})
            metrics = metrics if epoch + 1 in assignment.averaged else plain(metrics)
            end = "diverged" if math.isnan(metrics["val_loss"]) else last
            reports.append(Report(key, epoch, [metrics], end, pace=1.0, heads=heads))
        self.coordinator.clock.elapsed += bool(reports)
        try:
            reply = self.coordinator.exchange(
                Request("w", list(self.held), self.slots, reports, len(reports), slots=self.slots)
            )
        finally:
            self.coordinator.save()
        for key in reply.stop:
            del self.held[key]
        self.held |= {assignment.key: (assignment, 0) for assignment in reply.assignments}
        self.given += reply.assignments

    def run(self, steps=None):
        for _ in range(steps or 2000):
            if self.coordinator.done:
                break
            self.step()
        assert steps or self.coordinator.done
        return self

    @property
    def trials(self):
        return self.study.trials()

    @property
    def summary(self):
        return summarise(self.study).model_dump()
