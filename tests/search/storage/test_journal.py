"""Damage to the journal, and its size, stay with the study that they belong to."""

import json
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import optuna
import pytest
from optuna.storages import JournalStorage
from optuna.storages.journal import JournalFileBackend, JournalFileSymlinkLock

from paceline.api.cli.commands import main
from paceline.search.results import summary
from paceline.search.results.summary import summarise
from paceline.search.storage import backends, journal
from paceline.search.storage.status import DriverProcess, Status
from paceline.search.studies import Studies
from tests.search.simulation import Simulation, spec_of

NAMES = ("first", "second", "third")


def reopened(name):
    """As another process would find it."""
    backends._journal.cache_clear()
    return Studies().get(name)


def stock(home):
    return JournalStorage(JournalFileBackend(str(home / "optuna.log")))


@pytest.fixture
def trials():
    """Of three studies that ran side by side."""
    running = [Simulation(spec_of(name=name, budget={"trials": 4}, seed=len(name)), slots=2) for name in NAMES]
    for _ in range(30):
        for simulation in running:
            simulation.run(1)
    return {name: reopened(name).trials() for name in NAMES}


DAMAGE = {
    "garbage": lambda line: b"garbage\n",
    "zeros": lambda line: line[:-30] + bytes(29) + b"\n",
    "a digit": lambda line: line.replace(b'"op_code":', b'"op_code":1', 1),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_any_one_damaged_line_is_named_and_harms_at_most_one_study(home, trials, damage, caplog):
    lines = (home / "optuna.log").read_bytes().splitlines(keepends=True)
    for number, line in list(enumerate(lines))[:: 1 if damage == "garbage" else 7]:
        (home / "optuna.log").write_bytes(b"".join([*lines[:number], DAMAGE[damage](line), *lines[number + 1 :]]))
        backends._journal.cache_clear()
        caplog.clear()
        found = {study.name: study.trials() for study in Studies().all() if summarise(study)}
        assert sum(found.get(name) == trials[name] for name in NAMES) >= 2, line
        assert f"optuna.log, line {number + 1} is damaged" in caplog.text


def test_release_0_1_0s_journal_survives_the_loss_of_a_line_that_creates_a_trial(home):
    shutil.copytree(Path(__file__).parents[2] / "stored/format-1", home)
    expected, lines = reopened("stopped").trials(), (home / "optuna.log").read_bytes().splitlines(keepends=True)
    lines[next(n for n, line in enumerate(lines) if line.startswith(b'{"op_code":4'))] = b"\0" * 50 + b"\n"
    (home / "optuna.log").write_bytes(b"".join(lines))
    assert reopened("stopped").trials() == expected
    lost, *others = reopened("finished").trials()
    assert (lost.state, "line 7 is damaged" in lost.reason) == ("failed", True) and all(t.curve for t in others)


def test_study_of_a_later_format_is_named_and_the_others_are_listed(trials, capsys):
    reopened("second").set("format", 99)
    assert main(["list", "--json"]) == 0
    printed = capsys.readouterr()
    assert [row["name"] for row in json.loads(printed.out)] == [
        "first",
        "third",
    ] and "second has format 99" in printed.err


def test_deleting_frees_the_space_under_a_running_study_and_optuna_still_reads_the_file(home, trials):
    Simulation(spec_of(name="large", budget={"trials": 200}, sampler="random")).run()
    running = Simulation(spec_of(name="running")).run(3)
    size = (home / "optuna.log").stat().st_size
    reopened("large").delete()
    assert (home / "optuna.log").stat().st_size < size / 4
    assert [trial.finished for trial in running.run().trials] == [True] * 20
    assert {name: reopened(name).trials() for name in NAMES} == trials
    theirs = optuna.load_study(study_name="running", storage=stock(home)).trials
    assert [trial.params for trial in theirs] == [trial.params for trial in running.trials]


def test_journal_that_another_program_keeps_a_study_in_is_not_rewritten_under_it(home, trials):
    theirs = optuna.create_study(storage=stock(home))
    reopened("first").delete()
    theirs.optimize(lambda trial: trial.suggest_float("x", 0, 1), n_trials=2)
    assert len(optuna.load_study(study_name=theirs.study_name, storage=stock(home)).trials) == 2
    assert reopened("second").trials() == trials["second"]


def test_neither_a_list_nor_another_study_parses_the_trials_of_a_large_one(trials, monkeypatch):
    monkeypatch.setattr(summary, "LARGE", 100)
    expected = summarise(Simulation(spec_of(name="large", budget={"trials": 100}, sampler="random")).run().study)
    parsed, decode = [], journal._decode
    monkeypatch.setattr(journal, "_decode", lambda line: parsed.append(line) or decode(line))
    assert summarise(reopened("large")) == expected and reopened("first").trials() == trials["first"]
    assert len(parsed) < 100  # the large one has over 600 lines
    extended = Simulation(spec_of(name="large", budget={"trials": 101}, sampler="random")).run().study
    assert sum(summarise(extended).counts.values()) == 101


def test_line_that_optuna_is_still_writing_is_waited_for(tmp_path):
    path, (theirs, ours) = tmp_path / "log", ({"op_code": 0, "worker_id": "", "study_name": name} for name in "ab")
    line, lock = json.dumps(theirs).encode() + b"\n", JournalFileSymlinkLock(str(path))
    with path.open("ab", buffering=0) as file, ThreadPoolExecutor() as pool:
        lock.acquire()
        file.write(line[:10])
        appending = pool.submit(journal.Journal(path).append, [ours])
        time.sleep(0.3)
        file.write(line[10:])
        lock.release()
        appending.result()
    assert journal.Journal(path).names() == {"a": 0, "b": 1}


def test_lock_file_of_a_killed_writer_is_taken_over(tmp_path, monkeypatch):
    monkeypatch.setattr(journal, "STALE_LOCK_SECONDS", 3)
    (path := tmp_path / "log").touch()
    (tmp_path / "log.lock").touch()
    journal.Journal(path).append([{"op_code": 0, "worker_id": "", "study_name": "a"}])
    assert journal.Journal(path).names() == {"a": 0} and [*tmp_path.glob("log*")] == [path]


def test_heartbeats_leave_the_journal_as_it_is_and_outlive_their_driver(home):
    study = Studies().admit(spec_of())
    status = Status(state="running", driver=DriverProcess(token="first", machine="elsewhere", pid=1))
    study.set_status(status)
    before = (home / "optuna.log").read_bytes()
    for seconds in range(1, 4):
        study.beat(status.model_copy(update={"searched": seconds}))
        assert reopened("sim").status().searched == seconds
    assert (home / "optuna.log").read_bytes() == before

    study.set_status(study.status().ended("stopped"))
    assert not [*(home / "optuna.log.live").iterdir()]
    study.beat(status)  # from a driver that was frozen, and has been replaced
    assert (reopened("sim").status().state, reopened("sim").status().searched) == ("stopped", 3)
