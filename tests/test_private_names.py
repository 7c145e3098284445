"""The private names of other libraries that paceline uses. Run this first on a new release of any of them."""

from pkgutil import resolve_name

import pytest

USED = {
    "ray._common.utils:get_default_system_temp_dir": "search/cluster/connection.py",
    "ray._common.utils:get_ray_address_file": "api/embedded/ray_head.py",
    "ray._private.node:Node.start_api_server": "search/cluster/connection.py",
    "ray._private.node:Node.start_monitor": "search/cluster/connection.py",
    "ray._private.ray_constants:ENABLE_RAY_CLUSTER": "search/cluster/connection.py",
    "ray._private.utils:get_dashboard_dependency_error": "search/cluster/connection.py",
    "ray._raylet:AuthenticationTokenLoader": "search/cluster/connection.py",
    "ray.tune.execution.class_cache:DEFAULT_ENV_VARS": "search/cluster/fleet.py",
    "optuna:Study._get_trials": "search/sampling/sampler.py",
    "optuna:Trial._suggest": "search/tools/dry_run.py",
    "optuna.distributions:BaseDistribution._contains": "search/spec/space.py",
    "optuna.samplers:TPESampler._sample_relative": "search/sampling/sampler.py",
    "optuna.storages._rdb.models:TrialModel": "search/storage/writing.py",
    "torch:Tensor._version": "models/custom/constants.py",
}


@pytest.mark.parametrize("name", USED)
def test_private_name_is_still_there(name):
    try:
        resolve_name(name)
    except ImportError, AttributeError:
        pytest.fail(f"{USED[name]} uses {name}, which has moved", pytrace=False)
