"""Connects to the user's Ray, or starts a private one that binds loopback and contacts nobody."""

import gc
import logging
import os
import secrets
import site
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

from paceline.models.errors import InputError
from paceline.models.home import USER_HOME, home
from paceline.search.storage.scratch import scratch_folder


def private_environment(folder: Path) -> dict[str, str]:
    """The variables for a Ray of our own, whose HOME is `folder`."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    # Without this file in its HOME, a head asks three clouds' metadata addresses where it runs.
    if not (folder / "ray_bootstrap_config.yaml").exists():
        (folder / "ray_bootstrap_config.yaml").write_text("{}\n")
    return {
        "HOME": str(folder),
        USER_HOME: str(Path.home()),
        "PACELINE_HOME": str(home()),
        "PYTHONUSERBASE": site.getuserbase(),
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # else Ray swaps 127.0.0.1 for the routable address
        "RAY_USAGE_STATS_ENABLED": "0",
    }


def foreground_environment() -> dict[str, str]:
    """More variables for a private Ray that nobody else joins, and whose user is waiting for it."""
    # At Ray's own 15, any other busy process all but halts the training.
    return {"RAY_worker_niceness": os.environ.get("RAY_worker_niceness", "0"), "RAY_AUTH_TOKEN": secrets.token_hex(32)}  # noqa: SIM112


def check_address() -> None:
    address = os.environ.get("RAY_ADDRESS", "")
    if "://" in address:
        raise InputError(
            f"RAY_ADDRESS: a study cannot be driven through {address.partition(':')[0]}://. Use "
            "`ray job submit -- paceline run STUDY`, or on a node of the cluster set it to the head's host:port"
        )


@contextmanager
def environment(variables: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            os.environ.pop(name, None)
            os.environ.update({} if value is None else {name: value})


@contextmanager
def connect() -> Iterator[bool]:
    """Yields whether the cluster is our own. Its processes end with the calling thread at the latest."""
    import ray

    from paceline.search.cluster import ray_internals

    if ray.is_initialized():
        yield False
        return
    undo, private = ExitStack(), not os.environ.get("RAY_ADDRESS")
    try:
        if private:
            undo.enter_context(ray_internals.on_loopback())
            undo.enter_context(ray_internals.without_start_hooks())
            ray_internals.forget_token()
            undo.callback(ray_internals.forget_token)
            variables = private_environment(home() / "ray") | foreground_environment()
            with environment(variables | {"RAY_enable_metrics_collection": "0"}), ray_internals.without_services():
                # Not under the home folder, because Ray's sockets need short paths.
                folder = undo.enter_context(scratch_folder(ray_internals.temporary_folder()))
                ray.init("local", include_dashboard=False, logging_level=logging.ERROR, _temp_dir=str(folder))
        else:
            ray.init(logging_level=logging.ERROR)
        yield private
    finally:
        # If another thread collected a Ray reference while Ray is half shut down, Ray would end the whole process.
        collecting = gc.isenabled()
        gc.disable()
        ray.shutdown()
        undo.close()
        if collecting:
            gc.enable()
