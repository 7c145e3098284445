"""One real `paceline serve`, with its own Ray head and MLflow UI, through a whole working day."""

import io
import ipaddress
import json
import re
import signal
import zipfile
from contextlib import suppress
from pathlib import Path

import httpx
import numpy as np
import psutil
import pytest
import yaml
from playwright.sync_api import expect
from ray._private import services
from ray._private.utils import get_num_cpus

from paceline.api.embedded.resident import is_alive
from paceline.api.embedded.servers import running_servers
from paceline.api.listening import listen
from paceline.models.data.loading import load
from paceline.models.errors import InputError
from paceline.search.studies import Studies
from tests.api import made_up
from tests.api.served import Served, chromium, drop_file, read_events, sign_in
from tests.processes import ONE_WORKER, until

cluster, browsing = pytest.mark.cluster, pytest.mark.needs_program("chromium")
expect.set_options(timeout=60_000)

TINY = {
    "data": "digits",
    "params": {"eta": {"low": 0.02, "high": 0.2, "log": True}, "depth": 4, "width": 4, "epochs": 2, "head": "softmax"},
    "pruner": "none",
    "budget": {"trials": 3},
    "confirm": {"top": 1, "seeds": 2},
    "resources": ONE_WORKER,
}
ENDLESS = TINY | {"budget": {"trials": 50_000}, "sampler": "random", "confirm": None}
HOG = ENDLESS | {"name": "hog", "resources": {"device": "cpu", "workers": 1, "threads": min(get_num_cpus(), 255)}}


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    with Served(tmp_path_factory.mktemp("served") / "home", OMP_WAIT_POLICY="passive").start() as served:
        # First, since its driver waits a minute for a large enough node to join.
        served.client.post("/studies", json=TINY | {"name": "greedy", "resources": {"threads": 256}})
        yield served


@pytest.fixture(scope="module")
def page(served):
    with chromium() as browser:
        page = browser.new_page()
        page.context.set_default_timeout(300_000)
        # MLflow's page is not ours, and the test must need no network.
        page.context.route(lambda url: not url.startswith("http://127.0.0.1:"), lambda route: route.abort())
        sign_in(page, served.url, served.token)
        yield page


def reaches(served, name, condition):
    def check():
        study = served.client.get(f"/studies/{name}").json()
        assert condition(study) or study["state"] != "failed", served.client.get(f"/studies/{name}/logs").text
        return condition(study) and study

    return until(check, 300)


def in_state(served, name, state):
    return reaches(served, name, lambda study: study["state"] == state)


def trains_on(served, name):
    done = served.client.get(f"/studies/{name}").json()["counts"]["complete"]
    return reaches(served, name, lambda study: study["counts"]["complete"] > done)


def driver_of(served, name):
    return Studies(str(served.home / "optuna.log")).get(name).status().driver


def runs_in_mlflow(served, name):
    mirror = reaches(served, name, lambda study: (study["mlflow"] or {}).get("caught_up"))["mlflow"]
    search = {"experiment_ids": [mirror["experiment_id"]]}
    answer = httpx.post(f"{served.mlflow_url}/api/2.0/mlflow/runs/search", json=search, timeout=180, trust_env=False)
    return {run["info"]["run_id"]: run for run in answer.json()["runs"]}


@cluster
def test_a_posted_study_and_the_same_through_ray_job_submit_agree_and_reach_mlflow(served, tmp_path):
    (tmp_path / "study.yaml").write_text(yaml.safe_dump(TINY | {"name": "submitted"}))
    with served.ray_job("submit", "--", "paceline", "run", tmp_path / "study.yaml") as job:
        accepted = served.client.post("/studies", json=TINY | {"name": "posted"})
        assert accepted.status_code == 202
        with served.client.stream("GET", f"{accepted.headers['location']}/events") as stream:
            events = list(read_events(stream.iter_lines()))
        output = job.communicate()[0]
    assert job.returncode == 0, output

    kind, posted = events[-1]
    assert (kind, posted["state"], posted["best"]["test_error"]["seeds"]) == ("end", "finished", 2), posted["reason"]
    assert sorted(data["number"] for kind, data in events if kind == "trial") == [0, 1, 2]
    submitted = in_state(served, "submitted", "finished")
    for key in ("number", "params", "value"):
        assert submitted["best"][key] == pytest.approx(posted["best"][key])
    for name in ("posted", "submitted"):
        runs = runs_in_mlflow(served, name)
        assert [run["info"]["status"] for run in runs.values()] == ["FINISHED"] * 4
        winner = served.client.get(f"/studies/{name}/trials/{posted['best']['number']}").json()
        metrics = runs[winner["mlflow_url"].rpartition("/")[2]]["data"]["metrics"]
        assert {metric["key"]: metric["value"] for metric in metrics}["val_loss"] == pytest.approx(winner["value"])
    until(lambda: "study posted finished" in served.client.get("/studies/posted/logs").text)

    from paceline.models.predictor import Predictor

    zipfile.ZipFile(io.BytesIO(served.client.get("/studies/posted/model").content)).extractall(tmp_path / "model")
    test = load("digits")[1]()
    error = np.mean(np.asarray(Predictor.load(tmp_path / "model").predict(test.x)) != test.y)
    assert error == pytest.approx(posted["best"]["test_error"]["ensemble"])


@cluster
@browsing
def test_a_dropped_table_becomes_a_model_that_predicts_and_reaches_mlflows_training_view(served, page, tmp_path):
    (tmp_path / "visits.csv").write_text(made_up.table())
    page.goto(f"{served.url}/#/new")
    drop_file(page, tmp_path / "visits.csv")
    page.get_by_role("combobox", name="Label").select_option("outcome")
    expect(page.locator("form")).to_contain_text(re.compile(r"Expected time(about \d.*, and )?at most"))
    page.route("**/forecasts", lambda route: route.abort())  # once is enough
    page.get_by_text("Edit as YAML").click()
    shortened = {key: TINY[key] for key in ("budget", "confirm", "resources")} | {"folds": 1}
    page.get_by_label("Spec").fill(json.dumps(yaml.safe_load(page.get_by_label("Spec").input_value()) | shortened))
    page.get_by_role("button", name="Start study").click()
    page.locator("h1 .pill:is(.finished, .failed)").wait_for()
    study = served.client.get("/studies/visits").json()
    assert (study["state"], study["ended_by"], study["spec"]["model"]) == ("finished", "trials", "mlp"), study["reason"]
    expect(page.locator(".tiles")).to_contain_text(f"{study['best']['test_error']['mean']:.2%}")

    page.get_by_role("button", name="Predict").click()
    with page.expect_download() as download:
        page.get_by_label("Drop a file").set_input_files(tmp_path / "visits.csv")
    header, *answers = Path(download.value.path()).read_text().splitlines()
    truth = [line.rpartition(",")[2] for line in made_up.table().splitlines()[1:]]
    assert header == "outcome" and np.mean([a.lstrip("'") == b for a, b in zip(answers, truth, strict=True)]) > 0.8
    page.keyboard.press("Escape")

    with page.expect_popup() as popup:
        page.get_by_role("link", name="Open in MLflow").click()
    mirror = served.client.get("/studies/visits").json()["mlflow"]
    popup.value.get_by_text(mirror["run_id"]).first.wait_for()
    popup.value.goto(f"{served.mlflow_url}/#/experiments/{mirror['experiment_id']}/runs")
    popup.value.get_by_role("link", name="Model registry").wait_for()  # which the GenAI view lacks
    assert popup.value.evaluate("localStorage['mlflow.assistant.panelOpen_v1']") in (None, "false")
    popup.value.close()
    page.goto("about:blank")


@cluster
def test_a_users_own_model_trains_from_a_working_dir_and_ray_job_stop_leaves_nothing_running(served, tmp_path):
    (Path(__file__).parents[2] / "examples/nets.py").copy_into(tmp_path)
    spec = ENDLESS | {"name": "own", "model": "nets.py:build", "params": {"dropout": {"low": 0, "high": 0.5}}}
    (tmp_path / "study.yaml").write_text(yaml.safe_dump(spec))
    submission = [
        "--no-wait",
        "--submission-id=own",
        f"--working-dir={tmp_path}",
        "--",
        "paceline",
        "run",
        "study.yaml",
    ]
    with served.ray_job("submit", *submission) as job:
        assert job.wait() == 0, job.stdout.read()
    until(lambda: served.client.get("/studies/own").is_success)
    trains_on(served, "own")
    with served.ray_job("stop", "own") as job:
        assert job.wait() == 0, job.stdout.read()
    assert in_state(served, "own", "stopped")["counts"]["running"] == 0
    assert "RUNNING" not in {run["info"]["status"] for run in runs_in_mlflow(served, "own").values()}


@cluster
def test_a_study_that_no_node_can_hold_fails_with_the_reason(served):
    assert "256 CPU cores" in in_state(served, "greedy", "failed")["reason"]


@cluster
def test_every_port_is_on_loopback_and_neither_ray_nor_mlflow_serves_a_stranger(served):
    listening = set()
    for process in served.processes():
        with suppress(psutil.NoSuchProcess):
            listening |= {found.laddr for found in process.net_connections() if found.status == psutil.CONN_LISTEN}
    assert {served.port, httpx.URL(served.ray_url).port, httpx.URL(served.mlflow_url).port} <= {a[1] for a in listening}
    assert {ip for ip, _ in listening if not ipaddress.ip_address(ip.removeprefix("::ffff:")).is_loopback} == set()

    with httpx.Client(timeout=180, trust_env=False) as stranger:
        assert stranger.get(f"{served.ray_url}/api/jobs/").status_code == 401
        experiment = f"{served.mlflow_url}/api/2.0/mlflow/experiments/get?experiment_id=0"
        assert stranger.get(experiment, headers={"Origin": served.mlflow_url}).status_code == 200
        for headers in ({"Origin": served.url}, {"Origin": "null"}, {"Host": "rebound.test"}):
            assert stranger.get(experiment, headers=headers).status_code == 403
        assert stranger.get(f"{served.mlflow_url}/ajax-api/3.0/mlflow/assistant/config").status_code == 403
        ray_token = (served.home / "serve/ray-token").read_text()
        jobs = stranger.get(f"{served.ray_url}/api/jobs/", headers={"Authorization": f"Bearer {ray_token}"})
    shown = json.dumps(jobs.json()) + served.output.read_text()
    assert "paceline-greedy" in shown and served.token not in shown and ray_token not in shown


@cluster
def test_a_job_joins_the_services_own_ray_though_the_machine_has_others(served, monkeypatch):
    [head] = [process for process in served.processes() if process.name() == "raylet"]
    monkeypatch.setenv("RAY_TMPDIR", head.environ()["RAY_TMPDIR"])
    monkeypatch.setattr(services, "find_gcs_addresses", lambda: ["one:1", "another:2"])
    assert f"--gcs-address={services.get_ray_address_from_environment('auto', None)}" in head.cmdline()


@cluster
@browsing
def test_a_running_study_and_its_open_page_outlive_a_killed_service(served, page):
    served.client.post("/studies", json=HOG)
    page.goto(f"{served.url}/#/studies/hog")
    page.locator("h1 .pill.running").wait_for()
    before = driver_of(served, "hog"), served.token, served.ray_url, served.mlflow_url
    served.process.kill()
    served.process.wait()
    expect(page.locator("#offline")).to_contain_text("The service does not answer")
    count = page.locator(".tile .figure").first
    frozen = count.inner_text()
    served.start()
    expect(page.locator("#offline")).to_be_hidden()
    expect(count).not_to_have_text(frozen)
    page.goto("about:blank")
    assert trains_on(served, "hog")["state"] == "running"
    assert (driver_of(served, "hog"), served.token, served.ray_url, served.mlflow_url) == before


@cluster
@browsing
def test_a_study_waits_while_the_cluster_is_busy_and_fails_with_the_reason_when_its_job_is_killed(served, page):
    served.client.post("/studies", json=HOG)
    in_state(served, "hog", "running")
    served.client.post("/studies", json=ENDLESS | {"name": "next", "params": TINY["params"] | {"epochs": 10_000}})
    assert reaches(served, "next", lambda study: "CPU core" in (study["reason"] or ""))["state"] == "queued"
    served.client.post("/studies/hog/stop")
    assert in_state(served, "hog", "stopped")["counts"]["running"] == 0

    page.goto(f"{served.url}/#/studies/next")
    page.get_by_role("button", name="Trial 0", exact=True).click()
    page.locator("dialog .scatterlayer path").first.wait_for(state="attached")
    run = page.get_by_role("link", name="MLflow run").get_attribute("href").partition("?")[0].rpartition("/")[2]
    history = f"{served.mlflow_url}/api/2.0/mlflow/metrics/get-history?run_id={run}&metric_key=val_loss"
    assert until(lambda: httpx.get(history, timeout=180, trust_env=False).json().get("metrics"))[0]["step"] == 1
    expect(page.locator("dialog .pill")).to_have_text("running")

    psutil.Process(driver_of(served, "next").pid).kill()
    expect(page.locator("dialog .pill")).to_have_text("waiting")
    page.keyboard.press("Escape")
    expect(page.locator("p.alert:visible")).to_contain_text("SIGKILL")
    expect(page.locator("h1 .pill")).to_have_text("failed")
    expect(page.get_by_role("button", name="Resume")).to_be_visible()
    page.goto("about:blank")


@cluster
def test_a_study_resumes_and_ctrl_c_stops_it_and_leaves_no_process(served):
    served.client.post("/studies", json=HOG)
    trials = reaches(served, "hog", lambda study: study["counts"]["complete"])["counts"]["complete"]
    served.client.post("/studies/hog/stop")
    in_state(served, "hog", "stopped")
    assert served.client.post("/studies/hog/resume", json={"budget": {"trials": 60_000}}).status_code == 202
    trains_on(served, "hog")

    processes = served.processes()
    with served.client.stream("GET", "/studies/hog/events"):
        served.process.send_signal(signal.SIGINT)
        assert served.process.wait(120) == 0, served.output.read_text()
    assert [process.cmdline() for process in processes + served.processes() if is_alive(process)] == []
    assert "Traceback" not in served.output.read_text()
    study = Studies(str(served.home / "optuna.log")).get("hog")
    assert (study.status().state, study.spec.budget.trials) == ("stopped", 60_000)
    assert len(study.trials()) > trials


def test_configured_servers_are_used_and_links_hold_no_password(monkeypatch, jobs_api, home):
    monkeypatch.setenv("RAY_ADDRESS", jobs_api.url)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "http://user:password@mlflow.test:5000/")
    monkeypatch.delenv("PACELINE_MLFLOW_URL", raising=False)
    with running_servers() as servers:
        assert (servers.jobs.address, servers.mlflow_url, servers.head) == (
            jobs_api.url,
            "http://mlflow.test:5000",
            None,
        )
    monkeypatch.setenv("PACELINE_MLFLOW_URL", "https://public.test/mlflow/")
    with running_servers() as servers:
        assert servers.mlflow_url == "https://public.test/mlflow"
    assert not home.exists()


def test_bad_settings_are_named_before_anything_starts(monkeypatch):
    with listen("127.0.0.1", 0) as taken, pytest.raises(InputError, match="cannot listen"):
        listen(*taken.getsockname())
    monkeypatch.setenv("RAY_ADDRESS", "auto")
    with pytest.raises(InputError, match="RAY_ADDRESS: give the Jobs API's address"), running_servers():
        pass
