"""Every use of Ray's private names. `tests/test_private_names.py` fails plainly when one of them moves."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from ray._common import utils
from ray._private import node, ray_constants, worker
from ray._private import utils as private_utils
from ray._raylet import AuthenticationTokenLoader  # type: ignore[attr-defined]


def temporary_folder() -> str:
    return utils.get_default_system_temp_dir()


def address_file() -> Path:
    """Where `ray start` leaves the address of the head."""
    return Path(utils.get_ray_address_file(None))


def forget_token() -> None:
    """Ray reads its token once, and would present the last cluster's to the next."""
    AuthenticationTokenLoader.instance().reset_cache()


def on_loopback() -> AbstractContextManager[None]:
    """Ray has a variable for this, but reads it only when it is imported."""
    return _replaced(ray_constants, "ENABLE_RAY_CLUSTER", False)


def without_start_hooks() -> AbstractContextManager[None]:
    """`tune.with_parameters` would move its values into a private Ray, and lose them when that ends."""
    return _replaced(worker, "_post_init_hooks", [])


def without_autoscaler_notices() -> AbstractContextManager[None]:
    """A study asks for more workers than are up, which a cluster that cannot grow would print as an error."""
    return _replaced(ray_constants, "AUTOSCALER_EVENTS", 0)


@contextmanager
def without_services() -> Iterator[None]:
    """Leaves out the autoscaler, the usage reporter and the dashboard's imports, for which `ray.init` has no options.

    They do nothing for a private Ray, and take seconds of its start and its shutdown.
    """
    with (
        _replaced(node.Node, "start_monitor", lambda *_, **__: None),
        _replaced(node.Node, "start_api_server", lambda *_, **__: None),
        _replaced(private_utils, "get_dashboard_dependency_error", ImportError),  # as if its packages were missing
    ):
        yield


def with_ready_processes() -> AbstractContextManager[None]:
    """Tune sets a variable for Lightning in its actors. Without it, they take the processes that Ray has ready."""
    from ray.tune.execution import class_cache

    return _replaced(class_cache, "DEFAULT_ENV_VARS", {})


@contextmanager
def _replaced(owner: object, name: str, value: object) -> Iterator[None]:
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)
