"""Tune's and Optuna's distributions, and the spec of a training function."""

import json

import numpy as np
import pytest
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution
from ray import tune

from paceline.search.cluster.placement import place
from paceline.search.errors import Conflict
from paceline.search.spec import domains
from paceline.search.spec.changes import extends, from_storage
from paceline.search.spec.own_space import own_space
from paceline.search.spec.study_spec import SpecError, parse_spec


def spec_of(**fields):
    return parse_spec({"name": "a", "train": "a.py:f"} | fields)


def distribution(domain):
    spec = spec_of(params={"x": domain})
    assert from_storage(json.loads(spec.model_dump_json())).model_dump() == spec.model_dump()
    return own_space(spec).distributions["x"]


@pytest.mark.parametrize(
    "domain",
    [
        tune.randint(1, 5),
        tune.lograndint(1, 5),
        tune.qrandint(2, 10, 2),
        tune.qrandint(1, 4),
        tune.quniform(0.2, 1, 0.2),
        tune.choice(["a", 3, None]),
        tune.choice(np.arange(3)),
    ],
)
def test_finite_distribution_has_the_values_that_tune_draws(domain):
    drawn = domain.sample(size=500, random_state=np.random.RandomState(0))
    rounded = [
        {round(v, 9) if isinstance(v, float) else v for v in vs} for vs in (drawn, domains.values(distribution(domain)))
    ]
    assert rounded[0] == rounded[1]


@pytest.mark.parametrize(
    ("domain", "expected"),
    [
        (tune.uniform(1, 5), FloatDistribution(1, 5)),
        (tune.loguniform(1, 100), FloatDistribution(1, 100, log=True)),
        (tune.grid_search([1, 2]), CategoricalDistribution([1, 2])),
        *((same, same) for same in (FloatDistribution(0, 4, step=1), IntDistribution(1, 9, log=True))),
        (IntDistribution(0, 1), IntDistribution(0, 1)),
        ({"low": 1, "high": 5}, IntDistribution(1, 5)),
        ({"low": 1.0, "high": 5}, FloatDistribution(1, 5)),
        ({"low": 0, "high": 1}, FloatDistribution(0, 1)),
    ],
)
def test_range_takes_whole_numbers_as_its_author_means(domain, expected):
    assert distribution(domain) == expected


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"data": "digits"}, "data: has no use beside `train`"),
        ({"model": "mlp"}, "model: has no use"),
        ({"folds": 3}, "folds: has no use"),
        ({"stop": {"training_iteration": 3}}, "stop: is only for a Tune function"),
        ({"scored_at": "best"}, "scored by what it returns"),
        ({"resources": {"gpus": 1.5}}, "resources.gpus: expected a whole number, or a fraction"),
        ({"resources": {"gpus": 1, "device": "cpu"}}, "contradicts"),
        ({"train": None, "data": "digits", "resources": {"gpus": 1}}, "gpus is only for `train`"),
        ({"train": None}, "data: is required"),
        ({"params": {"x": tune.randn()}}, "params.x: sample_from and randn have no bounds"),
        ({"params": {"x": tune.sample_from(len)}}, "params.x: sample_from and randn have no bounds"),
        ({"params": {"x": tune.choice([len, max])}}, "params.x"),
    ],
)
def test_spec_that_cannot_be_meant_is_refused(fields, message):
    with pytest.raises(SpecError, match=message):
        spec_of(**fields)


def test_functions_range_can_be_widened_only_in_its_own_kind():
    stored = spec_of(params={"x": {"low": 1, "high": 3}})
    assert extends(stored, spec_of(params={"x": {"low": 0, "high": 4}}))
    with pytest.raises(Conflict, match=r"params\.x\.whole"):
        extends(stored, spec_of(params={"x": {"low": 0.5, "high": 3}}))


@pytest.mark.parametrize(
    ("gpus", "workers", "threads"), [(None, 4, 8), (0.1, 40, 1), (0.25, 16, 2), (2, 2, 16), (0, 8, 8)]
)
def test_each_worker_gets_its_share_of_the_gpus_and_their_cores(gpus, workers, threads):
    placement = place(spec_of(resources={"gpus": gpus}), [{"CPU": 64, "GPU": 4}], False, True)
    assert (placement.present, placement.resources) == (workers, {"CPU": threads, "GPU": 1 if gpus is None else gpus})
