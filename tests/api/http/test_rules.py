import json

import pytest
import yaml

from paceline.api.http.rules import SCHEMAS
from paceline.models.data.loading import load
from paceline.models.home import data_dir
from paceline.search.spec.parsing import PRESETS
from paceline.search.spec.study_spec import parse_spec
from paceline.search.studies import Studies
from tests.api.stand_in import SPEC
from tests.search import written

TABLE = "a,b,label\n" + "".join(f"{row},{row % 7},{'xy'[row % 2]}\n" for row in range(60))


@pytest.fixture(autouse=True)
def own_data_folder(tmp_path, monkeypatch, request):
    if not request.node.get_closest_marker("needs_data"):
        monkeypatch.setenv("PACELINE_DATA_DIR", str(tmp_path / "data"))
        data_dir().mkdir()


def refused(response):
    assert response.status_code == 422, response.text
    return "{field}: {cause}".format(**response.json()["problems"][0])


def test_bad_input_gets_422_with_the_field_and_the_cause_and_stores_nothing(client):
    for change, expected in [
        ({"params": {"eta": {"low": 0, "high": 1, "log": True}}}, "params.eta: a log range needs low > 0, got 0"),
        ({"params": {"etaa": 1}}, "params.etaa: unknown key; did you mean eta?"),
        ({"name": "a; touch b"}, "name: use up to 63 letters"),
        ({"budget": {"trials": 10**9}}, "budget.trials: input should be less than or equal to 100000"),
        ({"params": {"depth": 1000, "width": 1024}}, "params: the network could have"),
        ({"warm_start": "nothing"}, "warm_start: no study is named 'nothing'"),
        ({"model": "sresnett"}, "model: the service runs only installed models, not 'sresnett'; did you mean sresnet?"),
    ]:
        assert refused(client.post("/studies", json=SPEC | change)).startswith(expected)
    assert client.get("/studies").json() == []


def test_text_that_is_no_spec_is_refused(client):
    for body, kind, expected in [
        ("[" * 100 + "]" * 100, "yaml", "spec: may nest 16 levels"),
        ("a: &a [1]\nb: [" + "*a," * 100 + "]", "yaml", "spec: may nest 16 levels deep and use "),
        ("name: !!python/name:os.getcwd", "yaml", "spec: is not valid YAML"),
        ("[" * 100_000, "json", "spec: is not valid JSON"),
        (b"\xff\x00\xfe", "yaml", "spec: is not valid YAML"),
        ("words", "yaml", "spec: must hold keys and values"),
        ('{"name": "a", "data": "digits", "\\ud800": 1}', "json", "spec: "),
    ]:
        response = client.post("/studies", content=body, headers={"Content-Type": f"application/{kind}"})
        assert refused(response).startswith(expected)


def test_a_model_given_by_its_path_is_never_imported(client, tmp_path):
    (tmp_path / "nets.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    model = f"{tmp_path}/nets.py:build"
    written.set_state(written.admit("from-the-command-line", model=model), "stopped")
    for response in (
        client.post("/studies", json=SPEC | {"model": model}),
        client.post("/studies/from-the-command-line/resume"),
    ):
        assert refused(response).startswith("model: the service runs only installed models")
    assert not (tmp_path / "ran").exists()


def test_a_training_function_runs_only_by_its_installed_name(client, tmp_path, monkeypatch):
    (package := tmp_path / "site/mine-1.dist-info").mkdir(parents=True)
    (package / "METADATA").write_text("Name: mine\nVersion: 1\n")
    (package / "entry_points.txt").write_text("[paceline.train]\ntuned = mine:objective\n")
    monkeypatch.syspath_prepend(package.parent)
    written.set_state(Studies().admit(parse_spec({"name": "script", "train": "a.py:objective"})), "stopped")
    responses = [client.post("/studies/script/resume")]
    for train in ("a.py:objective", "mine:objective", "tuned --flag", "os:system id"):
        responses.append(client.post("/studies", json={"name": "demo", "train": train}))
    assert all(refused(one).startswith("train: the service runs only installed functions") for one in responses)

    started = client.post("/studies", json={"name": "demo", "train": "tuned", "objective": "f1", "maximize": ["f1"]})
    assert (started.json()["state"], started.json()["data_name"]) == ("queued", None)
    copy = client.post("/drafts", json={"text": json.dumps(started.json()["spec"]), "name": "copy"}).json()
    assert client.post("/studies", content=copy["completed"]).json()["spec"] == started.json()["spec"] | {
        "name": "copy"
    }


def test_data_outside_the_data_folder_is_refused_whether_or_not_it_exists(client, tmp_path):
    (tmp_path / "private.csv").write_text(TABLE)
    (data_dir() / "link.csv").symlink_to(tmp_path / "private.csv")
    for path in (f"{tmp_path}/private.csv", f"{tmp_path}/absent.csv", "../private.csv", "link.csv", "~/private.csv"):
        response = client.post("/studies", json=SPEC | {"data": {"path": path}})
        assert refused(response) == "data.path: must be an upload, or lie in the data folder (PACELINE_DATA_DIR)"
    for path in ("absent.csv", "upload:../studies", "upload:", "upload:" + "0" * 24, "a\0b", "a" * 4000):
        assert refused(client.post("/studies", json=SPEC | {"data": {"path": path}})).startswith("data.path: ")


def test_data_in_the_data_folder_is_accepted(client):
    (data_dir() / "mine.csv").write_text(TABLE)
    assert client.post("/studies", json=SPEC | {"model": "dbn", "data": {"path": "mine.csv"}}).status_code == 202


def test_a_service_without_the_data_folder_leaves_the_file_to_the_job(client, service):
    service.sees_data_folder = False
    assert client.post("/studies", json=SPEC | {"data": {"path": "on-the-nodes.npz"}}).status_code == 202


def test_an_upload_is_stored_once_under_a_harmless_name(client, service):
    first, second = (client.post("/datasets", files={"file": ("../../My table.CSV", TABLE)}) for _ in range(2))
    assert first.status_code == 201 and first.json() == second.json()
    assert service.studies.store.names() == [f"datasets/{first.json()['id']}/My_table.CSV"]
    spec = SPEC | {"model": "dbn", "data": {"path": first.json()["path"]}}
    assert client.post("/studies", json=spec).status_code == 202


def test_an_unusable_upload_is_refused_by_its_own_name(client, service):
    for name, content, expected in [("a.pkl", b"x", "file: its name must end with"), ("a.npz", b"x", "file: a.npz")]:
        assert refused(client.post("/datasets", files={"file": (name, content)})).startswith(expected)
    assert service.studies.store.names() == []


def test_models_are_listed_with_their_parameters(client):
    models = {model["name"]: model for model in client.get("/models").json()}
    assert models["sresnet"]["params"]["p_s"]["default"] == 0.8
    assert "val_loss" in models["dbn"]["metrics"]


def test_every_preset_is_accepted_as_it_is_served(client):
    presets = client.get("/presets").json()
    assert list(presets) == list(PRESETS)
    for text in presets.values():
        assert client.post("/studies", content=text).headers["location"] == f"/studies/{yaml.safe_load(text)['name']}"


@pytest.mark.parametrize(
    "name", ["digits", *(pytest.param(name, marks=pytest.mark.needs_data(name)) for name in ("usps", "mnist"))]
)
def test_the_schemas_known_in_advance_are_the_datas_own(name):
    assert load(name)[0].schema == SCHEMAS[name]
