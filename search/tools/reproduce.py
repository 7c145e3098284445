"""Trains a paper's own models, and sets its table beside ours."""

import hashlib
import math
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

import torch

from paceline.models import registry
from paceline.models.data import loading
from paceline.models.data.source import Source
from paceline.models.device import gpu_obstacle, prepare
from paceline.models.engine import State
from paceline.models.errors import InputError, nearest
from paceline.models.home import home
from paceline.models.params import MAX_EPOCHS
from paceline.models.predictor import Predictor
from paceline.models.training import heads
from paceline.models.training.cohort import Cohort, Member, diverged
from paceline.models.training.selection import Selector
from paceline.models.training.subsets import DeviceData, Rows
from paceline.search.storage.file_store import Store
from paceline.search.worker import checkpoints

CHECKPOINT_SECONDS = 30
MAX_SEEDS = 256
REFIT = "refit"  # the network with SVM heads, trained again with the validation images, at the C that they chose


@dataclass(frozen=True)
class Claim:
    """A row of a paper's table. Several rows can be heads of one network."""

    name: str
    network: str
    error: float | None  # None where the paper gives no figure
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
        Claim("ResNet", "resnet", errors[0], baseline | {"p_s": 0}),
        Claim("S-ResNet", "sresnet", errors[1], baseline),
        Claim("Maxout + elastic net", "maxout", None, settings),
        Claim("Maxout + elastic net + SVM", "maxout", errors[2], settings, "svm"),
        Claim("Maxout + elastic net + standardised SVM", "maxout", errors[3], settings, "standardised_svm"),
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
    Claim("Back-propagation", "backprop", 0.0168, {"fine_tuning": "backprop", "eta": 0.2, "epochs": 10}),
    Claim("Dropout", "dropout", 0.0157, {"fine_tuning": "dropout", "eta": 0.2, "epochs": 20}),
    Claim("No-Prop", "noprop", 0.0959, {"fine_tuning": "noprop", "hidden2": 2000, "eta": 0.5, "epochs": 4}),
)
PAPERS = {
    "usps": Paper("Maxout S-ResNet on USPS (Oyedotun et al., table 1)", "sresnet", "usps", _USPS),
    "mnist": Paper("Maxout S-ResNet on MNIST (Oyedotun et al., table 2)", "sresnet", "mnist", _MNIST),
    "mnist-dbn": Paper("DBN-DNN on MNIST (Afzal et al., table 1)", "dbn", "mnist", _DBN),
}


@dataclass(frozen=True)
class Row:
    name: str
    paper: float | None  # test errors are fractions
    mean: float
    sd: float | None  # None for one seed, and for an ensemble
    seeds: int
    diverged: int  # further seeds, which have no error to report
    epochs: int
    full_epochs: int
    head: str

    def cells(self) -> tuple[str, ...]:
        return (
            self.name,
            "" if self.paper is None else f"{100 * self.paper:.2f}",
            f"{100 * self.mean:.2f}" + ("" if self.sd is None else f" ± {100 * self.sd:.2f}"),
            f"{self.seeds}" + (f" (and {self.diverged} diverged)" if self.diverged else ""),
            f"{self.epochs}" + (f" (shortened from {self.full_epochs})" if self.epochs < self.full_epochs else ""),
            self.head.partition("@")[2],
        )


@dataclass(frozen=True)
class Comparison:
    title: str
    hardware: str
    rows: tuple[Row, ...]

    def render(self) -> str:
        lines = [("Test error, %", "Paper", "Ours", "Seeds", "Epochs", "SVM's C"), *(row.cells() for row in self.rows)]
        columns = [column for column in zip(*lines, strict=True) if any(column[1:])]
        padded = [[cell.ljust(max(map(len, column))) for cell in column] for column in columns]
        body = ["  ".join(line).rstrip() for line in zip(*padded, strict=True)]
        return "\n".join([self.title, "", *body, "", f"Hardware: {self.hardware}"])


def reproduce(
    paper: str, seeds: int | None = None, epochs: int | None = None, only: Collection[str] = ()
) -> Comparison:
    """By default every network, for the full schedule, with 8 seeds on a GPU and 1 on a CPU.

    An interrupted run goes on where it was.
    """
    if paper not in PAPERS:
        raise InputError(f"unknown paper {paper!r}; {nearest(paper, PAPERS)}")
    for name, value, most in (("seeds", seeds, MAX_SEEDS), ("epochs", epochs, MAX_EPOCHS)):
        if value is not None and not 1 <= value <= most:
            raise InputError(f"{name}: must be from 1 to {most}, got {value}")
    table, gpu = PAPERS[paper], not gpu_obstacle()
    networks: dict[str, list[Claim]] = defaultdict(list)
    for claim in table.claims:
        networks[claim.network].append(claim)
    with_svm = {claim.network for claim in table.claims if claim.head}
    known = [*networks, REFIT] if with_svm else [*networks]
    for name in only:
        if name not in known:
            raise InputError(f"only: {paper} has no network {name!r}; {nearest(name, known)}")
    wanted = set(only or known) | (with_svm if REFIT in only else set())
    seeds = seeds or (8 if gpu else 1)
    model, (dataset, read_test) = registry.find(table.model), loading.load(table.data)
    run = "-".join([paper, *sorted(only), str(seeds), str(epochs or "full"), dataset.fingerprint[:12]])
    store = Store(str(home() / "reproduce")) / run
    selector = Selector(model, DeviceData(dataset, model.scaling, prepare(gpu), store))

    predictors: list[tuple[Claim, Predictor]] = []
    for network, claims in networks.items():
        if network not in wanted:
            continue
        params = model.params(**claims[0].settings | ({"epochs": epochs} if epochs else {}))
        # The validation rows are held out only if there is a C to choose. Then all networks do without them alike.
        members = [Member(params, seed, Rows(refit=not with_svm)) for seed in range(seeds)]
        print(f"{claims[0].name}: preparing", file=sys.stderr)  # pre-training can take minutes
        for note in selector.select(members[0]).notes:
            print(f"Note: {note}.", file=sys.stderr)
        chosen = _choose_heads(claims, selector, members, store)
        predictors += zip(claims, _predictors(claims[0].name, chosen, selector, members, store), strict=True)
        if network in with_svm and REFIT in wanted:
            members = [replace(member, rows=Rows(refit=True)) for member in members]
            claims = [replace(claim, name=f"{claim.name}, refit on all {len(dataset.y):,}") for claim in claims]
            predictors += zip(claims, _predictors(claims[0].name, chosen, selector, members, store), strict=True)

    test, rows, ensembles = read_test(), [], []
    for claim, predictor in predictors:
        report = predictor.evaluate(test)
        figures = {name: report[name] for name in ("mean", "sd", "seeds", "diverged")}
        schedule = {"epochs": predictor.params.epochs, "full_epochs": claim.settings["epochs"]}
        rows.append(Row(claim.name, claim.error, **figures, **schedule, head=predictor.head))
        if report["seeds"] > 1:
            name = f"{claim.name}, ensemble"
            ensembles.append(replace(rows[-1], name=name, paper=None, mean=report["ensemble"], sd=None))
    store.clear()
    threads = torch.get_num_threads()
    hardware = torch.cuda.get_device_name() if gpu else f"CPU, {threads} thread{'s' * (threads > 1)}"
    return Comparison(table.title, hardware, (*rows, *ensembles))


def _groups(selector: Selector, members: list[Member]) -> list[list[Member]]:
    """The members that train together. One cohort is on the device at a time."""
    slots = selector.select(members[0]).option.slots()
    return [members[first : first + slots] for first in range(0, len(members), slots)]


def _choose_heads(claims: list[Claim], selector: Selector, members: list[Member], store: Store) -> list[str]:
    """One for each claim about a network. An SVM gets the C with the lowest mean validation error over the seeds."""
    if not any(claim.head for claim in claims):
        return [heads.SOFTMAX] * len(claims)
    svms = tuple(name for name in selector.model.heads(members[0].params) if name != heads.SOFTMAX)
    scores: list[dict[str, float]] = []
    for group in _groups(selector, members):
        scores += heads.score_heads(_train(claims[0].name, selector, group, store), [*range(len(group))], svms)
    scores = [score for score in scores if max(score.values()) <= 1]  # a diverged seed has no say
    return [
        min(
            (name for name in svms if name.startswith(f"{claim.head}@")),
            key=lambda name: round(sum(score[name] for score in scores), 9),
            default=heads.SOFTMAX,
        )
        for claim in claims
    ]


def _predictors(
    label: str, chosen: list[str], selector: Selector, members: list[Member], store: Store
) -> list[Predictor]:
    """One for each head. Members that were trained to choose the heads come back from their checkpoints."""
    exported: dict[str, list[State]] = {head: [] for head in chosen}
    for group in _groups(selector, members):
        cohort = _train(label, selector, group, store)
        for head, states in exported.items():
            states += heads.export_members(cohort, list(cohort.members), head)
        del cohort
    return [Predictor(selector.model, members[0].params, selector.data.schema, head, exported[head]) for head in chosen]


def _train(label: str, selector: Selector, members: list[Member], store: Store) -> Cohort:
    """Those members at their last epoch, going on from their checkpoint if there is one."""
    name, epochs = hashlib.sha256(repr(members).encode()).hexdigest()[:16], members[0].params.epochs
    states, curve = checkpoints.unpack(store.get(name))
    cohort, done = selector.cohort(members[0], len(members)), len(curve)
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
