import csv
import io
import sqlite3
import zipfile
from contextlib import closing

import httpx
import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from prometheus_client.parser import text_string_to_metric_families
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi.checks import response_schema_conformance, status_code_conformance

from paceline.api.http.schemas import EXAMPLE_SPEC
from paceline.api.http.table import ordered
from paceline.search.plots import KINDS
from paceline.search.results.summary import summarise
from paceline.search.storage.trials import Trial
from paceline.search.tracking.links import save_run_ids
from tests.api import made_up
from tests.api.served import read_events
from tests.api.stand_in import AUTHORISED, listening, new_service
from tests.search import written


def test_a_study_started_elsewhere_is_served_with_the_command_lines_summary(client):
    study = made_up.study("older", 8)
    made_up.study("newer", 5, "running", budget=10)
    assert client.get("/studies/older").json() == summarise(study).model_dump() | {
        "mlflow_url": None,
        "data_name": "digits",
    }
    newer, older = client.get("/studies").json()
    assert (older["name"], newer["progress"], newer["rate"], newer["time_left"]) == ("older", 0.5, 60, 1)


def test_an_unknown_study_gets_404_with_the_nearest_name(client):
    written.admit("demo")
    response = client.get("/studies/demo2/trials")
    assert response.status_code == 404 and "did you mean demo?" in response.json()["detail"]


def test_a_study_of_a_newer_format_does_not_hide_the_others(client):
    written.admit("old")
    written.admit("new").set("format", 99)
    assert [study["name"] for study in client.get("/studies").json()] == ["old"]
    assert client.get("/studies/new").status_code == 409


def test_a_database_that_fails_gets_503_and_the_service_stays_up(tmp_path, monkeypatch, jobs_api):
    monkeypatch.setenv("PACELINE_STORAGE", f"sqlite:///{tmp_path}/studies.db")
    with (
        listening(new_service(jobs_api)) as url,
        httpx.Client(base_url=url, headers=AUTHORISED, trust_env=False) as api,
    ):
        assert api.post("/studies", json=EXAMPLE_SPEC, timeout=60).status_code == 202
        with closing(sqlite3.connect(tmp_path / "studies.db")) as database:
            database.execute("DROP TABLE studies")
        response = api.get("/studies")
        assert response.status_code == 503
        assert response.json()["detail"] == "the storage does not answer: no such table: studies"
        assert api.get("/healthz").status_code == 200


def test_pages_of_sorted_trials_join_up(client):
    trials = made_up.study("demo", 25).trials()
    pages = [client.get(f"/studies/demo/trials?sort=-params.eta&limit=10&offset={n}").json() for n in (0, 10, 20, 30)]
    assert {page["total"] for page in pages} == {25}
    etas = [trial["params"]["eta"] for page in pages for trial in page["trials"]]
    assert etas == sorted((trial.params["eta"] for trial in trials), reverse=True)
    pruned = client.get("/studies/demo/trials?state=pruned").json()["trials"]
    assert [trial["number"] for trial in pruned] == [trial.number for trial in trials if trial.state == "pruned"]
    for query, field in [("sort=valu", "sort"), ("limit=1001", "limit"), ("offset=-1", "offset")]:
        assert client.get(f"/studies/demo/trials?{query}").json()["problems"][0]["field"] == field


@given(st.lists(st.none() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=2)), st.sampled_from("- "))
def test_sorting_keeps_every_trial_and_puts_those_without_a_value_last(values, sign):
    trials = [
        Trial(0, "complete", {"x": x}, 0, 0, {}, 0, None, None, {}, {}, True, "sampler", None, False, None, 0, 0)
        for x in values
    ]
    numbers = sorted((x for x in values if isinstance(x, int | float)), reverse=sign == "-")
    words = sorted((x for x in values if isinstance(x, str)), reverse=sign == "-")
    found = [trial.params["x"] for trial in ordered(trials, f"{sign}params.x".strip())]
    assert found == numbers + words + [None] * values.count(None)


def test_csv_holds_every_trial_and_its_text_stays_text(client):
    study = made_up.study("demo", 60, "stopped")
    written.end(study, written.start(study, kind="=1+1", shift=-2.5), "failed", (), reason='@a,"b"\nc')
    response = client.get("/studies/demo/trials", headers={"Accept": "text/csv"})
    assert response.text == client.get("/studies/demo/trials?format=csv").text
    rows = list(csv.DictReader(io.StringIO(response.text)))
    assert [float(row["value"]) for row in rows[:60]] == [trial.value for trial in study.trials()[:60]]
    assert [rows[60][key] for key in ("params.kind", "params.shift", "reason")] == ["'=1+1", "-2.5", '\'@a,"b"\nc']


def test_a_trials_row_follows_it_to_its_end_and_not_into_a_new_study_of_that_name(client):
    def states():
        return [trial["state"] for trial in client.get("/studies/demo/trials").json()["trials"]]

    study = written.admit()
    written.set_state(study, "running")
    number = written.start(study)
    assert states() == ["running"]
    written.end(study, number)
    written.set_state(study, "stopped")
    assert states() == ["complete"]
    study.delete()
    written.add(written.admit(), "pruned")
    assert states() == ["pruned"]


def test_links_lead_to_mlflows_public_address(client):
    study = made_up.study("demo", 3)
    study.set("mlflow", {"experiment_id": "7", "run_id": "parent", "caught_up": True})
    save_run_ids(study, {1: "child"}, [1])
    run = "http://mlflow.test/#/experiments/7/runs/{}".format
    assert client.get("/studies/demo").json()["mlflow_url"] == run("parent")
    trial = client.get("/studies/demo/trials/1").json()
    assert (trial["mlflow_url"], trial["curve"]) == (run("child"), study.trials()[1].curve)
    assert client.get("/studies/demo/trials/0").json()["mlflow_url"] is None
    assert client.get("/studies/demo/trials/3").status_code == 404


def test_events_follow_a_study_to_its_end(client):
    study = written.admit()
    written.set_state(study, "running")
    written.add(study)
    running = written.start(study)
    with client.stream("GET", "/studies/demo/events") as response:
        events = read_events(response.iter_lines())
        kind, first = next(events)
        assert (kind, first["counts"]["running"]) == ("status", 1)
        written.end(study, running)
        written.add(study, "pruned")
        written.set_state(study, "finished")
        rest = list(events)
    assert [data["number"] for kind, data in rest if kind == "trial"] == [1, 2]
    assert rest[-1] == ("end", client.get("/studies/demo").json())


def test_plots_follow_the_study(client):
    study = written.admit()
    written.set_state(study, "stopped")
    assert [client.get(f"/studies/demo/plots/{kind}").json() for kind in KINDS] == [None] * len(KINDS)
    written.add(study, losses=[0.25])
    assert list(client.get("/studies/demo/plots/history").json()["data"][0]["y"]) == [0.25]


def test_the_model_is_a_zip_of_the_winners_folder(client):
    study = made_up.study("demo", 3)
    archive = zipfile.ZipFile(io.BytesIO(client.get("/studies/demo/model").content))
    assert {name: archive.read(name) for name in archive.namelist()} == {"weights.safetensors": b"weights"}
    study.model_store.clear()
    assert "PACELINE_STORE" in client.get("/studies/demo/model").json()["detail"]
    written.admit("unfinished")
    assert client.get("/studies/unfinished/model").status_code == 404


def test_metrics_count_studies_trials_and_requests(client):
    made_up.study("demo", 3, "running", budget=6)
    client.get("/studies/demo")
    families = text_string_to_metric_families(client.get("/metrics").text)
    samples = {(s.name, *sorted(s.labels.values())): s.value for family in families for s in family.samples}
    assert samples["paceline_studies", "running"] == 1
    assert samples["paceline_trials", "complete", "demo"] == 3
    assert samples["paceline_study_progress_ratio", "demo"] == 0.5
    assert samples["paceline_request_seconds_count", "200", "read_study"] == 1


def test_the_schemas_example_is_accepted(client):
    body = client.get("/openapi.json").json()["paths"]["/studies"]["post"]["requestBody"]["content"]
    assert body["application/json"]["example"] == EXAMPLE_SPEC
    assert client.post("/studies", json=EXAMPLE_SPEC).status_code == 202


@pytest.mark.parametrize("mode", schemathesis.GenerationMode)
def test_schemathesis_finds_no_server_error_and_no_undocumented_answer(client, url, mode):
    made_up.study("first", 12)
    schema = schemathesis.openapi.from_url(f"{url}/openapi.json", headers=AUTHORISED)
    checks = [not_a_server_error, status_code_conformance, response_schema_conformance]
    answered = set()

    def explore(operation):
        @settings(max_examples=12, suppress_health_check=list(HealthCheck), phases=[Phase.generate])
        @given(operation.as_strategy(generation_mode=mode), st.booleans())
        def send(case, of_stored_study):
            if of_stored_study and "name" in (case.path_parameters or {}):
                case.path_parameters["name"] = "first"
            response = case.call(headers=AUTHORISED)
            answered.add(response.status_code)
            case.validate_response(response, checks=checks)

        send()

    # The order keeps the stored study ended while its events are read, and alive until the last.
    operations = sorted((found.ok() for found in schema.get_all_operations()), key=lambda o: o.label[0] != "G")
    for operation in sorted(operations, key=lambda operation: operation.label.startswith("DELETE")):
        if mode == schemathesis.GenerationMode.POSITIVE or operation.query or operation.body:
            explore(operation)
    assert answered >= {404, 422}
