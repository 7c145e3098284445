import httpx
import pytest

from tests.api import stand_in


@pytest.fixture
def jobs_api():
    with stand_in.Cluster() as cluster:
        yield cluster
        cluster.shutdown()


@pytest.fixture
def service(jobs_api, monkeypatch):
    monkeypatch.setattr("paceline.api.http.snapshots.LIFE", 0)  # so that a test reads what it has just written
    return stand_in.new_service(jobs_api)


@pytest.fixture
def url(service):
    with stand_in.listening(service) as address:
        yield address


@pytest.fixture
def client(url):
    with httpx.Client(base_url=url, headers=stand_in.AUTHORISED, timeout=60, trust_env=False, verify=False) as client:
        yield client
