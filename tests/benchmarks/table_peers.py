"""What paceline's `mlp` is compared with. Each peer gets its splits, and returns its predictions for the test rows.

A prediction is a value for each row, or each class's probability. Peers that tune do so on the validation rows, or
over the same folds where paceline takes folds.
"""

import copy
import multiprocessing
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import optuna
import pandas as pd
from optuna.storages import JournalStorage
from optuna.storages.journal import JournalFileBackend
from sklearn.metrics import log_loss, root_mean_squared_error

from paceline.models.data import encoding

CORES = 2


@dataclass
class Table:
    x: pd.DataFrame  # with categories as such
    y: np.ndarray
    parts: list  # the rows to train on and those to validate on, for each fold
    test_x: pd.DataFrame
    classes: int  # 0 for a regression

    @classmethod
    def of(cls, dataset, test, folds):
        def frame(x):
            columns, start = {}, 0
            for column in dataset.schema.encoding:
                own = x[:, start : (start := start + encoding.width([column]))]
                codes = np.where(own.any(1), own.argmax(1), -1)
                category = column.kind == "category"
                columns[f"c{start}"] = pd.Categorical.from_codes(codes, range(own.shape[1])) if category else own[:, 0]
            return pd.DataFrame(columns or x.astype(np.float32)).rename(columns=str)

        rows = np.split(np.arange(len(dataset.y)), [dataset.train_size])
        parts = [dataset.fold(folds, number) for number in range(folds)] if folds > 1 else [rows]
        return cls(frame(dataset.x), dataset.y.squeeze(), parts, frame(test.x), len(dataset.schema.classes))

    def loss(self, y, predicted):
        if self.classes:
            return log_loss(y, predicted / predicted.sum(1, keepdims=True), labels=range(self.classes))
        return root_mean_squared_error(y, predicted)

    def predict(self, model):
        return (model.predict_proba if self.classes else model.predict)(self.test_x)

    def filled(self):
        """Both frames, with medians for blank numbers."""
        medians = self.x.iloc[self.parts[0][0]].median(numeric_only=True)
        return self.x.fillna(medians), self.test_x.fillna(medians)


def boosting(table, seconds):
    from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor

    kind = HistGradientBoostingClassifier if table.classes else HistGradientBoostingRegressor
    return table.predict(kind(random_state=0).fit(table.x, table.y))


def tuned(objective, table, seconds):
    """The best trial of a process for each core."""
    with tempfile.TemporaryDirectory() as folder:
        storage = JournalStorage(JournalFileBackend(str(Path(folder, "journal"))))
        optuna.create_study(study_name="peer", storage=storage)
        with multiprocessing.get_context("spawn").Pool(CORES) as pool:
            pool.starmap(_optimize, [(objective, table, storage, time.time() + seconds, seed) for seed in range(CORES)])
        return optuna.load_study(study_name="peer", storage=storage).best_trial


def _optimize(objective, table, storage, end, seed):
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    sampler = optuna.samplers.TPESampler(seed=seed, multivariate=True, constant_liar=True)
    pruner = optuna.pruners.MedianPruner(n_warmup_steps=3)
    study = optuna.load_study(study_name="peer", storage=storage, sampler=sampler, pruner=pruner)
    study.optimize(lambda trial: objective(trial, table), timeout=max(end - time.time(), 0.1))


def _lightgbm(table, **settings):
    import lightgbm

    kind = lightgbm.LGBMClassifier if table.classes else lightgbm.LGBMRegressor
    return kind(subsample_freq=1, verbose=-1, random_state=0, **settings)


def _lightgbm_trial(trial, table):
    import lightgbm

    for name, low, high in (("learning_rate", 0.01, 0.3), ("reg_lambda", 1e-3, 100), ("reg_alpha", 1e-4, 10)):
        trial.suggest_float(name, low, high, log=True)
    for name in ("subsample", "colsample_bytree"):
        trial.suggest_float(name, 0.4, 1)
    trial.suggest_int("num_leaves", 2, 256, log=True)
    trial.suggest_int("min_child_samples", 2, 100, log=True)
    losses, rounds = [], []
    for train, validation in table.parts:
        model = _lightgbm(table, n_estimators=3000, n_jobs=1, **trial.params)
        x, y, stop = table.x.iloc[validation], table.y[validation], lightgbm.early_stopping(50, verbose=False)
        model.fit(table.x.iloc[train], table.y[train], eval_X=x, eval_y=y, callbacks=[stop])
        losses.append(table.loss(y, (model.predict_proba if table.classes else model.predict)(x)))
        rounds.append(model.best_iteration_ * len(table.y) / len(train))
    trial.set_user_attr("rounds", round(np.mean(rounds)))
    return np.mean(losses)


def lightgbm(table, seconds):
    """Tuned by Optuna with early stopping, then refitted on all rows."""
    best = tuned(_lightgbm_trial, table, 0.96 * seconds)
    return table.predict(_lightgbm(table, n_estimators=best.user_attrs["rounds"], **best.params).fit(table.x, table.y))


def realmlp(table, seconds):
    """Its authors' tuned defaults. Each core trains seed after seed while there is time, and all are averaged."""
    with multiprocessing.get_context("spawn").Pool(CORES) as pool:
        runs = pool.starmap(_realmlp_seeds, [(table, time.time() + seconds, core) for core in range(CORES)])
    return np.mean([predicted for run in runs for predicted in run], 0)


def _realmlp_seeds(table, end, seed):
    import torch

    torch.jit.script = lambda function: function  # which pytabkit uses, and torch no longer has
    from pytabkit import RealMLP_TD_Classifier, RealMLP_TD_Regressor

    (x, test_x), predictions = table.filled(), []
    # Its authors advise these two changes where the metric is the log-loss.
    kind, more = RealMLP_TD_Regressor, {}
    if table.classes:
        kind, more = RealMLP_TD_Classifier, {"val_metric_name": "cross_entropy", "use_ls": False}

    def fit(epochs):
        train, validation = table.parts[seed % len(table.parts)]
        model, start = kind(random_state=seed, n_epochs=epochs, n_threads=1, device="cpu", **more), time.time()
        model.fit(x.iloc[train], table.y[train], X_val=x.iloc[validation], y_val=table.y[validation])
        return (model.predict_proba if table.classes else model.predict)(test_x), time.time() - start

    fit(1)
    epoch = fit(4)[1] / 4
    while (epochs := min(int((end - time.time()) / epoch), 256)) == 256 or not predictions:  # else a shorter schedule
        predicted, took = fit(max(epochs, 1))
        predictions.append(predicted)
        seed, epoch = seed + CORES, took / max(epochs, 1)
    return predictions


def _mlp_trial(trial, table):
    import torch
    from torch import nn

    torch.set_num_threads(1)
    torch.manual_seed(trial.number)
    (train, validation), frames = table.parts[0], table.filled()
    x, test_x = (torch.tensor(pd.get_dummies(frame).to_numpy(np.float32)) for frame in frames)
    x, test_x = ((own - x[train].mean(0)) / x[train].std(0).clamp_min(1e-6) for own in (x, test_x))
    mean, sd = table.y[train].mean(), table.y[train].std()
    y = torch.tensor(table.y if table.classes else ((table.y - mean) / sd)[:, None])
    width, rate = trial.suggest_int("width", 32, 512, log=True), trial.suggest_float("dropout", 0, 0.5)
    blocks = [(nn.LazyLinear(width), nn.ReLU(), nn.Dropout(rate)) for _ in range(trial.suggest_int("depth", 1, 4))]
    net = nn.Sequential(*(layer for block in blocks for layer in block), nn.LazyLinear(table.classes or 1))
    net(x[:2])
    eta, decay = trial.suggest_float("eta", 3e-4, 1e-2, log=True), trial.suggest_float("decay", 1e-5, 0.1, log=True)
    optimizer = torch.optim.AdamW(net.parameters(), eta, weight_decay=decay, fused=True)
    criterion, best = nn.CrossEntropyLoss() if table.classes else nn.MSELoss(), (np.inf, 0, None)
    for epoch in range(200):
        net.train()
        for rows in torch.tensor(train)[torch.randperm(len(train))].split(256 if len(train) > 2000 else 32):
            optimizer.zero_grad()
            criterion(net(x[rows]), y[rows]).backward()
            optimizer.step()
        with torch.no_grad():
            loss = criterion(net.eval()(x[validation]), y[validation]).item()
        best = (loss, epoch, copy.deepcopy(net)) if loss < best[0] else best
        trial.report(best[0], epoch)
        if trial.should_prune():
            raise optuna.TrialPruned
        if epoch >= best[1] + 16:
            break
    with torch.no_grad():
        outputs = best[2](test_x).double()
    trial.set_user_attr(
        "test", (outputs.softmax(1) if table.classes else outputs[:, 0] * float(sd) + float(mean)).tolist()
    )
    return best[0]


def plain_mlp(table, seconds):
    """Tuned by Optuna with its median pruner, at the best epoch of its best trial."""
    return np.array(tuned(_mlp_trial, table, seconds).user_attrs["test"])
