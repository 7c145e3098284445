"""From a file to a study, and from a study to answers for another file."""

import csv
import io
import json

import numpy as np
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from paceline.api.http.problems import readable
from paceline.api.http.uploads import harmless
from paceline.models.data.loading import load
from paceline.models.data.source import Files
from paceline.search.spec.study_spec import parse_spec
from tests.api.made_up import table
from tests.api.stand_in import SPEC
from tests.search import written
from tests.search.tracking.mirrored import trained


def upload(client, name="visits.csv", content=None):
    return client.post("/datasets", files={"file": (name, content or table())}).json()["path"]


def review(client, text="", **changes):
    return client.post("/drafts", json={"text": text} | changes).json()


def test_a_table_is_shown_until_its_label_is_picked_and_then_gets_the_defaults(client, service):
    draft = review(client, data={"path": upload(client)}, suggest_name=True)
    assert "data.label" in draft["problem"] and draft["labels"] == ["id", "size", "town", "day", "cost", "outcome"]
    assert draft["columns"][2] == {"name": "town", "cells": ["Ayr", "Bath", "Cork", "Ayr", "Bath"], "taken_for": None}

    draft = review(client, draft["text"], data={"label": "outcome"})
    roles = [column["taken_for"].partition(":")[0] for column in draft["columns"]]
    assert roles == ["left out", "number, with blanks", "category, of 3", "date", "number", "label"]
    assert (draft["name"], draft["task"], draft["spec"]["model"]) == ("visits", "classification", "mlp")
    assert service.studies.all() == []
    for name, text in [("visits", draft["text"]), ("twin", draft["completed"].replace("visits", "twin"))]:
        started = client.post("/studies", content=text).json()
        assert (started["spec"], started["data_name"]) == (draft["spec"] | {"name": name}, "visits.csv")
        assert client.post("/studies", content=text).status_code == 202
    assert review(client, draft["text"], suggest_name=True)["name"] == "visits-2"
    assert review(client, draft["text"], data={"label": "cost"})["task"] == "regression"


def test_a_table_without_a_header_goes_by_places(client):
    rows = "".join(f"{n % 2},{n * 7 % 13},{n * 5 % 11}.5\n" for n in range(90))
    draft = review(client, data={"path": upload(client, content=rows), "label": "first"}, suggest_name=True)
    assert draft["labels"] == ["first", "last"]
    assert [column["taken_for"] for column in draft["columns"]] == ["label", "number", "number"]


@pytest.mark.parametrize("dump", [yaml.safe_dump, json.dumps, lambda spec: json.dumps(spec, indent="\t"), str])
def test_a_new_file_keeps_the_rest_of_a_spec_however_it_is_laid_out(client, dump):
    data = {"path": "upload:gone", "label": "cost", "task": "regression", "validation": 0.3, "test": 0.2}
    spec, path = {"name": "old", "model": "dbn", "data": data}, upload(client)
    draft = review(client, dump(spec), data={"path": path}, name="2024")
    assert yaml.safe_load(draft["text"]) == spec | {"name": "2024", "data": data | {"path": path}}
    assert client.post("/studies", content=dump(yaml.safe_load(draft["text"]))).status_code == 202


def test_a_copied_spec_is_shown_short_and_is_the_same(client):
    stored = client.post("/studies", json=SPEC | {"confirm": "none", "budget": {"time": "1m"}}).json()["spec"]
    draft = review(client, json.dumps(stored), suggest_name=True)
    assert parse_spec(yaml.safe_load(draft["completed"])).model_dump(mode="json") == stored | {"name": "demo-2"}
    assert "when" not in draft["completed"]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"data": {"label": "outcom"}}, "visits.csv has no column 'outcom'"),
        ({"data": {"label": "town", "task": "regression"}}, "visits.csv, row 2, column 'town'"),
        ({"data": {"label": "outcome"}, "objective": "val_mae"}, "objective: val_mae does not suit this data"),
    ],
)
def test_a_fault_in_the_data_is_refused_by_the_files_name_before_a_study_exists(client, service, fields, cause):
    spec = fields | {"name": "demo", "data": fields["data"] | {"path": upload(client)}}
    response = client.post("/studies", json=spec)
    assert response.status_code == 422 and response.json()["detail"].startswith(cause), response.text
    assert review(client, json.dumps(spec))["problem"] == response.json()["detail"]
    assert service.studies.all() == []


def test_a_draft_reads_no_file_outside_the_data_folder(client, tmp_path):
    (tmp_path / "private.csv").write_text(table())
    draft = review(client, data={"path": str(tmp_path / "private.csv")}, name="a")
    assert draft["problem"].startswith("data.path: must be an upload") and draft["columns"] == []


@pytest.mark.parametrize("text", ["a: [", "[1]", '{"name": "\\ud800"}', "data: {path: !!binary aGk=}", "data: .nan"])
def test_text_that_is_no_spec_is_a_drafts_problem(client, text):
    assert review(client, text, suggest_name=True)["problem"]


@pytest.mark.parametrize("name", ["数据.csv", "Данные.CSV", "डेटा.csv", "données.csv"])
def test_an_upload_keeps_its_name_in_any_script(client, name):
    draft = review(client, data={"path": upload(client, name), "label": "outcome"}, suggest_name=True)
    assert client.post("/studies", content=draft["text"]).json()["data_name"] == name


@given(st.text(max_size=300))
def test_any_name_becomes_one_that_a_disk_takes(stem):
    name = harmless(f"{stem}.csv")
    assert name.endswith(".csv") and name[0] not in "._" and len(name.encode()) < 255 and not {*"/\\\0"} & {*name}


def test_only_temporary_folders_are_taken_out_of_messages():
    assert readable("see /var/tmp/tmp1a_2b3c4/a.csv, row 2") == "see a.csv, row 2"
    assert readable("/srv/data/tmp/a.csv is empty") == "/srv/data/tmp/a.csv is empty"


@pytest.mark.parametrize("label", ["outcome", "cost"])
def test_predictions_are_the_models_own_in_the_files_order(client, tmp_path, label):
    (tmp_path / "visits.csv").write_text(table())
    dataset = load(Files(path=str(tmp_path / "visits.csv"), label=label))[0]
    predictor, study = trained("mlp", dataset, epochs=1), written.admit()
    predictor.save(tmp_path / "model")
    study.set("origin", {"reading": {"label": [label], "columns": [], "left_out": {}, "rows": {}}})
    (tmp_path / "new.csv").write_text(table(12_000))  # larger than any other request may be

    def predict(query="", content=None):
        file = "新.csv", content or (tmp_path / "new.csv").read_bytes()
        return client.post(f"/studies/demo/predict{query}", files={"file": file})

    assert predict().status_code == 404
    written.crown(study, written.add(study), {})
    written.set_state(study, "finished")
    study.model_store.upload(tmp_path / "model")
    header, *rows = csv.reader(io.StringIO(predict("?proba=true" * (label == "outcome")).text))
    expected = predictor.predict(tmp_path / "new.csv")
    if label == "cost":
        assert header == ["cost"] and np.array_equal(np.array(rows, np.float32), expected)
    else:
        assert header == ["outcome", "P(=well)", "P(ill)"]
        assert [row[0] for row in rows] == [text.replace("=", "'=") for text in expected]
        shares = np.array([row[1:] for row in rows], float)
        assert shares == pytest.approx(predictor.predict_proba(tmp_path / "new.csv"), abs=1e-6)
    assert predict(content="size,town\n1,Ayr\n").json()["detail"].startswith("新.csv lacks the training data's columns")


def test_a_model_whose_code_is_not_installed_does_not_predict(client):
    study = written.admit(model="nets.py:build")
    written.crown(study, written.add(study), {})
    study.model_store.put("model.json", b"{}")
    response = client.post("/studies/demo/predict", files={"file": ("a.csv", table())})
    assert response.json()["detail"].startswith("model: the service runs only installed models")
