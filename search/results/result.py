"""What `run` returns."""

import tempfile
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import optuna

from paceline.models.errors import InputError
from paceline.search.results import notebook
from paceline.search.results.summary import Summary, summarise
from paceline.search.results.wording import findings
from paceline.search.storage.mlflow_paths import follow_home
from paceline.search.studies import Studies, Study

if TYPE_CHECKING:
    import pandas as pd
    import plotly.graph_objects as go

    from paceline.models.predictor import Predictor


@dataclass(frozen=True, repr=False)
class Result:
    details: Summary
    _stored: Study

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

    def plot(self, kind: str = "history") -> go.Figure:
        """A Plotly figure of one of `paceline.search.plots.KINDS`."""
        from paceline.search import plots

        if (drawn := plots.figure(self._stored, kind)) is None:
            raise InputError(f"study {self._stored.name} has nothing to show in a plot of {kind}")
        return drawn

    def files(self, trial: int, folder: str | Path) -> Path:
        """Copies what a training function saved in that trial, with its output, to the folder."""
        (target := Path(folder)).mkdir(parents=True, exist_ok=True)
        (self._stored.store / "trials" / str(trial)).download(target)
        return target

    def __repr__(self) -> str:
        return "\n".join(f"{heading:<11} {text}" for heading, text in findings(self.details))

    def _repr_html_(self) -> str:
        return notebook.summary_html(self.details)

    @cached_property
    def model(self) -> Predictor:
        """The winner. Its `predict` takes rows in the data's own units."""
        store = self._stored.model_store
        if store is None:
            why = "has `confirm: none`" if self._stored.spec.confirm is None else f"is {self.state}"
            if self._stored.spec.train:
                why = "runs a function of yours. `result.files(trial, folder)` gives what a trial saved"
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
