import os
import resource
import signal
import sqlite3
import subprocess
import sys
import threading
import time

import optuna
import pytest
from optuna.storages import JournalStorage
from optuna.storages.journal import JournalFileBackend

from paceline.search.driver.lease import Lease, LeaseLost, await_vacancy
from paceline.search.errors import Conflict, redact
from paceline.search.results.summary import summarise
from paceline.search.storage.record import FORMAT
from paceline.search.storage.status import LEASE, DriverProcess, Status
from paceline.search.studies import Studies, UnknownStudy
from tests.processes import until
from tests.search import written
from tests.search.simulation import Simulation, spec_of


def test_only_a_raised_budget_is_accepted_under_the_same_name():
    Studies().admit(spec_of())
    assert Studies().admit(spec_of(budget={"trials": 30})).spec.budget.trials == 30
    with pytest.raises(Conflict) as raised:
        Studies().admit(spec_of(budget={"trials": 25}, seed=3))
    assert str(raised.value).splitlines()[1:] == ["  budget.trials: 30 -> 25", "  seed: 0 -> 3"]
    assert Studies().get("sim").spec == spec_of(budget={"trials": 30})


def test_other_programs_studies_are_neither_listed_nor_taken_over(home):
    studies = Studies()
    home.mkdir()
    optuna.create_study(
        storage=JournalStorage(JournalFileBackend(str(home / "optuna.log"))), study_name="sim"
    ).optimize(lambda trial: 0, n_trials=1)
    assert studies.all() == []
    with pytest.raises(Conflict, match="another Optuna study"):
        studies.admit(spec_of())


def test_deleting_a_study_removes_its_files_and_frees_its_name():
    study = Simulation(spec_of()).run().study
    store = study.store
    store.put("file", b"x")
    study.delete()
    assert store.names() == []
    with pytest.raises(UnknownStudy):
        Studies().get("sim")
    assert Studies().admit(spec_of(seed=1)).trials() == []


def test_study_from_a_later_format_is_refused_not_misread():
    Studies().admit(spec_of()).set("format", FORMAT + 1)
    with pytest.raises(Conflict, match="upgrade paceline"):
        Studies().get("sim").trials()


@pytest.mark.parametrize("fragment", [b'{"op_code":4,"wor', b'{"x":"' + b"y" * 10_000, b"\0" * 5000])
def test_half_written_journal_line_and_a_stale_lock_do_not_block_a_resume(home, fragment):
    Simulation(spec_of()).run(steps=5)
    with (home / "optuna.log").open("ab") as journal:
        journal.write(fragment)
    (home / "optuna.log.lock").symlink_to(home / "optuna.log")
    assert len(Simulation(spec_of()).run().trials) == 20
    stock = JournalStorage(JournalFileBackend(str(home / "optuna.log")))
    assert len(optuna.load_study(study_name="sim", storage=stock).trials) == 20


def test_writer_killed_while_it_holds_the_lock_blocks_nobody(home):
    study = Studies().admit(spec_of())
    code = f"import fcntl, time; fcntl.flock(f := open('{home}/optuna.log'), 2); print(flush=True); time.sleep(99)"
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        holder.kill()
    study.set("after", 1)
    assert Studies().get("sim").attrs()["after"] == 1


def test_journal_that_ran_out_of_room_in_mid_line_resumes(home):
    simulation = Simulation(spec_of()).run(steps=5)
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, ((home / "optuna.log").stat().st_size + 50, limits[1]))
    try:
        with pytest.raises(OSError, match="File too large"):
            simulation.run()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert [trial.finished for trial in Simulation(spec_of()).run().trials] == [True] * 20


def test_reader_in_mid_transaction_does_not_lock_a_sqlite_study_out(tmp_path, monkeypatch):
    monkeypatch.setenv("PACELINE_STORAGE", f"sqlite:///{tmp_path}/optuna.db")
    simulation = Simulation(spec_of(budget={"trials": 3}))
    reader = sqlite3.connect(tmp_path / "optuna.db", isolation_level=None)
    reader.execute("BEGIN")
    reader.execute("SELECT * FROM studies").fetchall()
    assert len(simulation.run().trials) == 3
    reader.close()


def test_second_driver_is_refused_and_a_stop_request_reaches_the_first():
    stop = threading.Event()
    lease = Lease(Studies().admit(spec_of()), stop)
    with pytest.raises(Conflict, match=f"already running, as process {os.getpid()}"):
        await_vacancy(Studies().get("sim"))
    Studies().get("sim").request_stop()
    assert stop.wait(20)
    lease.end("stopped")
    await_vacancy(Studies().get("sim"))


def test_replaced_driver_is_fenced_out():
    study = Studies().admit(spec_of())
    old, new = Lease(study, threading.Event()), Lease(study, threading.Event())
    with pytest.raises(LeaseLost):
        old.check()
    with pytest.raises(LeaseLost):
        old.end("failed")
    new.end("finished")
    assert study.status().state == "finished"


def test_study_whose_lease_ran_out_reads_as_interrupted_with_no_trial_running():
    study = Simulation(spec_of()).run(steps=1).study
    status = Status(state="running", driver=DriverProcess(token="t", machine="elsewhere", pid=1), beat=time.time())
    study.set("status", status.model_dump(mode="json"))
    assert {trial.state for trial in study.trials()} == {"running"}
    study.set("status", status.model_dump(mode="json") | {"beat": time.time() - LEASE})
    assert (study.status().state, study.status().reason[:11]) == ("failed", "interrupted")
    assert {trial.state for trial in study.trials()} == {"waiting"}


@pytest.mark.parametrize("text", ["postgresql://ada:s3cr@t@db/x failed", "host=db password=s3cr@t user=ada"])
def test_passwords_are_hidden(text):
    assert "s3cr" not in redact(text) and "db" in redact(text)


@pytest.mark.parametrize(
    ("budget", "cut", "ending"),
    [
        ({"trials": 3, "time": 60, "target": 0.1}, {}, "trials"),
        ({"trials": 9, "time": 60}, {"search": 60}, "time"),
        ({"trials": 9, "target": 0.3}, {}, "target"),
        ({"trials": 9, "time": 90}, {"search": 60}, "space"),
    ],
)
def test_a_finished_study_says_what_ended_it(budget, cut, ending):
    study = written.admit(budget=budget)
    study.set("out_of_time", cut)
    for _ in range(3):
        written.add(study)
    for state, expected in [("stopped", None), ("finished", ending)]:
        written.set_state(study, state)
        assert summarise(study).ended_by == expected


def test_a_study_whose_trials_all_diverged_points_at_eta_unless_it_was_cut_short():
    study = written.admit(budget={"trials": 2})
    for eta in (0.4, 0.3):
        written.end(study, written.start(study, eta=eta), "diverged", [None])
    study.set_status(Status(state="failed", progress=0.04))
    summary = summarise(study)
    assert summary.divergence.startswith("every trial diverged, even with eta at 0.3.") and summary.progress == 1
    written.start(study)
    assert summarise(study).divergence is None


def test_an_extended_study_tells_its_best_run_from_the_winner_whose_model_it_holds():
    study = written.admit(budget={"trials": 2})
    written.add(study, losses=[0.2]), written.add(study, losses=[0.3])
    written.crown(study, 1, {})
    study.set_status(Status(state="finished", progress=1))
    summary = summarise(study)
    assert (summary.winner.number, summary.best_run.number, summary.earlier_winner) == (1, 0, None)

    written.admit(budget={"trials": 6})
    written.add(study, losses=[0.1])
    study.set_status(study.status().ended("stopped"))
    summary = summarise(study)
    assert (summary.winner, summary.best.number, summary.progress) == (None, 2, 0.5)
    assert (summary.earlier_winner.number, summary.earlier_winner.test_error.mean) == (1, 0.1)


def test_a_lease_publishes_running_curves_as_they_grow(monkeypatch):
    monkeypatch.setattr("paceline.search.driver.lease.CURVES_EVERY", 0.01)
    study, rows = written.admit(), [{"val_loss": 0.5, "parameters": 9}]
    lease = Lease(study, threading.Event())
    lease.update(curves={3: rows, 4: []})
    until(lambda: study.live_curves() == {3: {"val_loss": [0.5]}})
    rows.append({"val_loss": float("nan")})
    until(lambda: study.live_curves() == {3: {"val_loss": [0.5, None]}})
    lease.end("stopped")
