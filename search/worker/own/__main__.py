"""The process in which a training function runs. `process.py` starts it."""

import faulthandler
import gc
import os
import random
import signal
import subprocess
import sys
import traceback
from multiprocessing.connection import Connection
from typing import Any

from paceline.models.errors import InputError
from paceline.search.imports import uncollected

with uncollected():
    import numpy as np
    import optuna

    from paceline.search.worker.own import objective
    from paceline.search.worker.own.folders import guard_links
    from paceline.search.worker.own.function import Function
    from paceline.search.worker.own.session import Ended, Session

PASSING = ("out of memory", "MemoryError", "ModuleNotFoundError", "No space left")  # causes that lie with the machine


def _seed(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    if torch := sys.modules.get("torch"):
        torch.manual_seed(seed)
    os.environ["PACELINE_SEED"] = str(seed)


def _run(function: Function, loaded: Any, session: Session) -> tuple[str, str | None]:
    job = session.job
    stays = os.environ.get("RAY_CHDIR_TO_TRIAL_DIR") == "0" and function.folder.is_dir()
    os.chdir(function.folder if stays else job.folder)
    os.environ.update(PACELINE_TRIAL_DIR=str(job.folder), TUNE_ORIG_WORKING_DIR=str(function.folder))
    _seed(job.seed)
    try:
        try:
            if job.config is None:
                objective.call(loaded, session)
            else:
                sys.modules[f"{__package__}.trainable"].call(loaded, session, function.stop)
        except Ended as ending:
            if ending.state != "complete":
                return ending.state, None
        return session.conclude(), None
    except optuna.TrialPruned:
        return "pruned", None
    except InputError as error:
        return "failed", str(error)
    except (Exception, SystemExit, KeyboardInterrupt) as error:
        traceback.print_exc()
        return "failed", function.describe(error)


def main() -> None:
    # It ends this process, with all that the function has started, once the worker's pipe closes.
    subprocess.Popen(["/bin/sh", "-c", "read _; kill -9 0"])
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    faulthandler.enable(all_threads=False)
    faulthandler.register(signal.SIGUSR1, all_threads=False)
    line = Connection(int(sys.argv[1]))
    os.set_inheritable(line.fileno(), False)
    function, tuned = line.recv()
    try:
        if tuned:
            with uncollected():
                from paceline.search.worker.own import trainable  # noqa: F401
        _seed(0)  # what the script draws as it loads, such as a split, is then the same on every worker
        loaded = function.load()
    except InputError as error:
        line.send(("unloadable", str(error)))
        return
    guard_links()
    line.send(("ready",))
    while True:
        state, reason = _run(function, loaded, Session(line, line.recv()))
        if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized() and state != "failed":
            gc.collect()
            torch.cuda.empty_cache()  # for the trials that share the GPU
        sys.stdout.flush()
        line.send(("end", state, reason, any(cause in (reason or "") for cause in PASSING)))


if __name__ == "__main__":
    main()
