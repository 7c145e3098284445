"""The stages after the search: the leaders again over fresh seeds, the choice of an ensemble, then the refit.

Only validation scores are known here. Each member's result is stored as it arrives, so neither a resumed nor an
extended study trains it again.
"""

import zlib
from abc import ABC, abstractmethod
from collections import Counter
from dataclasses import replace

from paceline.models.checksums import intact
from paceline.search.errors import StudyFailed
from paceline.search.spec.space import Space
from paceline.search.stages import standings
from paceline.search.stages.clock import FIRST_SEEDS, Clock
from paceline.search.stages.searching import derive_seed
from paceline.search.storage.record import MEMBER, Ensemble, MemberResult, Selection, finite
from paceline.search.storage.trials import Trial, ranked
from paceline.search.studies import Study
from paceline.search.worker.messages import OUTPUTS, Assignment, Report

CANDIDATES = 24  # the best trials, among which an ensemble is picked


class Members(ABC):
    """A stage that trains networks in rounds. `possible` lists all that it might ask for."""

    phase: str
    _mishap = "see their output in the store"  # why a training function last gave no score

    def __init__(self, study: Study, space: Space, clock: Clock, possible: list[Assignment]) -> None:
        self._study, self._space, self._clock = study, space, clock
        self.possible = {assignment.key: assignment for assignment in possible}
        stored = study.record().members
        self.results = {
            key: stored[key] for key in self.possible if key in stored and self._is_usable(key, stored[key])
        }
        self._waiting = self._next_round()
        self._progress = dict.fromkeys(self._waiting, 0)  # of the members of this round that have yet to end
        self._curves: dict[str, list[dict[str, float]]] = {}

    @abstractmethod
    def _next_round(self) -> list[str]:
        """The keys of the members to train now. With none, the stage is done."""

    def _is_usable(self, key: str, result: MemberResult) -> bool:
        return True

    @property
    def backlog(self) -> int:
        return len(self._waiting)

    @property
    def done(self) -> bool:
        return not self._progress

    def next(self) -> Assignment:
        return self.possible[self._waiting.pop(0)]

    def release(self, key: str) -> None:
        self._waiting.append(key)

    def report(self, report: Report) -> bool:
        key, curve = report.key, self._curves.setdefault(report.key, [])
        curve[report.start :] = report.curve
        self._progress[key] = len(curve)
        if self._space.spec.train and report.end not in (None, "complete"):  # as with a network that diverges
            report, self._mishap = replace(report, end="diverged"), f"{key}: {report.reason or report.end}"
        if report.end == "failed":
            raise StudyFailed(f"{key} failed: {report.reason}")
        if report.end:
            kept = curve if self.phase == "confirm" and self._space.spec.scored_at == "best" else []
            rows = [{name: finite(value) for name, value in row.items()} for row in kept]
            self.results[key] = report.result().model_copy(update={"curve": rows})
            self._study.set(MEMBER + key, self.results[key])
            del self._progress[key], self._curves[key]
            if not self._progress:
                self._waiting = self._next_round()
                self._progress = dict.fromkeys(self._waiting, 0)
        return report.end is not None

    def running(self) -> dict[int, tuple[int, float | None]]:
        return {}

    def epochs_left(self, rate: float) -> float:
        left = ((self.possible[key].until or self._space.epochs) - done for key, done in self._progress.items())
        return sum(max(epochs, 0) for epochs in left)


class Race(Members):
    """Gives the leaders more seeds for as long as they cannot be told apart.

    The search's own seeds are left out: a leader's score there holds the luck that made it lead.
    """

    phase = "confirm"

    def __init__(self, study: Study, space: Space, clock: Clock, trials: list[Trial]) -> None:
        self._trials, seeds = trials, _seeds(space, "confirm")
        self._keys = {trial.number: [f"confirm-{trial.number}-{n}" for n in range(len(seeds))] for trial in trials}
        possible = [
            Assignment(key, "confirm", space.spec.values(trial.params), seed, averaged=_worth_averaging(space, trial))
            for trial in trials
            for key, seed in zip(self._keys[trial.number], seeds, strict=True)
        ]
        super().__init__(study, space, clock, possible)

    def choice(self) -> tuple[Trial, Selection]:
        if not (table := self._standings()):
            if self._space.spec.train:
                raise StudyFailed(f"no leading trial gave a score under any fresh seed; {self._mishap}")
            raise StudyFailed("every leading trial diverged under every fresh seed; lower the range of eta")
        return table[0].trial, standings.select(self._space, table)

    def seeds_of(self, trial: Trial) -> list[str]:
        return [key for key in self._keys[trial.number] if key in self.results]

    def _standings(self) -> list[standings.Standing]:
        results = [[self.results[key] for key in self.seeds_of(trial)] for trial in self._trials]
        return standings.rank(self._space.spec, list(zip(self._trials, results, strict=True)))

    def _next_round(self) -> list[str]:
        confirm, refits = self._space.spec.confirm, self._space.spec.refits
        assert confirm

        def lacking(trials: list[Trial], seeds: int) -> list[str]:
            return [key for trial in trials for key in self._keys[trial.number][:seeds] if key not in self.results]

        if not confirm.racing:
            return lacking(self._trials, confirm.seeds)
        if not self.results:  # the first round shrinks until it leaves time for over half of the refit
            sizes = [(top, FIRST_SEEDS) for top in range(max(len(self._trials), 2), 1, -1)]
            rounds = (lacking(self._trials[:top], seeds) for top, seeds in [*sizes, (2, 1)])
            fitting = (
                keys for keys in rounds if self._clock.affords(self.phase, len(keys), refits and refits // 2 + 1)
            )
            return next(fitting, lacking(self._trials[: self._clock.width], 1))
        table = self._standings()
        close, seeds = standings.contenders(table), FIRST_SEEDS
        keys = lacking(self._trials, seeds)
        while not keys and len(close) != 1 and seeds < confirm.seeds:
            seeds = 2 * seeds - 1
            keys = lacking(close or self._trials, seeds)
        if keys and table and not self._clock.affords(self.phase, len(keys), refits):
            self._clock.cut(self.phase)
            return []
        return keys


class Blend(Members):
    """Has a worker pick an ensemble of trials, and compare it with the winner's `seeds`."""

    phase = "confirm"

    def __init__(self, study: Study, space: Space, clock: Clock, seeds: list[str]) -> None:
        confirm, store = space.spec.confirm, study.store / OUTPUTS
        assert confirm
        kept = set(store.names())
        keys = [key for trial in ranked(study.trials(), space.spec) if (key := f"trial-{trial.number}") in kept]
        for key in keys[CANDIDATES:]:  # more trials can only push them further down
            store.delete(key)
        values = {"trials": keys[:CANDIDATES], "seeds": seeds, "size": confirm.seeds}
        work = Assignment(f"ensemble-{_digest(values)}", "ensemble", values, 0, until=1)
        super().__init__(study, space, clock, [work] if len(keys) > 1 and len(seeds) > 1 else [])

    def _next_round(self) -> list[str]:
        return [key for key in self.possible if key not in self.results]

    def ensemble(self) -> Ensemble | None:
        for result in self.results.values():
            if len(set(numbers := [int(key.removeprefix("trial-")) for key in result.picks])) > 1:
                scores = {"value": result.metrics["trials"], "seeds_value": result.metrics["seeds"]}
                return Ensemble.model_validate({"trials": numbers} | scores)
        return None


class Refit(Members):
    """Trains the model's members on the training and the validation rows. `model` names their folder."""

    phase = "refit"

    def __init__(self, study: Study, space: Space, clock: Clock, winner: Trial, selection: Selection) -> None:
        recipes = [(winner, selection.epoch, selection.averaged)] * len(seeds := _seeds(space, "refit"))
        self.model = f"model-{winner.number}"
        if ensemble := selection.ensemble:
            trials = study.trials()
            recipes = [(trials[number], trials[number].best_epoch, False) for number in ensemble.trials]
            self.model += f"-{_digest(ensemble.trials)}"
        possible = []
        for index, (seed, (trial, epoch, mean)) in enumerate(zip(seeds, recipes, strict=True)):
            # More seeds in an extended study may change how the same trial is refitted. Release 0.1.0 had one way.
            variant = f"-{_digest((selection.head, epoch, mean))}" * (study.record().format > 1)
            key, averaged = f"refit-{trial.number}{variant}-{index}", frozenset([epoch] if mean and epoch else [])
            values, exports = space.spec.values(trial.params), {key: selection.head}
            possible.append(Assignment(key, "refit", values, seed, averaged=averaged, until=epoch, exports=exports))
        super().__init__(study, space, clock, possible)

    def members(self) -> list[Assignment]:
        """Those that were trained, and did not diverge."""
        return [one for key, one in self.possible.items() if key in self.results and not self.results[key].diverged]

    def _is_usable(self, key: str, result: MemberResult) -> bool:
        """One whose weights are damaged trains again."""
        return result.diverged or intact((self._study.store / "refits").get(key))

    def _next_round(self) -> list[str]:
        lacking = [key for key in self.possible if key not in self.results]
        count = next((n for n in range(len(lacking), 0, -1) if self._clock.affords(self.phase, n)), 0)
        if count < len(lacking):
            self._clock.cut(self.phase)
        if all(end.diverged for end in self.results.values()):  # however late it is, the study needs a model
            count = max(count, self._clock.width)
        return lacking[:count]


def leaders(study: Study, space: Space) -> list[Trial]:
    trials = study.trials()
    if best := ranked(trials, space.spec):
        if not study.record().allows_repeats:  # `enqueue` can repeat settings
            firsts = {repr(sorted(trial.params.items())): trial.number for trial in reversed(best)}
            best = [trial for trial in best if firsts[repr(sorted(trial.params.items()))] == trial.number]
        return best[: space.spec.confirm.top if space.spec.confirm else 1]
    counts = Counter(trial.state for trial in trials)
    if counts["complete"] or not all(trial.feasible or trial.state != "pruned" for trial in trials):
        raise StudyFailed("no complete trial meets the constraints")
    tally = ", ".join(f"{count} {state}" for state, count in counts.items())
    cause = next((f". Trial {trial.number}: {trial.reason}" for trial in trials if trial.reason), "")
    raise StudyFailed(f"no trial completed ({tally or 'none started'}){cause}")


def _worth_averaging(space: Space, trial: Trial) -> frozenset[int]:
    """Epochs at and after the trial's best one, where its mean weights are likeliest to do better."""
    epochs, best = space.epochs_of(trial.params), trial.best_epoch
    return frozenset(min(round(factor * best), epochs) for factor in (1, 1.5, 2)) if best else frozenset()


def _digest(value: object) -> str:
    return f"{zlib.crc32(repr(value).encode()):08x}"


def _seeds(space: Space, purpose: str) -> list[int]:
    assert space.spec.confirm
    return [derive_seed(space.spec.seed, f"{purpose}/{index}") for index in range(space.spec.confirm.seeds)]
