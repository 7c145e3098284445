"""Trains a paper's own models, and sets its table beside ours."""

import hashlib
import math
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from paceline.models import heads, registry
from paceline.models.cohort import Cohort, Member, diverged
from paceline.models.data import loading
from paceline.models.data.source import Source
from paceline.models.engine import State
from paceline.models.errors import InputError, nearest
from paceline.models.home import home
from paceline.models.model import Model
from paceline.models.params import MAX_EPOCHS
from paceline.models.predictor import Predictor
from paceline.models.subsets import DeviceData, Rows
from paceline.search import checkpoints
from paceline.search.store import Store

CHECKPOINT_SECONDS = 30
MAX_SEEDS = 256


@dataclass(frozen=True)
class Claim:
    """A row of a paper's table. Rows with equal settings are heads of one network."""

    name: str
    error: float
    settings: dict[str, Any]
    head: str | None = None  # the kind of SVM, whose C is chosen on validation data


@dataclass(frozen=True)
class Paper:
    title: str
    model: str
    data: Source
    claims: tuple[Claim, ...]


def _sresnet_claims(errors: tuple[float, float, float, float], **settings: Any) -> tuple[Claim, ...]:
    settings |= {"depth": 54, "p_s": 0.8, "eta": 0.1, "momentum": 0.9, "schedule": "paper"}
    baseline = settings | {"activation": "relu", "lambda1": 0, "lambda2": 0}
    return (
        Claim("ResNet", errors[0], baseline | {"p_s": 0}),
        Claim("S-ResNet", errors[1], baseline),
        Claim("Maxout + elastic net + SVM", errors[2], settings, "svm"),
        Claim("Maxout + elastic net + standardised SVM", errors[3], settings, "standardised_svm"),
    )


_USPS = _sresnet_claims((0.0334, 0.0269, 0.0234, 0.0219), p_h=0.7, lambda1=1e-5, lambda2=1e-3, epochs=100, annealed=0.2)
_MNIST = _sresnet_claims(
    (0.0076, 0.0052, 0.0040, 0.0036),
    p_h=0.8,
    lambda1=1e-6,
    lambda2=1e-4,
    epochs=550,
    annealed=270 / 550,
    filter_size=5,
    dense=128,
)
# This paper gives the sizes and keep probabilities. The rest was settled on validation data.
_DBN = (
    Claim("Back-propagation", 0.0168, {"fine_tuning": "backprop", "eta": 0.2, "epochs": 10}),
    Claim("Dropout", 0.0157, {"fine_tuning": "dropout", "eta": 0.2, "epochs": 20}),
    Claim("No-Prop", 0.0959, {"fine_tuning": "noprop", "hidden2": 2000, "eta": 0.5, "epochs": 4}),
)
PAPERS = {
    "usps": Paper("Maxout S-ResNet on USPS (Oyedotun et al., table 1)", "sresnet", "usps", _USPS),
    "mnist": Paper("Maxout S-ResNet on MNIST (Oyedotun et al., table 2)", "sresnet", "mnist", _MNIST),
    "mnist-dbn": Paper("DBN-DNN on MNIST (Afzal et al., table 1)", "dbn", "mnist", _DBN),
}


@dataclass(frozen=True)
class Row:
    name: str
    paper: float  # test errors are fractions
    mean: float
    sd: float | None  # None for one seed
    seeds: int
    diverged: int  # further seeds, which have no error to report
    epochs: int
    full_epochs: int
    head: str

    def cells(self) -> tuple[str, ...]:
        return (
            self.name,
            f"{100 * self.paper:.2f}",
            f"{100 * self.mean:.2f}" + ("" if self.sd is None else f" ± {100 * self.sd:.2f}"),
            f"{self.seeds}" + (f" (and {self.diverged} diverged)" if self.diverged else ""),
            f"{self.epochs}" + (f" (shortened from {self.full_epochs})" if self.epochs < self.full_epochs else ""),
            self.head.partition("@")[2],
        )


@dataclass(frozen=True)
class Table:
    title: str
    hardware: str
    rows: tuple[Row, ...]

    def render(self) -> str:
        lines = [("Test error, %", "Paper", "Ours", "Seeds", "Epochs", "SVM's C"), *(row.cells() for row in self.rows)]
        columns = [column for column in zip(*lines, strict=True) if any(column[1:])]
        padded = [[cell.ljust(max(map(len, column))) for cell in column] for column in columns]
        body = ["  ".join(line).rstrip() for line in zip(*padded, strict=True)]
        return "\n".join([self.title, "", *body, "", f"Hardware: {self.hardware}"])


def reproduce(paper: str, seeds: int | None = None, epochs: int | None = None) -> Table:
    """By default 8 seeds on a GPU and 1 on a CPU, for the full schedule. An interrupted run goes on where it was."""
    if paper not in PAPERS:
        raise InputError(f"unknown paper {paper!r}; {nearest(paper, PAPERS)}")
    for name, value, most in (("seeds", seeds, MAX_SEEDS), ("epochs", epochs, MAX_EPOCHS)):
        if value is not None and not 1 <= value <= most:
            raise InputError(f"{name}: must be from 1 to {most}, got {value}")
    table, gpu = PAPERS[paper], torch.cuda.is_available()
    seeds = seeds or (8 if gpu else 1)
    model, (dataset, read_test) = registry.find(table.model), loading.load(table.data)
    store = Store(str(home() / "reproduce")) / f"{paper}-{seeds}-{epochs or 'full'}-{dataset.fingerprint[:12]}"
    data = DeviceData(dataset, model.scaling, torch.device("cuda" if gpu else "cpu"), store)
    # The validation rows are held out only if there is a C to choose. Then all networks do without them alike.
    rows = Rows(refit=not any(claim.head for claim in table.claims))

    networks = defaultdict(list)
    for claim in table.claims:
        networks[model.params(**claim.settings | ({"epochs": epochs} if epochs else {}))].append(claim)
    predictors: list[tuple[Claim, Predictor]] = []
    for params, claims in networks.items():
        members = [Member(params, seed, rows) for seed in range(seeds)]
        print(f"{claims[0].name}: preparing", file=sys.stderr)  # pre-training can take minutes
        predictors += zip(claims, _predictors(claims, model, members, data, store), strict=True)

    test, results = read_test(), []
    for claim, predictor in predictors:
        report = predictor.evaluate(test)
        figures = {name: report[name] for name in ("mean", "sd", "seeds", "diverged")}
        schedule = {"epochs": predictor.params.epochs, "full_epochs": claim.settings["epochs"]}
        results.append(Row(claim.name, claim.error, **figures, **schedule, head=predictor.head))
    store.clear()
    threads = torch.get_num_threads()
    hardware = torch.cuda.get_device_name() if gpu else f"CPU, {threads} thread{'s' * (threads > 1)}"
    return Table(table.title, hardware, tuple(results))


def _predictors(
    claims: list[Claim], model: Model[Any], members: list[Member], data: DeviceData, store: Store
) -> Iterator[Predictor]:
    """One for each claim about a network. An SVM gets the C with the lowest mean validation error over the seeds."""
    params, label = members[0].params, claims[0].name
    slots = model.slots(params, data.schema, data.device)
    groups = [members[first : first + slots] for first in range(0, len(members), slots)]
    svms = tuple(name for name in model.heads(params) if name != heads.SOFTMAX) if any(c.head for c in claims) else ()
    scores: list[dict[str, float]] = []
    for group in groups if svms else ():
        scores += heads.score_heads(_train(label, model, group, data, store), list(range(len(group))), svms)
    scores = [score for score in scores if max(score.values()) <= 1]  # a diverged seed has no say
    chosen = [
        min(
            (name for name in svms if name.startswith(f"{claim.head}@")),
            key=lambda name: round(sum(score[name] for score in scores), 9),
            default=heads.SOFTMAX,
        )
        for claim in claims
    ]
    exported: dict[str, list[State]] = {head: [] for head in chosen}
    for group in groups:  # one cohort is on the device at a time: those trained above come back from their checkpoints
        cohort = _train(label, model, group, data, store)
        for head, states in exported.items():
            states += heads.export_members(cohort, list(cohort.members), head)
        del cohort
    return (Predictor(model, params, data.schema, head, exported[head]) for head in chosen)


def _train(label: str, model: Model[Any], members: list[Member], data: DeviceData, store: Store) -> Cohort:
    """Those members at their last epoch, going on from their checkpoint if there is one."""
    name, epochs = hashlib.sha256(repr(members).encode()).hexdigest()[:16], members[0].params.epochs
    states, curve = checkpoints.unpack(store.get(name))
    cohort, done = Cohort(model, members[0], data, len(members)), len(curve)
    for slot, member in enumerate(members):
        cohort.add(member, states[slot] if done else None, done)
    saved_at = time.monotonic()
    for epoch in range(done + 1, epochs + 1):
        losses = [metrics["train_loss"] for metrics in cohort.train_epoch().values() if not diverged(metrics)]
        curve.append({"train_loss": (loss := statistics.fmean(losses or [math.nan]))})
        due = epoch == epochs or time.monotonic() - saved_at >= CHECKPOINT_SECONDS
        if due:
            store.put(name, checkpoints.pack([cohort.engine.state(slot) for slot in cohort.members], curve))
            saved_at = time.monotonic()
        if due or epoch == done + 1:
            print(f"{label}, from seed {members[0].seed}: epoch {epoch} of {epochs}, loss {loss:.4f}", file=sys.stderr)
    return cohort
