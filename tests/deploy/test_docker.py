import os
import shutil
import subprocess
import tomllib

import pytest
import requests
import yaml
from packaging.requirements import Requirement

from tests.deploy.files import DOCKER, ROOT, SECRETS, compose_config, image_environment, instructions, pins

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
GIVEN = {name: f"value-of-{name}" for name in SECRETS}

needs_compose = pytest.mark.needs_program("docker-compose")
each_target = pytest.mark.parametrize("target", ["cpu", "cuda"])


@pytest.mark.needs_program("hadolint")
def test_hadolint_passes_the_dockerfile_and_fails_a_worse_one():
    def lint(text):
        return subprocess.run(["hadolint", "-"], input=text, capture_output=True, text=True)

    dockerfile = (DOCKER / "Dockerfile").read_text()
    assert (lint(dockerfile).returncode, lint(dockerfile).stdout) == (0, "")
    assert "DL3002" in lint(dockerfile.replace("USER 10001:10001", "USER root")).stdout


@each_target
def test_locks_satisfy_every_dependency_of_the_project(target):
    locked, project = pins("common", target), PROJECT["project"]
    for wanted in map(Requirement, project["dependencies"] + project["optional-dependencies"]["postgres"]):
        assert wanted.name in locked and locked[wanted.name] in wanted.specifier, f"{wanted}: run docker/lock"


def test_images_and_the_package_have_the_projects_python():
    version = (ROOT / ".python-version").read_text().strip()
    assert f"\nFROM python:{version}." in (DOCKER / "Dockerfile").read_text()
    assert PROJECT["project"]["requires-python"] == f">={version}"


def test_build_context_holds_what_the_wheel_and_the_image_are_made_of():
    admitted = [line[1:] for line in (ROOT / ".dockerignore").read_text().splitlines() if line.startswith("!")]
    copied = [text.split()[0] for target in ("cpu", "cuda") for word, text in instructions(target) if word == "COPY"]
    packed = [*PROJECT["tool"]["hatch"]["build"]["targets"]["wheel"]["only-include"], PROJECT["project"]["readme"]]
    for path in [*packed, *(path for path in copied if not path.startswith("--from"))]:
        assert (ROOT / path).exists() and any(f"{path}/".startswith(f"{name}/") for name in admitted), path
    assert not any("docker/.env".startswith(name) for name in admitted)


@each_target
def test_image_gives_ray_no_cause_and_no_address_to_call_home(target):
    variables = image_environment(target)
    assert ("COPY", f"docker/ray_bootstrap_config.yaml {variables['HOME']}/") in instructions(target)
    assert yaml.safe_load((DOCKER / "ray_bootstrap_config.yaml").read_text()) == {}
    assert (variables["RAY_USAGE_STATS_ENABLED"], variables["MLFLOW_DISABLE_TELEMETRY"]) == ("0", "true")
    with pytest.raises(requests.exceptions.MissingSchema):
        requests.Request("POST", variables["RAY_USAGE_STATS_REPORT_URL"]).prepare()


@needs_compose
def test_compose_accepts_the_file_and_refuses_a_misspelt_key(tmp_path):
    assert set(compose_config(GIVEN)["services"]) == {"postgres", "mlflow", "head", "worker", "worker-gpu", "api"}
    (tmp_path / "compose.yaml").write_text((DOCKER / "compose.yaml").read_text().replace("shm_size", "shm-size"))
    with pytest.raises(ValueError, match="shm-size"):
        compose_config(GIVEN, tmp_path / "compose.yaml")


@needs_compose
@pytest.mark.parametrize("secret", SECRETS)
def test_compose_does_not_start_without_a_secret(secret):
    with pytest.raises(ValueError, match=secret):
        compose_config(GIVEN | {secret: ""})


@needs_compose
def test_every_service_has_a_health_check_and_publishes_only_to_loopback():
    for name, service in compose_config(GIVEN)["services"].items():
        assert service["healthcheck"]["test"], name
        assert {port["host_ip"] for port in service.get("ports", [])} <= {"127.0.0.1"}, name
        assert name == "postgres" or service["image"].startswith(f"paceline:{PROJECT['project']['version']}-")


def test_up_generates_private_secrets_once_and_keeps_other_settings(tmp_path):
    shutil.copy(DOCKER / "up", tmp_path)
    (tmp_path / "docker").write_text('#!/bin/sh\necho "$@" >>calls\n')
    (tmp_path / "docker").chmod(0o755)
    (settings := tmp_path / ".env").write_text("WORKERS=3")

    def up():
        path = f"{tmp_path}{os.pathsep}{os.defpath}"
        subprocess.run([tmp_path / "up", "--no-color"], env={"PATH": path}, check=True, capture_output=True)
        return dict(line.split("=") for line in settings.read_text().split())

    first = up()
    assert first["WORKERS"] == "3" and settings.stat().st_mode & 0o077 == 0
    assert len({first[name] for name in SECRETS if len(first[name]) == 48}) == len(SECRETS)
    assert up() == first
    assert (tmp_path / "calls").read_text().startswith("compose up --build --wait --no-color\n")
