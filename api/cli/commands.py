"""The command line. Each command imports what it needs, so that `--help`, `list` and `show` start at once."""

import argparse
import atexit
import gc
import json
import logging
import os
import re
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING

from paceline.models.errors import InputError
from paceline.search.imports import collect_seldom

if TYPE_CHECKING:
    from paceline.models.predictor import Predictor
    from paceline.search.spec.study_spec import StudySpec
    from paceline.search.studies import Study

FAILED, BAD_INPUT, STOPPED = 1, 2, 130


def _json(value: object) -> str:
    from pydantic_core import to_jsonable_python

    return json.dumps(to_jsonable_python(value))


def _run(args: argparse.Namespace) -> int:
    from paceline.api.cli import report
    from paceline.models.registry import BUILT_IN
    from paceline.search.driver.running import catch_signals, run
    from paceline.search.spec.parsing import read_spec

    spec, folder = read_spec(args.study, args.set, args.label)
    if args.dry_run:
        return _dry_run(spec, folder, args.json)
    if spec.model in (*BUILT_IN, "auto"):  # a user's code may hold files that only the last collection flushes
        atexit.register(gc.freeze)  # saves half a second
    # Standard output is for the result alone, whatever Ray or a user's model prints.
    with catch_signals() as (stop, _), redirect_stdout(sys.stderr), report.live(spec.name):
        summary = run(spec, folder=folder, stop=stop).details
    print(_json(summary) if args.json else report.describe(summary), flush=True)
    if summary.state == "stopped":
        os._exit(STOPPED)  # without waiting for work that was cut short
    if summary.state == "failed" and args.json:
        print(f"paceline: {summary.reason}", file=sys.stderr)
    return FAILED if summary.state == "failed" else 0


def _dry_run(spec: StudySpec, folder: Path, as_json: bool) -> int:
    from paceline.api.cli import report
    from paceline.search.errors import StudyFailed
    from paceline.search.tools.dry_run import dry_run

    try:
        with redirect_stdout(sys.stderr):
            forecast = dry_run(spec, folder)
    except StudyFailed as error:
        print(f"paceline: {spec.name} could not run: {error}", file=sys.stderr)
        return FAILED
    print(_json(forecast) if as_json else report.forecast(forecast))
    return 0


def _doctor(args: argparse.Namespace) -> int:
    from paceline.api.cli import report
    from paceline.search.tools.doctor import diagnose

    with redirect_stdout(sys.stderr):
        diagnosis = diagnose()
    print(_json(diagnosis) if args.json else report.diagnosis(diagnosis))
    return 0 if diagnosis.ok else FAILED


def _list(args: argparse.Namespace) -> int:
    from paceline.api.cli import report
    from paceline.search.results.summary import summarise
    from paceline.search.storage.mlflow_paths import follow_home
    from paceline.search.studies import Studies

    follow_home()
    summaries = []
    for study in Studies().all():
        try:
            summaries.append(summarise(study))
        except InputError as error:
            print(f"paceline: {error}", file=sys.stderr)
    print(_json(summaries) if args.json else report.overview(summaries))
    return 0


def _show(args: argparse.Namespace) -> int:
    from paceline.api.cli import report
    from paceline.search.results.result import load

    summary = load(args.name).details
    print(_json(summary) if args.json else report.describe(summary))
    return 0


def _trials(args: argparse.Namespace) -> int:
    from paceline.api.cli import listings
    from paceline.api.http import table
    from paceline.search.results.summary import summarise
    from paceline.search.studies import Studies

    study = Studies().get(args.name)
    trials = study.trials()
    if args.csv:
        sys.stdout.buffer.writelines(table.as_csv(trials, table.columns(trials)))
    else:
        print(listings.trials(summarise(study, trials), trials))
    return 0


def _compare(args: argparse.Namespace) -> int:
    from paceline.api.cli import listings
    from paceline.search.results.summary import summarise
    from paceline.search.studies import Studies

    studies = [*map(Studies().get, args.names)]
    origins = [study.record().origin for study in studies]
    print(listings.compare([*map(summarise, studies)], [origin.data for origin in origins if origin]))
    return 0


def _delete(args: argparse.Namespace) -> int:
    from paceline.search.studies import Studies

    Studies().get(args.name).delete()
    print(f"Deleted study {args.name}, with its trials and its model. What MLflow has of it stays there")
    return 0


def _export(args: argparse.Namespace) -> int:
    from paceline.api.export import export
    from paceline.search.studies import Studies

    with redirect_stdout(sys.stderr):
        export(Studies().get(args.name), args.folder, args.onnx)
    print(f"Wrote the model to {args.folder}. Its README.md says how to use it")
    return 0


def _number(study: Study, trial: str) -> int:
    from paceline.search.results.summary import summarise

    if trial.removeprefix("-").isdecimal():
        return int(trial)
    if trial != "best":
        raise InputError(f"expected a trial's number, or best, got {trial!r}")
    if not (best := summarise(study).best):
        raise InputError(f"study {study.name} has no complete trial yet")
    return best.number


def _rerun(args: argparse.Namespace) -> int:
    from paceline.api.cli import report
    from paceline.search.studies import Studies

    study = Studies().get(args.name)
    from paceline.search.errors import StudyFailed
    from paceline.search.tools.rerun import find_trial, rerun

    trial, objective = find_trial(study, _number(study, args.trial)), study.spec.objective[0]
    recorded, origin = trial.curve.get(objective, []), study.record().origin
    try:
        for epoch, metrics in enumerate(rerun(study, trial), 1):
            line = "  ".join(
                f"{name} {report.figure(name, value, origin.task if origin else None)}"
                for name, value in metrics.items()
                if name != "parameters"
            )
            then = f"  (recorded {objective} {recorded[epoch - 1]})" if epoch <= len(recorded) else ""
            print(f"epoch {epoch}  {line}{then}", flush=True)
    except StudyFailed as error:
        print(f"paceline: trial {trial.number} failed: {error}", file=sys.stderr)
        return FAILED
    return 0


def _model(name: str) -> Predictor:
    """Of the study with that name, or else of that folder or zip."""
    from paceline.models.export.folders import load_model
    from paceline.search.results.result import load
    from paceline.search.spec.study_spec import NAME
    from paceline.search.studies import UnknownStudy

    try:
        return load(name).model if re.match(NAME, name) else load_model(name)
    except UnknownStudy:
        if not Path(name).exists():
            raise
    return load_model(name)


def _predict(args: argparse.Namespace) -> int:
    from paceline.api.cells import inert

    with redirect_stdout(sys.stderr):
        model = _model(args.name)
        predictions = (model.predict_proba if args.proba else model.predict)(args.file)
    if args.proba:
        import csv

        table = csv.writer(sys.stdout, lineterminator="\n")
        table.writerow(map(inert, model.schema.classes))
        table.writerows([f"{share:.7g}" for share in row] for row in predictions.tolist())
        return 0
    rows = predictions.reshape(len(predictions), -1).astype(str)
    print("\n".join(",".join(row) for row in rows))
    return 0


def _reproduce(args: argparse.Namespace) -> int:
    from paceline.api.cli import report
    from paceline.search.tools.reproduce import reproduce

    print(report.comparison(reproduce(args.paper, args.seeds, args.epochs, args.only)))
    return 0


def _serve(args: argparse.Namespace) -> int:
    from paceline.api.serve import serve

    return serve(args.host, args.port)


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number above 0, got {text!r}")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="paceline", description="Hyperparameter search, many trials in lock-step.")
    parser.add_argument("--version", action="version", version=f"paceline {version('paceline')}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, handler: object, text: str) -> argparse.ArgumentParser:
        subparser = commands.add_parser(name, help=text, description=text)
        subparser.set_defaults(handler=handler)
        return subparser

    run = command("run", _run, "Run a study. The same name resumes it, and a larger budget extends it")
    run.add_argument(
        "study", metavar="STUDY", help="your data, a YAML or JSON spec, or digits, usps, mnist or mnist-dbn"
    )
    run.add_argument("--label", metavar="COLUMN", help="the table's column to predict")
    run.add_argument("--set", action="append", default=[], metavar="a.b=VALUE", help="change a part of the spec")
    run.add_argument("--dry-run", action="store_true", help="only check the study, and estimate its time")
    doctor = command("doctor", _doctor, "Check which devices and engines work here, and how fast they are")
    listing = command("list", _list, "List the stored studies")
    show = command("show", _show, "Show a study's result")
    trials = command("trials", _trials, "List a study's trials")
    trials.add_argument("--csv", action="store_true", help="print every field of them as CSV")
    compare = command("compare", _compare, "Show several studies side by side")
    compare.add_argument("names", metavar="NAME", nargs="+")
    delete = command("delete", _delete, "Delete a study, with its trials and its model")
    export = command("export", _export, "Write a study's model to a new folder, to use elsewhere")
    export.add_argument("--onnx", action="store_true", help="write it as ONNX too")
    rerun = command("rerun", _rerun, "Train one trial again from its recorded settings and seed")
    predict = command("predict", _predict, "Print the winner's labels for a file, one per line")
    predict.add_argument("--proba", action="store_true", help="print a CSV of each class's probability instead")
    for subparser in (run, doctor, listing, show):
        subparser.add_argument("--json", action="store_true", help="print only JSON on standard output")
    for subparser in (show, trials, delete, export, rerun):
        subparser.add_argument("name", metavar="NAME")
    rerun.add_argument("trial", metavar="TRIAL", help="its number, or best")
    export.add_argument("folder", metavar="FOLDER", type=Path)
    predict.add_argument("name", metavar="MODEL", help="a study's name, or an export's folder or zip")
    predict.add_argument("file", metavar="FILE", type=Path)

    reproduce = command("reproduce", _reproduce, "Train a paper's own models, and print its table beside ours")
    reproduce.add_argument("paper", choices=["usps", "mnist", "mnist-dbn"])
    reproduce.add_argument("--seeds", type=_positive, help="default: 8 on a GPU, 1 on a CPU")
    reproduce.add_argument("--epochs", type=_positive, help="shorten the schedule")
    reproduce.add_argument("--only", nargs="+", default=[], metavar="NETWORK", help="such as maxout, or refit")

    serve = command("serve", _serve, "Serve the API and its page, with a local Ray and MLflow unless others are set")
    serve.add_argument("--host", default="127.0.0.1")
    serve.add_argument("--port", type=_positive, default=8000)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    logging.basicConfig(format="%(message)s")
    collect_seldom()
    try:
        return args.handler(args)
    except (InputError, OSError) as error:
        if isinstance(error, BrokenPipeError):
            os._exit(0)
        from paceline.search.errors import redact

        print(f"paceline: {redact(str(error))}", file=sys.stderr)
        return BAD_INPUT if isinstance(error, InputError) else FAILED
    except KeyboardInterrupt:
        return STOPPED
