"""Runs a training function through the real coordinator, worker and process, in place of Ray."""

import textwrap
from contextlib import closing
from dataclasses import replace

from paceline.search.checks.own_problem import OwnProblem, locate
from paceline.search.results.result import Result
from paceline.search.results.summary import summarise
from paceline.search.spec.own_space import own_space
from paceline.search.spec.study_spec import parse_spec
from paceline.search.stages.coordinator import Coordinator
from paceline.search.studies import Studies
from paceline.search.worker.own.training import OwnTraining


def write(folder, source, name="script.py"):
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    (folder / name).write_text(textwrap.dedent(source))


def spec_of(trials=4, **changes):
    return parse_spec(
        {"name": "own", "train": "script.py:train", "budget": {"trials": trials}, "confirm": "none"} | changes
    )


def checked(folder, **changes):
    return OwnProblem.of(spec_of(**changes), folder, None)


class Local:
    """It leaves out the check before the search, which costs a process."""

    def __init__(self, folder, until=lambda coordinator: False, algorithms=(), **changes):
        spec = spec_of(**changes)
        self.study, function = Studies().admit(spec), replace(locate(spec.train, folder, None), stop=spec.stop)
        self.coordinator = coordinator = Coordinator(self.study, own_space(spec), *algorithms)
        self.questions = []
        with closing(OwnTraining(spec, function, self.study.store, False, 1)) as worker:
            try:
                while not (coordinator.done or until(coordinator)):
                    worker.train_epoch()
                    request = worker.request("w")
                    self.questions += [one.deeds.question for one in request.reports if one.deeds.question]
                    worker.apply(coordinator.exchange(request))
            finally:
                coordinator.release("w")
                coordinator.save()
        self.trials, self.frozen = self.study.trials(), self.study.optuna().trials
        self.states = [trial.state for trial in self.trials]

    @property
    def result(self):
        return Result(summarise(self.study), self.study)

    def files(self, number, kind="trials"):
        folder = self.study.store / kind / str(number)
        return {name: folder.get(name) for name in folder.names()}
