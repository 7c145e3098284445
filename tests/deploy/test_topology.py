"""One cluster, laid out by the Compose file, goes through one eventful study. The tests look at what happened."""

import io
import json
import os
import secrets
import time
import zipfile
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest
from playwright.sync_api import expect

from tests.api import made_up
from tests.api.served import chromium, drop_file, sign_in
from tests.deploy.files import SECRETS, compose_config
from tests.deploy.topology import PROGRAMS, PROXY_PROGRAMS, Topology

pytestmark = [
    pytest.mark.cluster,
    pytest.mark.skipif(os.name != "posix" or os.geteuid() != 0, reason="making network namespaces needs root"),
    *(pytest.mark.needs_program(name) for name in PROGRAMS + PROXY_PROGRAMS),
]

expect.set_options(timeout=60_000)

SETTINGS = {name: secrets.token_hex(24) for name in SECRETS} | {"WORKER_CPUS": "1", "MLFLOW_PORT": "5001"}
TRIALS, EPOCHS = 8, 100
SPEC = {
    "name": "spread",
    "data": "digits",
    "model": "mlp",  # each new node compiles its kernels afresh, and this model has only one
    "params": {"eta": {"low": 0.002, "high": 0.02, "log": True}, "width": 32, "epochs": EPOCHS},
    "pruner": "none",
    "scored_at": "last",
    "budget": {"trials": TRIALS},
    "confirm": {"top": 1, "seeds": 2},
    "resources": {"cohort": 2},
}


def api(cluster, path, body=None):
    status, answer = cluster.request("api", path, body, [f"Authorization: Bearer {SETTINGS['PACELINE_TOKEN']}"])
    assert status < 300, answer
    return answer


def await_study(cluster, name, what, condition):
    """The first summary that meets the condition, which must come before the study's end."""

    def met():
        summary = json.loads(api(cluster, f"/studies/{name}"))
        assert condition(summary) or summary["state"] in ("queued", "running"), (
            f"the study ended before {what}: {summary['reason']}\n{api(cluster, f'/studies/{name}/logs').decode()}"
        )
        return condition(summary) and summary

    return cluster.wait(what, met)


def trials(cluster, name):
    return json.loads(api(cluster, f"/studies/{name}/trials"))["trials"]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with closing(Topology(compose_config(SETTINGS), tmp_path_factory.mktemp("cluster"))) as cluster:
        for services in (["postgres", "head"], ["mlflow", "api"]):
            for service in services:
                cluster.start(service)
            for service in services:
                cluster.await_health(service)
        yield cluster


@pytest.fixture(scope="module")
def page(cluster):
    """Signed in through a proxy with TLS, under a path. `strays` are its requests that miss the path or fail."""
    url = cluster.start_proxy("api")
    with chromium(cluster.chromium_program()) as browser:
        page = browser.new_page(ignore_https_errors=True)
        page.set_default_timeout(180_000)
        page.strays = []
        page.on("pageerror", lambda error: page.strays.append(error))
        page.on("response", lambda r: (r.status < 400 and r.url.startswith(url)) or page.strays.append(r.url))
        sign_in(page, url, SETTINGS["PACELINE_TOKEN"])
        yield page


@pytest.fixture(scope="module")
def story(cluster, page):
    """The study is started from the page, with no workers. One joins while MLflow is away. Then MLflow is back, a
    second worker joins, and the first is killed."""
    seen = SimpleNamespace()
    page.get_by_role("link", name="New study").click()
    page.get_by_text("Edit as YAML").click()
    page.get_by_label("Spec").fill(json.dumps(SPEC))
    page.get_by_role("button", name="Start study").click()
    page.locator("h1 .pill").wait_for()
    await_study(cluster, "spread", "its driver waits", lambda study: "CPU core" in (study["reason"] or ""))
    time.sleep(3)
    seen.alone = json.loads(api(cluster, "/studies/spread"))

    for process in cluster.processes("mlflow"):
        process.suspend()
    cluster.start("worker", "worker-1")
    await_study(cluster, "spread", "a trial is complete", lambda study: study["counts"]["complete"])
    # Its largest process trains. That is held still, or it could finish the study while the second node starts.
    max(cluster.processes("worker-1"), key=lambda process: process.memory_info().rss).suspend()
    page.locator(".trials tr:has(.pill.complete)").first.click()
    page.locator("dialog .main-svg").first.wait_for()
    seen.outage = page.inner_text("body")
    for process in cluster.processes("mlflow"):
        process.resume()
    cluster.start("worker", "worker-2")
    cluster.await_health("worker", "worker-2")
    seen.joined = await_study(cluster, "spread", "two workers train", lambda study: study["workers"] == 2)
    cluster.kill("worker-1")
    seen.end = await_study(cluster, "spread", "it finishes", lambda study: study["state"] == "finished")
    page.get_by_role("link", name="MLflow run").wait_for()
    page.keyboard.press("Escape")
    return seen


@pytest.fixture(scope="module")
def refusal(cluster, story):
    cluster.start("worker", "stranger", own_volumes=True)
    cluster.await_health("worker", "stranger")
    api(cluster, "/studies", SPEC | {"name": "unshared"})
    return await_study(cluster, "unshared", "it fails", lambda study: study["state"] == "failed")


def test_study_without_workers_waits_and_trains_nothing_on_the_head(story):
    assert (story.alone["state"], story.alone["reason"]) == ("queued", "waiting for 1 CPU core")
    assert story.alone["epochs"] == sum(story.alone["counts"].values()) == 0


def test_worker_that_joins_a_running_study_is_used(story):
    assert (story.joined["workers"], story.joined["phase"]) == (2, "search")


def test_study_is_complete_although_a_node_was_killed_midway(cluster, story):
    assert 0 < story.joined["counts"]["complete"] < TRIALS
    log = api(cluster, "/studies/spread/logs").decode()
    assert "A worker died" in log and "no cause is known" not in log and "No available node types" not in log
    assert "kernel is not used" not in log
    assert [(trial["state"], trial["epochs"]) for trial in trials(cluster, "spread")] == [("complete", EPOCHS)] * TRIALS
    assert story.end["best"]["test_error"]["seeds"] == 2
    assert story.end["best"]["test_error"]["mean"] < 0.3
    assert "model.json" in zipfile.ZipFile(io.BytesIO(api(cluster, "/studies/spread/model"))).namelist()


def test_open_page_follows_the_study_through_an_outage_of_mlflow_and_then_links_to_its_runs(story):
    assert "spread running" in story.outage and "val_loss" in story.outage
    assert "MLflow run" not in story.outage and "does not answer" not in story.outage


def test_page_works_behind_a_tls_proxy_under_a_path(story, page, tmp_path):
    expect(page.locator("h1 .pill")).to_have_text("finished")
    page.locator(".history").scroll_into_view_if_needed()
    expect(page.locator(".history .main-svg").first).to_be_visible()
    expect(page.get_by_text("MLflow does not hold all")).to_be_hidden()
    (tmp_path / "blank.csv").write_text(("0," * 63 + "0\n") * 3)
    page.get_by_role("button", name="Predict").click()
    with page.expect_download() as download:
        page.get_by_label("Drop a file").set_input_files(tmp_path / "blank.csv")
    assert len(Path(download.value.path()).read_text().splitlines()) == 4
    page.keyboard.press("Escape")

    (tmp_path / "visits.csv").write_text(made_up.table())
    page.get_by_role("link", name="New study").click()
    drop_file(page, tmp_path / "visits.csv")
    page.get_by_role("combobox", name="Label").select_option("outcome")
    expect(page.locator("form")).to_contain_text("Expected timeat most")
    assert page.strays == []
    page.goto("about:blank")


def test_store_that_a_node_does_not_share_is_reported_before_any_trial(cluster, refusal):
    assert f"/srv/store is not shared: node {cluster.addresses['stranger']}" in refusal["reason"]
    assert trials(cluster, "unshared") == []


def test_mlflow_holds_every_trial_once_and_is_linked_by_its_public_address(cluster, story):
    def mirrored():
        summary = json.loads(api(cluster, "/studies/spread"))
        return (summary["mlflow"] or {}).get("caught_up") and summary

    summary = cluster.wait("MLflow has caught up", mirrored)
    assert summary["mlflow_url"].startswith("http://127.0.0.1:5001/#/experiments/")
    query = {"experiment_ids": [summary["mlflow"]["experiment_id"]]}
    runs = json.loads(cluster.request("mlflow", "/api/2.0/mlflow/runs/search", query)[1])["runs"]
    assert [run["info"]["status"] for run in runs] == ["FINISHED"] * (TRIALS + 1)
    assert summary["mlflow"]["model"] == "models:/spread/1"
    assert any((cluster.folder / "volumes/mlflow").rglob("MLmodel"))


def test_published_ports_refuse_requests_without_a_token_or_for_another_host(cluster):
    assert cluster.request("api", "/studies")[0] == 401
    assert cluster.request("head", "/api/jobs/")[0] == 401
    assert cluster.request("mlflow", "/", headers=["Host: other.example"])[0] == 403


def test_study_is_read_back_from_a_dump_of_the_database(cluster, story):
    restore = "pg_dump -Fc paceline >dump && psql -c 'CREATE DATABASE copy' && pg_restore --dbname copy dump"
    done = cluster.run("postgres", "env", "PGHOST=/tmp", "PGUSER=paceline", "bash", "-c", restore)
    assert not done.returncode, done.stderr
    storage = "PACELINE_STORAGE=postgresql://paceline@postgres/copy"
    shown = cluster.run("api", "env", storage, "paceline", "show", "spread", "--json")
    assert json.loads(shown.stdout)["best"] == story.end["best"]


def test_password_in_the_address_of_a_failing_database_is_not_shown(cluster):
    storage = f"PACELINE_STORAGE=postgresql://paceline:{SETTINGS['POSTGRES_PASSWORD']}@postgres/absent"
    done = cluster.run("api", "env", storage, "paceline", "list")
    assert done.returncode and '"absent" does not exist' in done.stderr
    assert SETTINGS["POSTGRES_PASSWORD"] not in done.stdout + done.stderr


def test_no_secret_is_in_any_log_response_database_or_store(cluster, refusal):
    for name in ("spread", "unshared"):
        api(cluster, f"/studies/{name}/logs")
    assert (
        cluster.request("head", "/api/jobs/", headers=[f"Authorization: Bearer {SETTINGS['RAY_AUTH_TOKEN']}"])[0] == 200
    )
    dump = "pg_dump paceline >paceline.sql && pg_dump mlflow >mlflow.sql"
    assert not cluster.run("postgres", "env", "PGHOST=/tmp", "PGUSER=paceline", "bash", "-c", dump).returncode
    files = [path for path in cluster.folder.rglob("*") if path.is_file() and "volumes/postgres" not in str(path)]
    assert {"responses.log", "api.log", "raylet.out", "paceline.sql", "job.log"} <= {path.name for path in files}
    contents = {path: path.read_bytes() for path in files}
    assert not [(name, path) for name in SECRETS for path in files if SETTINGS[name].encode() in contents[path]]
