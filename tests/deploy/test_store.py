"""The store behaves alike in a folder and in a bucket of a real S3 server."""

import json
import re
import secrets
import select
import socket
import socketserver
import subprocess
import threading
import time
from contextlib import ExitStack

import pytest
from pyarrow import fs
from ray import cloudpickle

from paceline.search.storage.file_store import Store
from paceline.search.worker.actor import check_store


def free_ports(count):
    with ExitStack() as held:
        return [held.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


@pytest.fixture(scope="module")
def bucket(tmp_path_factory):
    folder, secret = tmp_path_factory.mktemp("s3"), secrets.token_hex()
    user = {"name": "user", "credentials": [{"accessKey": "key", "secretKey": secret}], "actions": ["Admin"]}
    (folder / "users.json").write_text(json.dumps({"identities": [user]}))
    names = [f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]
    ports = dict(zip(names, free_ports(len(names)), strict=True))
    command = ["weed", "server", "-dir=.", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false"]
    command += ["-master.volumeSizeLimitMB=64", "-volume.max=32", "-volume.minFreeSpace=0"]
    command += ["-s3", "-s3.config=users.json", "-s3.port.iceberg=0", *(f"-{name}={ports[name]}" for name in ports)]
    endpoint = f"127.0.0.1:{ports['s3.port']}"
    with (
        (folder / "log").open("w") as log,
        subprocess.Popen(command, cwd=folder, stdout=log, stderr=log) as server,
        pytest.MonkeyPatch.context() as patch,
    ):
        try:
            patch.setenv("AWS_ACCESS_KEY_ID", "key")
            patch.setenv("AWS_SECRET_ACCESS_KEY", secret)
            patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
            while not is_open(ports["s3.port"]):
                assert server.poll() is None, (folder / "log").read_text()
                time.sleep(0.2)
            options = {"endpoint_override": endpoint, "scheme": "http", "region": "us-east-1"}
            fs.S3FileSystem(allow_bucket_creation=True, **options).create_dir("bucket")
            yield "s3://bucket/paceline?" + "&".join(f"{name}={value}" for name, value in options.items())
        finally:
            server.kill()


def is_open(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture(
    params=["folder", pytest.param("s3", marks=[pytest.mark.cluster, pytest.mark.needs_program("weed")])],
)
def store(request, tmp_path):
    return Store(request.getfixturevalue("bucket") if request.param == "s3" else str(tmp_path)) / secrets.token_hex(4)


def test_file_is_read_back_as_last_written_whatever_its_suffix(store):
    for content in (secrets.token_bytes(12 << 20), b"short", b""):
        store.put("data.gz", content)
        assert store.get("data.gz") == content
    assert store.names() == ["data.gz"]


def test_what_was_never_written_is_absent_and_can_be_deleted(store):
    store.delete("absent")
    store.clear()
    assert (store.get("absent"), store.names()) == (None, [])


def test_deleting_and_clearing_spare_the_neighbours(store):
    for name in ("model-1/a", "model-1/deep/b", "model-10/a", "model-10/b"):
        store.put(name, name.encode())
    (store / "model-1").clear()
    (store / "model-10").delete("b")
    assert store.names() == ["model-10/a"]


def test_folder_survives_upload_and_download(store, tmp_path):
    (tmp_path / "sent/code").mkdir(parents=True)
    (tmp_path / "sent/code/a b+ü.py").write_text("code")
    store.upload(tmp_path / "sent")
    store.download(tmp_path / "received")
    assert (tmp_path / "received/code/a b+ü.py").read_text() == "code"


def test_store_as_ray_sends_it_to_a_worker_sees_the_drivers_probe(store):
    store.put("probe", b"token")
    sent = cloudpickle.loads(cloudpickle.dumps(store))
    assert check_store(sent, "token") is None


@pytest.mark.cluster
@pytest.mark.needs_program("weed")
def test_bucket_that_refuses_the_credentials_is_an_error_and_not_an_empty_store(bucket):
    stranger = Store(bucket.replace("s3://", "s3://key:wrong@"))
    for attempt in (lambda: stranger.get("file"), lambda: stranger.put("file", b"content"), stranger.names):
        with pytest.raises(OSError):
            attempt()


@pytest.mark.cluster
@pytest.mark.needs_program("weed")
def test_bucket_that_is_out_of_reach_for_a_while_costs_only_that_while(bucket):
    (port,), real = free_ports(1), int(re.search(r"127.0.0.1:(\d+)", bucket)[1])

    class Relay(socketserver.BaseRequestHandler):
        def handle(self):
            with socket.create_connection(("127.0.0.1", real)) as server:
                while data := (source := select.select([self.request, server], [], [])[0][0]).recv(2**16):
                    (server if source is self.request else self.request).sendall(data)

    def serve_late():
        time.sleep(3)
        relays.append(socketserver.ThreadingTCPServer(("127.0.0.1", port), Relay))
        relays[0].daemon_threads = True
        relays[0].serve_forever()

    relays, store = [], Store(bucket.replace(f":{real}", f":{port}"))
    threading.Thread(target=serve_late, daemon=True).start()
    store.put("late", b"content")
    assert store.get("late") == b"content"
    relays[0].shutdown()
