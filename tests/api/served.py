"""A real `paceline serve` process, and a browser for its page."""

import json
import os
import re
import shutil
import subprocess
import sysconfig
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import psutil
from playwright.sync_api import sync_playwright

from tests.processes import free_port, until

SCRIPTS = Path(sysconfig.get_path("scripts"))
SETTINGS = ("PACELINE_STORAGE", "PACELINE_STORE", "PACELINE_TOKEN", "PACELINE_MLFLOW_URL", "MLFLOW_TRACKING_URI")


def read_events(lines):
    """Pairs of an event's name and data."""
    for line in lines:
        if line.startswith("event: "):
            kind = line.removeprefix("event: ")
        elif line.startswith("data: "):
            yield kind, json.loads(line.removeprefix("data: "))


class Served:
    def __init__(self, home, **variables):
        inherited = {name: value for name, value in os.environ.items() if name not in (*SETTINGS, "RAY_ADDRESS")}
        self.home, self.port, self.output = home, free_port(), home.with_suffix(".out")
        self.environment = inherited | {"PACELINE_HOME": str(home)} | variables

    def start(self):
        with self.output.open("w") as output:
            command = [SCRIPTS / "paceline", "serve", "--port", str(self.port)]
            self.process = subprocess.Popen(command, env=self.environment, stdout=output, stderr=output)
        until(lambda: "curl" in self.output.read_text() or self.process.poll() is not None)
        self.banner = self.output.read_text()
        assert self.process.poll() is None, self.banner
        self.url, self.ray_url, self.mlflow_url = re.findall(r"(?m)^(?:API and page|Ray|MLflow) +(\S+)", self.banner)
        self.token = self.environment.get("PACELINE_TOKEN") or (self.home / "token").read_text()
        headers = {"Authorization": f"Bearer {self.token}"}
        self.client = httpx.Client(base_url=self.url, headers=headers, timeout=180, trust_env=False)
        return self

    def ray_job(self, verb, *arguments):
        ray = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN_PATH": str(self.home / "serve/ray-token")}
        command = [SCRIPTS / "ray", "job", verb, "--address", self.ray_url, *arguments]
        output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        return subprocess.Popen(command, env=self.environment | ray, **output)

    def processes(self):
        """All that descend from this service or an earlier one of this home, whoever is their parent now."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.pid != os.getpid() and process.environ().get("PACELINE_HOME") == str(self.home):
                    found += [process, *process.children(recursive=True)]
        return list(set(found))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(90)
        for process in self.processes():
            with suppress(psutil.Error):
                process.kill()


@contextmanager
def chromium(program=None):
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program or shutil.which("chromium"))
        yield browser
        browser.close()


def sign_in(page, url, token):
    page.goto(url)
    page.get_by_label("Token").fill(token)
    page.get_by_role("button", name="Sign in").click()
    page.get_by_role("heading", name="Studies").wait_for()


def drop_file(page, file):
    zone = page.get_by_label("Drop your data")
    zone.wait_for()  # files can be set on a form that is still hidden
    zone.set_input_files(file)
