"""What `run` returns."""

import tempfile
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import optuna

from paceline.models.errors import InputError
from paceline.search.results.summary import Summary, summarise
from paceline.search.storage.mlflow_paths import follow_home
from paceline.search.studies import Studies, Study

if TYPE_CHECKING:
    import pandas as pd

    from paceline.models.predictor import Predictor


@dataclass(frozen=True)
class Result:
    details: Summary
    _stored: Study = field(repr=False)

    @cached_property
    def summary(self) -> dict[str, Any]:
        """`details` as plain values: what `paceline show --json` prints."""
        return self.details.model_dump()

    @property
    def state(self) -> str:
        return self.details.state

    @property
    def best(self) -> dict[str, Any] | None:
        return self.summary["best"]

    @cached_property
    def study(self) -> optuna.Study:
        return self._stored.optuna()

    @cached_property
    def trials(self) -> pd.DataFrame:
        """A row for each trial: its state, value, epochs, seed, user attributes, searched parameters and metrics."""
        import pandas as pd

        names = ("number", "state", "value", "epochs", "seed", "origin", "reason")
        rows = [
            trial.attrs | trial.params | trial.metrics | {name: getattr(trial, name) for name in names}
            for trial in self._stored.trials()
        ]
        frame = pd.DataFrame(rows, columns=None if rows else list(names))
        return frame[[*names, *frame.columns.difference(list(names), sort=False)]]

    @cached_property
    def model(self) -> Predictor:
        """The winner. Its `predict` takes rows in the data's own units."""
        store = self._stored.model_store
        if store is None:
            why = "has `confirm: none`" if self._stored.spec.confirm is None else f"is {self.state}"
            if self._stored.spec.train:
                why = f"runs a function of yours. What trial N saved is in {self._stored.store.path}/trials/N"
            raise InputError(f"study {self._stored.name} has no model, because it {why}")
        from paceline.models.predictor import Predictor

        if not store.names():
            raise InputError(f"the model's files are not in {store.root}; is PACELINE_STORE set as it was for the run?")
        with tempfile.TemporaryDirectory(prefix="paceline-") as folder:
            store.download(Path(folder))
            return Predictor.load(Path(folder))


def load(name: str) -> Result:
    """A stored study, as it stands."""
    follow_home()
    study = Studies().get(name)
    return Result(summarise(study), study)
