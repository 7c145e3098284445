"""Reads the deployment files the way their own tools do."""

import json
import os
import re
import shlex
import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[2]
DOCKER = ROOT / "docker"
SECRETS = ("PACELINE_TOKEN", "RAY_AUTH_TOKEN", "POSTGRES_PASSWORD", "MLFLOW_DB_PASSWORD")


def compose_config(variables, file=DOCKER / "compose.yaml"):
    """The resolved file, with every profile and without the developer's own .env."""
    command = ["docker-compose", "--file", file, "--env-file", os.devnull, "--profile", "*", "config", "--format=json"]
    done = subprocess.run(command, env=variables | {"PATH": os.environ["PATH"]}, capture_output=True, text=True)
    if done.returncode:
        raise ValueError(done.stderr)
    return json.loads(done.stdout)


def instructions(target):
    """The Dockerfile's (keyword, argument) pairs that make a stage, beginning with those of its ancestors."""
    stages = {}
    for keyword, argument in re.findall(r"(?m)^([A-Z]+) (.*)", (DOCKER / "Dockerfile").read_text().replace("\\\n", "")):
        if keyword == "FROM":
            parent, _, name = argument.split()
            stage = stages[name] = list(stages.get(parent, []))
        else:
            stage.append((keyword, argument))
    return stages[target]


def image_environment(target):
    pairs = [pair for keyword, text in instructions(target) if keyword == "ENV" for pair in shlex.split(text)]
    return dict(pair.split("=", 1) for pair in pairs)


def pins(*names):
    text = "\n".join((DOCKER / "requirements" / f"{name}.txt").read_text() for name in names)
    return dict(line.split("==") for line in text.splitlines() if line and not line.startswith(("#", "--")))
