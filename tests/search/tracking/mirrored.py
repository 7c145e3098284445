"""Winners for a mirror to log, and a check of what it wrote."""

import math

import torch

from paceline.models import registry
from paceline.models.predictor import Predictor
from paceline.models.training import heads
from paceline.models.training.cohort import Cohort, Member
from paceline.models.training.subsets import DeviceData
from paceline.search.tracking import trial_run_id
from tests.search import written

STATUS = {
    "complete": "FINISHED",
    "pruned": "KILLED",
    "diverged": "KILLED",
    "failed": "FAILED",
    "running": "RUNNING",
    "waiting": "SCHEDULED",
}


def trained(name, dataset, head="softmax", **params):
    model = registry.find(name)
    member = Member(model.params(**params), seed=0)
    cohort = Cohort(model, member, DeviceData(dataset, model.scaling, torch.device("cpu")), 1)
    cohort.add(member)
    for _ in range(member.params.epochs):
        cohort.train_epoch()
    return Predictor(model, member.params, dataset.schema, head, heads.export_members(cohort, [0], head))


def finish(study, digits, model):
    predictor, folder, test = digits
    number = written.add(study)
    (study.store / model).upload(folder)
    written.crown(study, number, predictor.evaluate(test), model)
    written.set_state(study, "finished")


def catch_up(mirror):
    assert any(mirror.update() for _ in range(100))


def assert_agree(client, study):
    """Returns the parent run, and the trials' runs by number."""
    place = study.attrs()["mlflow"]
    runs = client.search_runs([place["experiment_id"]])
    [parent] = [run for run in runs if "mlflow.parentRunId" not in run.data.tags]
    runs = sorted((run for run in runs if run is not parent), key=lambda run: int(run.data.tags["paceline.trial"]))
    assert parent.info.run_id == place["run_id"] and parent.data.tags["paceline.state"] == study.status().state
    for run, trial in zip(runs, study.trials(), strict=True):
        assert run.info.run_id == trial_run_id(study, trial.number)
        assert run.data.tags["mlflow.parentRunId"] == parent.info.run_id
        assert (run.info.status, run.data.tags["paceline.state"]) == (STATUS[trial.state], trial.state)
        assert {name: float(run.data.params[name]) for name in trial.params} == trial.params
        history = sorted(client.get_metric_history(run.info.run_id, "val_loss"), key=lambda metric: metric.step)
        logged = [(metric.step, None if math.isnan(metric.value) else metric.value) for metric in history]
        assert logged == list(enumerate(trial.curve.get("val_loss", []), 1))
    return parent, runs
