"""The private names of other libraries that paceline uses. Run this first on a new release of any of them."""

from pkgutil import resolve_name

import pytest

USED = {
    "search/cluster/ray_internals.py": [
        "ray._common.utils:get_default_system_temp_dir",
        "ray._common.utils:get_ray_address_file",
        "ray._private.node:Node.start_api_server",
        "ray._private.node:Node.start_monitor",
        "ray._private.ray_constants:AUTOSCALER_EVENTS",
        "ray._private.ray_constants:ENABLE_RAY_CLUSTER",
        "ray._private.utils:get_dashboard_dependency_error",
        "ray._private.worker:_post_init_hooks",
        "ray._raylet:AuthenticationTokenLoader",
        "ray.tune.execution.class_cache:DEFAULT_ENV_VARS",
    ],
    "search/worker/own/trainable.py": [
        "ray.train._internal.session:_session",
        "ray.tune:Trainable._setup_logdir",
        "ray.tune.registry:_ParameterRegistry",
    ],
    "search/storage/writing.py": [
        "optuna.storages._rdb.models:TrialModel",
        "optuna.storages.journal._storage:JournalOperation.SET_TRIAL_INTERMEDIATE_VALUE",
    ],
    "models/custom/dropout.py": ["torch.nn.functional:_in_projection_packed"],
    "models/torch_internals.py": [
        "torch:Tensor._version",
        "torch:ops.aten.add.Tensor._schema",
        "torch.utils._python_dispatch:TorchDispatchMode._should_skip_dynamo",
    ],
}


@pytest.mark.parametrize(("user", "name"), [(user, name) for user, names in USED.items() for name in names])
def test_private_name_is_still_there(user, name):
    try:
        resolve_name(name)
    except ImportError, AttributeError:
        pytest.fail(f"{user} uses {name}, which has moved", pytrace=False)
