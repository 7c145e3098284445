"""The head has two cores. The autoscaler can add one node, with a GPU and one core."""

import json
import os
import secrets
import subprocess
import sys
import sysconfig

import pytest

from paceline.search.cluster.connection import private_environment
from paceline.search.cluster.nodes import SILENT
from tests.deploy.files import ROOT

pytestmark = [pytest.mark.cluster, pytest.mark.needs_program("bwrap")]


def test_study_asks_the_autoscaler_for_a_gpu_and_takes_the_cpu_only_when_refused(tmp_path):
    variables = private_environment(tmp_path) | {
        "PATH": os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]]),
        "RAY_AUTH_TOKEN": secrets.token_hex(),
        "RAY_USAGE_STATS_REPORT_URL": "off",
    }
    apart = ["bwrap", "--dev-bind", "/", "/", "--proc", "/proc", "--unshare-pid", "--unshare-net", "--die-with-parent"]
    command = [*apart, "--bind", tmp_path, "/tmp/ray", sys.executable, "-m", "tests.deploy.autoscaled"]
    done = subprocess.run(command, cwd=ROOT, env=variables, capture_output=True, text=True, timeout=180)
    assert not done.returncode, done.stderr
    assert json.loads(done.stdout.splitlines()[-1]) == [
        ["2 CPU cores", 0],
        ["a worker needs 3 CPU cores, which no node of the cluster has, and none was added", 0],
        ["a GPU and 1 CPU core", 1],
        # The autoscaler has been killed.
        ["a worker needs a GPU and 2 CPU cores, which no node of the cluster has, and " + SILENT, 1],
    ]
