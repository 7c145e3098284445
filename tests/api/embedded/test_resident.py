import threading

import pytest

from paceline.api.embedded import resident
from paceline.api.embedded.servers import running_servers
from paceline.models.errors import InputError
from tests.processes import until


def test_a_resident_stays_while_it_has_a_service_or_work_and_then_leaves(monkeypatch):
    monkeypatch.setattr(resident, "LOOK_EVERY", 0.01)
    monkeypatch.setattr(resident, "LINGER", 0.5)
    busy, record = threading.Event(), resident.folder() / "server.json"
    thread = threading.Thread(target=resident.reside, args=["server", "here", threading.Event(), busy.is_set])
    with resident.service_lock():
        thread.start()
        until(record.exists)
        thread.join(0.7)
        assert resident.Resident("server", {}).address() == "here"
        busy.set()
    thread.join(0.7)
    assert thread.is_alive()
    busy.clear()
    thread.join(30)
    assert not thread.is_alive() and not record.exists()


def test_a_resident_that_cannot_start_points_to_its_log_and_a_stale_record_is_not_adopted():
    (resident.folder() / "absent.json").write_text('{"pid": 1, "born": 0, "address": "stale"}')
    with pytest.raises(resident.StartError, match=r"absent\.log"):
        resident.Resident("absent", {}).address()


def test_a_second_service_on_one_home_is_refused():
    with resident.service_lock(), pytest.raises(InputError, match="another `paceline serve`"), running_servers():
        pass
