"""Runs a paceline command on a private Ray with one GPU: a pretend one, or one that PyTorch cannot use.

python -m tests.pretend.cluster pretend|unusable run digits
"""

import os
import sys
from functools import partial
from unittest.mock import patch

import ray

from paceline.api.cli.commands import main

if __name__ == "__main__":
    os.environ["TRITON_INTERPRET"] = "1"
    hook = {"worker_process_setup_hook": "tests.pretend.install"} if sys.argv[1] == "pretend" else {}
    with patch.object(ray, "init", partial(ray.init, num_gpus=1, runtime_env=hook)):
        sys.exit(main(sys.argv[2:]))
