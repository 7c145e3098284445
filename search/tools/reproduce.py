"""Trains a paper's own models, and sets its table beside ours."""

import math
import sys
import time
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch

from paceline.models import checksums, registry
from paceline.models.data import loading
from paceline.models.device import gpu_obstacle, prepare
from paceline.models.errors import InputError, nearest
from paceline.models.home import home
from paceline.models.params import MAX_EPOCHS
from paceline.models.predictor import Predictor
from paceline.models.training.heads import SOFTMAX
from paceline.search.errors import StudyFailed
from paceline.search.spec.study_spec import StudySpec
from paceline.search.storage.file_store import Store
from paceline.search.storage.record import MemberResult
from paceline.search.tools.papers import PAPERS, Claim
from paceline.search.worker.messages import Assignment
from paceline.search.worker.training import Training

PROGRESS_SECONDS = 30
MAX_SEEDS = 256
REFIT = "refit"  # the network with SVM heads, trained again with the validation images, at the C that they chose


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


@dataclass(frozen=True)
class Comparison:
    title: str
    hardware: str
    rows: tuple[Row, ...]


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
    spec = StudySpec(name=paper, model=table.model, data=table.data, scored_at="last")
    training = Training(spec, model, dataset, prepare(gpu), store)

    def values(claim: Claim) -> dict[str, Any]:
        plain = {"head": SOFTMAX} if with_svm and claim.network not in with_svm else {}
        return claim.settings | plain | ({"epochs": epochs} if epochs else {})

    def assignments(claim: Claim, refit: bool, names: Collection[str]) -> list[Assignment]:
        keys = [f"{claim.network}{'-refit' * refit}-{seed}" for seed in range(seeds)]
        kind: Any = "refit" if refit else "confirm"
        return [
            Assignment(key, kind, values(claim), seed, exports={f"{key}-{head}": head for head in names})
            for seed, key in enumerate(keys)
        ]

    # The validation rows are held out only if there is a C to choose. Then all networks do without them alike.
    work = {
        network: assignments(claims[0], not with_svm, model.heads(model.params(**values(claims[0]))))
        for network, claims in networks.items()
        if network in wanted
    }
    results = _train(training, store, work.values())
    entries = [
        (claim, _choose_head(claim, [results[member.key] for member in members]), members)
        for network, members in work.items()
        for claim in networks[network]
    ]
    if REFIT in wanted:
        chosen = {claim.name: head for claim, head, _ in entries if claim.network in with_svm}
        work = {network: assignments(networks[network][0], True, chosen.values()) for network in with_svm}
        results |= _train(training, store, work.values())
        entries += [
            (replace(claim, name=f"{claim.name}, refit on all {len(dataset.y):,}"), head, work[claim.network])
            for claim, head, _ in entries
            if claim.network in with_svm
        ]

    test, rows, ensembles = read_test(), [], []
    for claim, head, members in entries:
        files = [(store / "refits").get(f"{one.key}-{head}") for one in members if not results[one.key].diverged]
        params, states = model.params(**values(claim)), [state for file in files if (state := checksums.loads(file))]
        report = Predictor(model, params, dataset.schema, head, states).evaluate(test)
        figures = {name: report[name] for name in ("mean", "sd", "seeds")} | {"diverged": seeds - report["seeds"]}
        schedule = {"epochs": params.epochs, "full_epochs": claim.settings["epochs"]}
        rows.append(Row(claim.name, claim.error, **figures, **schedule, head=head))
        if report["seeds"] > 1:
            name = f"{claim.name}, ensemble"
            ensembles.append(replace(rows[-1], name=name, paper=None, mean=report["ensemble"], sd=None))
    store.clear()
    threads = torch.get_num_threads()
    hardware = torch.cuda.get_device_name() if gpu else f"CPU, {threads} thread{'s' * (threads > 1)}"
    return Comparison(table.title, hardware, (*rows, *ensembles))


def _train(training: Training, store: Store, networks: Iterable[list[Assignment]]) -> dict[str, MemberResult]:
    """All members at once, so that they share the device. Those that ended in an earlier run are not trained again."""
    members, results = {member.key: member for seeds in networks for member in seeds}, {}
    for key, member in members.items():
        if content := (store / "results").get(key):
            result = MemberResult.model_validate_json(content)
            if result.diverged or all(checksums.intact((store / "refits").get(file)) for file in member.exports):
                results[key] = result
    print(f"Preparing {len(members) - len(results)} networks", file=sys.stderr)  # pre-training can take minutes
    shown, notes = -math.inf, training.notes
    for report in training.finish([member for key, member in members.items() if key not in results]):
        if report.end == "failed":
            raise StudyFailed(f"{report.key} failed: {report.reason}")
        for note in sorted(training.notes - notes):
            print(f"Note: {note}.", file=sys.stderr)
        notes = training.notes
        if report.end:
            results[report.key] = report.result()
            (store / "results").put(report.key, results[report.key].model_dump_json().encode())
        if report.curve and (report.end or time.monotonic() - shown >= PROGRESS_SECONDS):
            done, epochs = report.start + len(report.curve), members[report.key].values["epochs"]
            print(f"{report.key}: epoch {done} of {epochs}, loss {report.curve[-1]['train_loss']:.4f}", file=sys.stderr)
            shown = time.monotonic()
    return results


def _choose_head(claim: Claim, results: list[MemberResult]) -> str:
    """An SVM gets the C with the lowest mean validation error over the seeds. A diverged seed has no say."""
    errors = [result.heads for result in results if result.heads and None not in result.heads.values()]
    names = [name for name in (errors[0] if errors else ()) if name.startswith(f"{claim.head}@")]
    return min(names, key=lambda name: round(sum(own[name] or 0 for own in errors), 9), default=SOFTMAX)
