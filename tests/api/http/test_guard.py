import httpx
import pytest

from paceline.api.http import guard
from paceline.api.jobs.ray_jobs import ray_token
from paceline.models.errors import InputError
from paceline.search.spec.parsing import MAX_BYTES
from tests.api.stand_in import SPEC, TOKEN
from tests.search import written


@pytest.mark.parametrize(
    "headers",
    [{}, {"Authorization": "Bearer wrong"}, {"Authorization": b"Bearer \xe9"}, {"Cookie": f"token={TOKEN}"}],
    ids=["none", "wrong", "not ascii", "cookie"],
)
def test_every_route_but_the_health_check_needs_the_token(client, url, headers):
    written.admit("demo")
    paths = client.get("/openapi.json").json()["paths"]
    routes = [(method, path.format(name="demo", number=0, kind="history")) for path in paths for method in paths[path]]
    assert len(routes) > 15
    with httpx.Client(base_url=url, headers=headers, trust_env=False) as stranger:
        for method, path in [*routes, ("get", "/openapi.json"), ("get", "/docs")]:
            assert stranger.request(method, path).status_code == (200 if path == "/healthz" else 401), path
    assert client.get("/studies/demo").json()["state"] == "queued"


def test_the_sign_in_page_is_public_and_may_load_nothing_from_elsewhere(client):
    del client.headers["Authorization"]
    page = client.get("/")
    assert "default-src 'self'" in page.headers["content-security-policy"]
    assert "frame-ancestors 'none'" in page.headers["content-security-policy"]
    assert client.get("/static/main.js").status_code == client.get("/static/plotly.js").status_code == 200
    assert client.get("/static/%2e%2e/guard.py").status_code == 404


def test_another_site_is_granted_nothing(client):
    origin = {"Origin": "http://127.0.0.1:1", "Access-Control-Request-Method": "POST"}
    for response in (client.options("/studies", headers=origin), client.post("/studies", json=SPEC, headers=origin)):
        assert not [name for name in response.headers if name.startswith("access-control") or name == "set-cookie"]


@pytest.mark.parametrize("chunked", [False, True])
def test_a_body_past_the_limit_is_refused_with_the_limit(client, chunked):
    body = b"#" * (MAX_BYTES + 1)
    response = client.post("/studies", content=iter([body]) if chunked else body)
    assert (response.status_code, response.json()["detail"]) == (413, "the request is larger than 256 KiB")


@pytest.mark.parametrize("chunked", [False, True])
def test_an_upload_past_the_limit_is_refused(client, monkeypatch, chunked):
    monkeypatch.setattr(guard, "MAX_UPLOAD", 1 << 20)
    form = client.build_request("POST", "/datasets", files={"file": ("big.csv", b"1,2\n" * 270_000)})
    body, headers = form.read(), {"Content-Type": form.headers["content-type"]}
    response = client.post("/datasets", content=iter([body]) if chunked else body, headers=headers)
    assert (response.status_code, response.json()["detail"]) == (413, "the request is larger than 1 MiB")


def test_the_generated_token_is_kept_where_only_its_owner_can_read_it(home):
    token = guard.service_token()
    assert len(token) == 64 and guard.service_token() == token == (home / "token").read_text()
    assert (home / "token").stat().st_mode & 0o777 == 0o600


def test_a_token_file_that_others_can_read_is_refused(home):
    guard.service_token()
    (home / "token").chmod(0o644)
    with pytest.raises(InputError, match="others can read"):
        guard.service_token()


def test_a_given_token_is_written_nowhere(home, monkeypatch):
    monkeypatch.setenv("PACELINE_TOKEN", "given\n")
    assert guard.service_token() == "given" and not home.exists()


def test_rays_token_is_found_where_ray_looks_for_it(tmp_path, monkeypatch):
    for name in ("RAY_AUTH_MODE", "RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    assert ray_token() is None
    (tmp_path / ".ray").mkdir()
    (tmp_path / ".ray/auth_token").write_text("default\n")
    (tmp_path / "other").write_text("named")
    assert ray_token() == "default"
    for name, value, expected in [
        ("RAY_AUTH_TOKEN_PATH", str(tmp_path / "other"), "named"),
        ("RAY_AUTH_TOKEN", "given", "given"),
        ("RAY_AUTH_MODE", "disabled", None),
    ]:
        monkeypatch.setenv(name, value)
        assert ray_token() == expected
