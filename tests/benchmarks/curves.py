"""Learning curves of small S-ResNets: recorded once at quasi-random settings, then interpolated to any other."""

import dataclasses
import json
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from multiprocessing import get_context

import numpy as np
from scipy.stats import qmc

from paceline.models import registry
from paceline.models.data.dataset import Dataset
from paceline.models.data.loading import load
from paceline.models.device import prepare
from paceline.models.training.cohort import Cohort, Member
from paceline.models.training.subsets import DeviceData
from paceline.search.spec.parsing import read_spec
from paceline.search.spec.study_spec import Range, StudySpec

# Changes to the presets. Their ranges and schedules stay; `usps` shrinks to what a CPU trains in seconds.
SMALL = ["params.width=8", "params.dense=32", "params.batch_size=64", "params.epochs=20"]
TASKS = {  # the preset, its changes, and how many curves to record
    "digits": ("digits", [], 512),
    "usps-6": ("usps", [*SMALL, "params.depth=6"], 512),
    "usps-54": ("usps", SMALL, 256),
}
MODEL = registry.find("sresnet")
USPS_ROWS = 960
NEIGHBOURS = 24
WORST_LOSS = 10.0  # stands for any higher one, and for NaN


def with_defaults(preset, *overrides):
    """A preset's search, with the default pruner in place of its own."""
    return read_spec(preset, ["confirm=none", f"pruner={StudySpec.model_fields['pruner'].default}", *overrides])[0]


def task_spec(task):
    preset, changes, _ = TASKS[task]
    return with_defaults(preset, *changes)


def ranges(spec):
    return {name: domain for name, domain in spec.params.items() if isinstance(domain, Range)}


def to_unit(spec, values):
    def share(value, domain):
        scale = np.log if domain.log else float
        return (scale(value) - scale(domain.low)) / (scale(domain.high) - scale(domain.low))

    return np.array([share(values[name], domain) for name, domain in ranges(spec).items()])


def from_unit(spec, point):
    return {
        name: float(d.low * (d.high / d.low) ** share if d.log else d.low + (d.high - d.low) * share)
        for (name, d), share in zip(ranges(spec).items(), point, strict=True)
    }


def _dataset(spec):
    data, _ = load(spec.data)
    if spec.data != "usps":
        return data
    rows = np.r_[:USPS_ROWS, data.train_size : len(data.y)]
    halved = data.x[rows].reshape(-1, 1, 8, 2, 8, 2).mean((3, 5), dtype=np.float32)
    return Dataset(dataclasses.replace(data.schema, input_shape=(1, 8, 8)), halved, data.y[rows], USPS_ROWS)


def record(task, folder):
    """Pairs of settings and validation losses by epoch. Trains those that the folder lacks, on all cores."""
    file = folder / f"{task}.jsonl"
    folder.mkdir(parents=True, exist_ok=True)
    rows = [json.loads(line) for line in file.read_text().splitlines()] if file.exists() else []
    spec, count = task_spec(task), TASKS[task][2]
    points = qmc.Sobol(len(ranges(spec)), rng=0).random_base2(count.bit_length())[len(rows) : count]
    settings = [from_unit(spec, point) for point in points]
    with ProcessPoolExecutor(mp_context=get_context("spawn")) as pool, file.open("a") as lines:
        for row in zip(settings, pool.map(partial(train, task), settings, range(len(rows), count)), strict=True):
            rows.append(row)
            print(json.dumps(row), file=lines, flush=True)
    return rows[:count]


@cache
def _data(task):
    return DeviceData(_dataset(task_spec(task)), MODEL.scaling, prepare(False, 1))


def train(task, values, seed):
    """A real trial's validation losses."""
    member = Member(MODEL.params(**task_spec(task).values(values)), seed)
    cohort = Cohort(MODEL, member, _data(task), 1)
    slot = cohort.add(member)
    return [cohort.train_epoch()[slot]["val_loss"] for _ in range(member.params.epochs)]


class Interpolated:
    """A Gaussian process for each epoch's log loss, plus noise like its leave-one-out errors on trials as good."""

    def __init__(self, spec, rows):
        from sklearn.gaussian_process import GaussianProcessRegressor, kernels

        self._spec, self._points = spec, np.array([to_unit(spec, values) for values, _ in rows])
        logs = np.log(np.fmin([curve for _, curve in rows], WORST_LOSS)).T  # [epochs, trials]
        self._means, scales, weights, errors = logs.mean(1), [], [], []
        for centred in logs - self._means[:, None]:
            shape = kernels.Matern(np.ones(self._points.shape[1]), (0.2, 20), nu=2.5)
            with warnings.catch_warnings(action="ignore"):  # a setting with no effect ends at the longest scale
                fit = GaussianProcessRegressor(0.3 * shape + kernels.WhiteKernel(0.03)).fit(self._points, centred)
            scales.append(fit.kernel_.k1.k2.length_scale)
            weights.append(fit.alpha_ * fit.kernel_.k1.k1.constant_value)
            errors.append(fit.alpha_ / np.diag(np.linalg.inv(fit.kernel_(self._points))))
        self._scales, self._weights, self._errors = map(np.array, (scales, weights, errors))
        self._finals = logs[-1] - self._errors[-1]
        self.explained = 1 - self._errors[-1].var() / logs[-1].var()

    def _log_curve(self, values):
        r = np.sqrt(5 * self._scales**-2 @ np.square(self._points - to_unit(self._spec, values)).T)
        return self._means + (self._weights * (1 + r + r * r / 3) * np.exp(-r)).sum(1)

    def expected(self, values):
        """The last epoch's loss without a seed's luck."""
        return float(np.exp(self._log_curve(values)[-1]))

    def __call__(self, values, seed):
        curve = self._log_curve(values)
        alike = self._errors[:, np.abs(self._finals - curve[-1]).argsort()[:NEIGHBOURS]]
        mixture = np.random.default_rng(seed).normal(0, NEIGHBOURS**-0.5, NEIGHBOURS)
        return np.exp(curve + (alike - alike.mean(1, keepdims=True)) @ mixture).tolist()


class Synthetic:
    """A bowl over the spec's ranges. A larger `lambda2` learns more slowly, so the best settings do not lead early."""

    def __init__(self, spec):
        self._spec, self._left = spec, 1 - np.arange(1, spec.params["epochs"] + 1) / spec.params["epochs"]

    def expected(self, values):
        return 0.05 + float(np.square(to_unit(self._spec, values) - 0.7).mean())

    def __call__(self, values, seed):
        slowness = 1 + 0.1 * np.log10(values["lambda2"] / self._spec.params["lambda2"].low)
        noise = np.random.default_rng(seed).lognormal(0, 0.02, len(self._left))
        return ((self.expected(values) + 0.2 * slowness * self._left**2) * noise).tolist()
