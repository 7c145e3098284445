"""Runs the Compose file's services as plain processes, with its commands, variables, volumes and health checks.

Each gets from Linux what a container would: a host name and address on a private network with no way out, the image's
user, and a read-only system with a /tmp of its own. The installed Python stands in for the image.
"""

import json
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import time
from pathlib import Path

import psutil

from tests.deploy.files import DOCKER, ROOT, image_environment, instructions

PATIENCE = 180  # seconds
PROGRAMS = ("bwrap", "curl", "docker-compose", "initdb", "ip", "nsenter", "postgres", "psql", "unshare")
PROXY_PROGRAMS = ("chromium", "nginx", "openssl")

# What the postgres image's entry point does on its first start.
POSTGRES = """
set -e
export PGDATA=/var/lib/postgresql/data PGHOST=/tmp PGUSER=$POSTGRES_USER
initdb --no-sync --encoding=UTF8 --username=$POSTGRES_USER --pwfile=<(echo $POSTGRES_PASSWORD)
echo 'host all all all scram-sha-256' >>$PGDATA/pg_hba.conf
postgres -h '' -k /tmp &
until pg_isready --quiet --dbname=postgres; do sleep 0.1; done
psql --dbname=postgres --command="CREATE DATABASE $POSTGRES_USER"
for file in /docker-entrypoint-initdb.d/*.sql; do psql --set=ON_ERROR_STOP=1 --file=$file; done
kill $! && wait
exec postgres -h '*' -k /tmp
"""

# A proxy as docs/service.md describes it, with a certificate of its own.
NGINX = """
user root; daemon off; master_process off; pid nginx.pid; error_log stderr; events {{}}
http {{
    access_log off; client_max_body_size 1g;
    client_body_temp_path t; proxy_temp_path t; fastcgi_temp_path t; uwsgi_temp_path t; scgi_temp_path t;
    server {{
        listen 127.0.0.1:8443 ssl; ssl_certificate proxy.crt; ssl_certificate_key proxy.key;
        location /tools/paceline/ {{ proxy_pass http://{upstream}/; }}
    }}
}}
"""


class Network:
    """A network namespace, which lasts as long as this process holds it open."""

    def __init__(self):
        self._holder = subprocess.Popen(["unshare", "--net", "cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        os.write(self._holder.stdin.fileno(), b"\n")
        assert self._holder.stdout.readline(), "unshare --net failed"
        self.pid = self._holder.pid
        self.enter = ["nsenter", "--net", "--target", str(self.pid)]

    def ip(self, *commands):
        subprocess.run([*self.enter, "ip", "-batch", "-"], input="\n".join(commands), text=True, check=True)

    def close(self):
        self._holder.communicate()


class Topology:
    def __init__(self, config, folder):
        self.services, self.folder = config["services"], folder
        self.addresses, self._prefixes, self._processes = {}, {}, {}
        self._host = Network()
        self._networks = [self._host]
        self._host.ip("link set lo up", "link add name switch up type bridge", "address add 10.0.0.1/24 dev switch")
        (folder / "hosts").write_text("127.0.0.1 localhost\n")

    def start(self, service, host=None, own_volumes=False):
        """`host` names a replica. With `own_volumes` it gets empty folders in place of the shared ones."""
        host, settings = host or service, self.services[service]
        self._prefixes[host] = [*self._plug_in(host).enter, *self._sandbox(host, settings, own_volumes)]
        command = ["bash", "-c", POSTGRES] if service == "postgres" else settings["command"]
        with (self.folder / f"{host}.log").open("w") as log:
            self._processes[host] = subprocess.Popen([*self._prefixes[host], *command], stdout=log, stderr=log)

    def start_proxy(self, service):
        """Returns the service's address behind it, which only a browser from `chromium_program` can reach."""
        (folder := self.folder / "proxy").mkdir()
        upstream = f"{self.addresses[service]}:{self.services[service]['ports'][0]['target']}"
        (folder / "nginx.conf").write_text(NGINX.format(upstream=upstream))
        request = "req -x509 -newkey rsa:2048 -noenc -subj /CN=localhost -keyout proxy.key -out proxy.crt"
        subprocess.run(["openssl", *request.split()], cwd=folder, check=True, capture_output=True)
        command = [*self._host.enter, "nginx", "-e", "stderr", "-p", folder, "-c", "nginx.conf"]
        with (self.folder / "proxy.log").open("w") as log:
            self._processes["proxy"] = subprocess.Popen(command, stdout=log, stderr=log)
        self.wait("the proxy listens", (folder / "nginx.pid").exists)
        return "https://127.0.0.1:8443/tools/paceline/"

    def chromium_program(self):
        (program := self.folder / "chromium").write_text(
            f'#!/bin/sh\nexec {shlex.join(self._host.enter)} chromium "$@"'
        )
        program.chmod(0o755)
        return program

    def await_health(self, service, host=None):
        check = self.services[service]["healthcheck"]["test"][1:]
        self.wait(f"{host or service} is healthy", lambda: not self.run(host or service, *check).returncode)

    def run(self, host, *command):
        """With the host's network, files and variables."""
        return subprocess.run([*self._prefixes[host], *command], capture_output=True, text=True, timeout=PATIENCE)

    def processes(self, host):
        return psutil.Process(self._processes[host].pid).children(recursive=True)

    def kill(self, host):
        process = self._processes.pop(host)
        process.kill()  # and with it everything in its process namespace
        process.wait()

    def request(self, service, path, body=None, headers=()):
        """The status and body that a client gets from the service's published port."""
        port = self.services[service]["ports"][0]
        published = f"{port['host_ip']}:{port['published']}"
        command = [*self._host.enter, "curl", "-sS", "--noproxy", "*", "--max-time", "60", "-w", "%{http_code}"]
        command += ["--connect-to", f"{published}:{self.addresses[service]}:{port['target']}"]
        command += ["--json", json.dumps(body)] if body else []
        command += [f"-H{header}" for header in headers]
        answer = subprocess.run([*command, f"http://{published}{path}"], stdout=subprocess.PIPE, check=True).stdout
        with (self.folder / "responses.log").open("ab") as log:
            log.write(answer + b"\n")
        return int(answer[-3:]), answer[:-3]

    def wait(self, what, condition):
        deadline = time.monotonic() + PATIENCE
        while not (value := condition()):
            ended = [host for host, process in self._processes.items() if process.poll() is not None]
            if ended or time.monotonic() > deadline:
                logs = "".join(f"\n--- {log.name}\n{tail(log)}" for log in sorted(self.folder.glob("*.log")))
                raise AssertionError(f"gave up waiting until {what}; ended: {ended}{logs}")
            time.sleep(0.4)
        return value

    def close(self):
        for host in list(self._processes):
            self.kill(host)
        for network in self._networks:
            network.close()

    def _plug_in(self, host):
        self._networks.append(network := Network())
        number = len(self._networks)
        address = self.addresses[host] = f"10.0.0.{number}"
        self._host.ip(f"link add name port{number} up master switch type veth peer name eth0 netns {network.pid}")
        network.ip("link set lo up", f"address add {address}/24 dev eth0", "link set eth0 up")
        with (self.folder / "hosts").open("a") as hosts:
            hosts.write(f"{address} {host}\n")
        return network

    def _sandbox(self, host, settings, own_volumes):
        own, image = self.folder / "hosts.d" / host, instructions("cpu")
        (own / "tmp").mkdir(parents=True)
        user, group = dict(image)["USER"].split(":")
        programs = [Path(shutil.which(name)) for name in ("postgres", "curl")]
        path = [sysconfig.get_path("scripts"), *(str(program.parent) for program in programs), os.defpath]
        variables = image_environment("cpu") | settings["environment"] | {"PATH": os.pathsep.join(path)}
        variables["PYTHONPATH"] = str(ROOT / ".pkg")  # this checkout, whichever one is installed
        # A container has its own share of the processor. Here a worker at Ray's niceness would get next to none.
        variables["RAY_worker_niceness"] = "0"
        (own / "passwd").write_text(f"paceline:x:{user}:{group}::{variables['HOME']}:/bin/sh\n")

        options = ["--unshare-user", "--unshare-pid", "--unshare-uts", "--unshare-ipc", "--die-with-parent"]
        options += ["--uid", user, "--gid", group, "--hostname", host, "--proc", "/proc", "--dev", "/dev"]
        options += ["--size", settings.get("shm_size", 64 << 20), "--tmpfs", "/dev/shm", "--bind", own / "tmp", "/tmp"]
        system = ["/usr", "/bin", "/lib", "/lib64", "/etc", "/sys", sys.prefix, sys.base_prefix, ROOT]
        for folder in [*system, programs[0].resolve().parents[1], programs[0].parent]:
            options += ["--ro-bind-try", folder, folder]
        options += ["--ro-bind", self.folder / "hosts", "/etc/hosts", "--ro-bind", own / "passwd", "/etc/passwd"]
        for source, target in (text.split()[-2:] for keyword, text in image if keyword == "COPY"):
            if target.startswith(variables["HOME"]):
                options += ["--ro-bind", DOCKER.parent / source, Path(target, Path(source).name)]
        for volume in settings["volumes"]:
            source = Path(volume["source"])
            if volume["type"] == "volume":
                (source := (own if own_volumes else self.folder) / "volumes" / source).mkdir(
                    parents=True, exist_ok=True
                )
            options += ["--ro-bind" if volume.get("read_only") else "--bind", source, volume["target"]]
        options += ["--remount-ro", "/", "--chdir", dict(image)["WORKDIR"], "--clearenv"]
        options += [word for name, value in variables.items() for word in ("--setenv", name, value)]
        return ["bwrap", *map(str, options)]


def tail(log):
    return log.read_text(errors="replace")[-2500:]
