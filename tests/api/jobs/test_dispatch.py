import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from paceline.api import background
from paceline.api.jobs import dispatch, job
from paceline.api.jobs.dispatch import MAX_WAITING
from paceline.api.jobs.ray_jobs import RayJobs
from paceline.search.spec.study_spec import parse_spec
from paceline.search.storage.status import LEASE, DriverProcess, Status
from tests.api.stand_in import RAY_TOKEN, SPEC, new_service
from tests.search import written


def queue(service, *names, **fields):
    for name in names:
        service.dispatcher.start(parse_spec(SPEC | {"name": name} | fields))
    service.dispatcher.reconcile()
    return service.studies.get(names[-1])


def finish(study, trials, state="complete"):
    for _ in range(trials):
        written.add(study, state, (0.9, 0.3) if state == "complete" else (None,))
    written.set_state(study, "finished" if state == "complete" else "failed")


def run_elsewhere(study, since):
    driver = DriverProcess(token="token", machine="another", pid=1)
    study.set("status", Status(state="running", driver=driver, beat=time.time() - since).model_dump())


def test_repeats_and_races_start_one_job(client, service, jobs_api):
    def post(_):
        response = client.post("/studies", json=SPEC)
        new_service(jobs_api).dispatcher.reconcile()
        return response.status_code, response.headers["location"]

    with ThreadPoolExecutor(6) as pool:
        assert set(pool.map(post, range(6))) == {(202, "/studies/demo")}
    written.set_state(service.studies.get("demo"), "stopped")
    jobs_api.end("demo", "SUCCEEDED", 0)
    assert post(0) == (202, "/studies/demo")
    assert jobs_api.started() == ["demo"]


@pytest.mark.parametrize(("change", "cause"), [({"seed": 1}, "seed: 0 -> 1"), ({"budget": {"trials": 9}}, "/resume")])
def test_another_spec_under_the_same_name_gets_409(client, change, cause):
    stored = client.post("/studies", json=SPEC).json()["spec"]
    response = client.post("/studies", json=SPEC | change)
    assert response.status_code == 409 and cause in response.json()["detail"]
    assert client.get("/studies/demo").json()["spec"] == stored


def test_a_job_is_given_neither_the_spec_nor_a_secret(service, jobs_api, monkeypatch):
    monkeypatch.setenv("PACELINE_STORAGE", "postgresql://user:password@database/studies")
    queue(service, "demo")
    [submitted] = jobs_api.jobs.values()
    assert submitted["entrypoint"] == "python -P -m paceline.api.jobs.job"
    assert set(submitted["runtime_env"]["env_vars"]) == {"PACELINE_STUDY", "PACELINE_JOB", "RAY_JOB_STOP_WAIT_TIME_S"}


def test_the_queue_goes_oldest_first_as_jobs_get_workers_and_outlives_the_service(service, jobs_api):
    names = [f"study{number}" for number in (5, 3, 4, 1, 2)]
    assert queue(service, *names).status().reason == "waiting for its turn"
    for count, name in enumerate(names):
        assert jobs_api.started() == names[: MAX_WAITING + count]
        written.set_state(service.studies.get(name), "running")
        new_service(jobs_api).dispatcher.reconcile()


def test_a_crash_just_before_the_submission_loses_nothing(service, jobs_api, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(RayJobs, "submit", lambda *_: 1 / 0)
        queue(service, "demo")
    new_service(jobs_api).dispatcher.reconcile()
    assert jobs_api.started() == ["demo"]


def test_a_study_that_nobody_started_is_not_left_queued(service, monkeypatch):
    study = written.admit()
    service.dispatcher.reconcile()
    assert study.status().state == "queued"
    monkeypatch.setattr(dispatch, "NEVER_STARTED", 0)
    service.dispatcher.reconcile()
    assert study.status().state == "failed"


@pytest.mark.parametrize(("refusal", "reason"), [(503, "answered 503"), (403, "check RAY_AUTH_TOKEN")])
def test_a_study_waits_out_a_cluster_that_refuses_and_says_why(service, jobs_api, refusal, reason):
    jobs_api.refusal = refusal
    study = queue(service, "demo")
    assert study.status().state == "queued" and reason in study.status().reason
    jobs_api.refusal = None
    service.dispatcher.reconcile()
    assert jobs_api.started() == ["demo"]


@pytest.mark.parametrize(
    ("ending", "state", "reason"),
    [
        (("FAILED", -9), "failed", "was killed (SIGKILL)"),
        (("FAILED", 1, "logs:\nTraceback\nOSError: pg://u:hunter2@db\n"), "failed", "status 1: OSError: pg://u:***@db"),
        (("FAILED", None, "Job supervisor actor died\nmore"), "failed", "Job supervisor actor died"),
        (("STOPPED",), "stopped", "its Ray job was stopped"),
    ],
)
def test_a_job_that_died_gives_its_study_the_reason_once_the_lease_is_over(service, jobs_api, ending, state, reason):
    study = queue(service, "demo")
    jobs_api.end("demo", *ending)
    run_elsewhere(study, since=0)
    service.dispatcher.reconcile()
    assert study.status().state == "running"
    run_elsewhere(study, since=LEASE + 1)
    service.dispatcher.reconcile()
    assert study.status().state == state and reason in study.status().reason
    assert study.record().job.stage == "closed"


def test_logs_hide_secrets_and_outlive_the_cluster(client, service, jobs_api):
    queue(service, "demo")
    jobs_api.end("demo", "FAILED", 1, logs=f"one\n{RAY_TOKEN} postgresql://u:hunter2@db\n")
    assert client.get("/studies/demo/logs").text == "one\n*** postgresql://u:***@db\n"
    service.dispatcher.reconcile()
    jobs_api.jobs.clear()
    assert client.get("/studies/demo/logs?tail=1").text == "*** postgresql://u:***@db\n"


def test_stopping_a_queued_study_ends_its_job_or_keeps_it_from_getting_one(client, service, jobs_api):
    queue(service, "a", "b", "c")
    for name in "ac":
        assert client.post(f"/studies/{name}/stop").json()["state"] == "stopped"
    service.dispatcher.reconcile()
    assert [job["status"] for job in jobs_api.jobs.values()] == ["STOPPED", "RUNNING"]


def test_resuming_raises_only_the_limits_given_and_starts_one_new_job(client, service, jobs_api):
    finish(queue(service, "demo", budget={"trials": 4, "time": 60}), 4)
    assert client.post("/studies/demo/resume").status_code == 409
    assert client.post("/studies/demo/resume", json={"budget": {"trials": 2}}).status_code == 409
    for _ in range(2):
        resumed = client.post("/studies/demo/resume", content="budget: {trials: 8}").json()
        service.dispatcher.reconcile()
    assert (resumed["state"], resumed["spec"]["budget"]) == (
        "queued",
        {"trials": 8, "time": 60, "target": None, "trial_time": None},
    )
    assert jobs_api.started() == ["demo", "demo"]
    assert client.post("/studies/demo/resume", json={"budget": {"trials": 9}}).status_code == 409


def test_resuming_that_would_try_nothing_is_refused_with_the_cause(client, service):
    def resume(name, **budget):
        response = client.post(f"/studies/{name}/resume", json={"budget": budget})
        return response.json()["detail"] if response.status_code == 409 else response.json()["state"]

    finish(queue(service, "met", budget={"trials": 4, "target": 0.5}), 2)
    assert "met its target of 0.5" in resume("met", trials=8)
    assert "met its target of 0.4" in resume("met", trials=8, target=0.4)
    assert service.studies.get("met").spec.budget.trials == 4
    assert resume("met", trials=4, target=None) == "queued"

    finish(queue(service, "spent", budget={"trials": 2, "time": 60}), 2)
    assert "raise budget.trials" in resume("spent", time=120)
    finish(queue(service, "wild"), 4, "diverged")
    assert "lower params.eta" in resume("wild", trials=4)


def test_a_name_that_is_taken_is_refused_on_request(client):
    statuses = [client.post(f"/studies{query}", json=SPEC).status_code for query in ("?new=true", "", "?new=true")]
    assert statuses == [202, 202, 409]


@pytest.mark.parametrize("change", [{}, {"seed": 1}], ids=["the cluster was mended", "the spec was mended"])
def test_a_study_that_failed_with_no_trials_starts_again_under_its_name(client, service, jobs_api, change):
    queue(service, "demo")
    jobs_api.end("demo", "FAILED", 1)
    service.dispatcher.reconcile()
    assert client.post("/studies", json=SPEC | {"warm_start": "absent"}).status_code == 422
    assert service.studies.get("demo").status().state == "failed"
    started = client.post("/studies?new=true", json=SPEC | change).json()
    service.dispatcher.reconcile()
    assert (started["state"], started["spec"]["seed"], jobs_api.started()) == ("queued", len(change), ["demo"] * 2)


def test_a_failed_study_with_a_score_keeps_its_name(client, service):
    written.add(study := queue(service, "demo"))
    written.set_state(study, "failed")
    assert client.post("/studies", json=SPEC | {"seed": 1}).status_code == 409 and len(study.trials()) == 1


def test_a_study_is_kept_until_another_has_read_its_warm_start(client, service):
    queue(service, "first")
    later = queue(service, "later", warm_start="first")
    response = client.delete("/studies/first")
    assert response.status_code == 409 and "later warm-starts from first" in response.json()["detail"]
    assert service.studies.get("first").status().state == "queued"
    later.set("warm_start", [])
    assert client.delete("/studies/first").status_code == 204


def test_deleting_needs_a_stop_first_and_frees_the_name(client, service, jobs_api):
    study = queue(service, "demo")
    study.store.put("checkpoint", b"weights")
    written.set_state(study, "running")
    assert client.delete("/studies/demo").status_code == 409
    written.set_state(study, "stopped")
    assert client.delete("/studies/demo").status_code == 204
    assert client.get("/studies/demo").status_code == 404 and service.studies.store.names() == []
    queue(service, "demo", seed=1)
    assert [job["status"] for job in jobs_api.jobs.values()] == ["STOPPED", "RUNNING"]


def test_draining_stops_running_studies_and_keeps_the_queue_in_order(service, jobs_api):
    queue(service, "a", "b", "c")
    run_elsewhere(service.studies.get("a"), since=LEASE + 1)
    service.dispatcher.drain()
    assert [study.status().state for study in service.studies.all()] == ["stopped", "queued", "queued"]
    jobs_api.jobs.clear()
    new_service(jobs_api).dispatcher.reconcile()
    assert jobs_api.started() == ["b", "c"]


def enter_job(jobs_api, monkeypatch):
    for name, value in next(iter(jobs_api.jobs.values()))["runtime_env"]["env_vars"].items():
        monkeypatch.setenv(name, value)
    return job.main()


def test_a_job_does_not_look_for_data_in_its_working_directory(service, jobs_api, tmp_path, monkeypatch):
    (tmp_path / "private.csv").write_text("a,label\n1,2\n")
    monkeypatch.chdir(tmp_path)
    study = queue(service, "demo", data={"path": "private.csv"})
    assert enter_job(jobs_api, monkeypatch) == 2
    status = study.status()
    assert (status.state, status.reason) == ("failed", "data.path: the data folder holds no 'private.csv'")


def test_a_job_leaves_a_study_alone_that_was_stopped_meanwhile(service, jobs_api, monkeypatch):
    study = queue(service, "demo", data={"path": "absent.csv"})
    study.request_stop()
    assert (enter_job(jobs_api, monkeypatch), study.status().state) == (0, "stopped")


def test_only_idle_studies_that_mlflow_lacks_are_mirrored(service, monkeypatch):
    mirrored = []

    class Mirror:
        def __init__(self, name):
            mirrored.append(name)

        def finish(self, timeout):
            return "MLflow is down"

    monkeypatch.setattr(background, "MirrorProcess", Mirror)
    monkeypatch.setattr(background, "MIRROR_EVERY", 0)
    for name, state, caught_up in [("behind", "stopped", False), ("level", "finished", True), ("on", "running", False)]:
        study = written.admit(name)
        study.set("origin", {})
        study.set("mlflow", {"caught_up": caught_up})
        written.set_state(study, state)
    assert background.mirror_idle_studies(service.studies.all(), threading.Event()) == "MLflow is down"
    assert mirrored == ["behind"]
