"""An ordinary Ray Tune script. `python tune_script.py` runs it under Tune, and tune.yaml under paceline."""

import tempfile
from pathlib import Path

import torch
from ray import tune
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def train(config):
    x, y = map(torch.tensor, load_digits(return_X_y=True))
    x = x.float() / 16
    batches = DataLoader(TensorDataset(x[:1400], y[:1400]), batch_size=64, shuffle=True)
    net = nn.Sequential(nn.Linear(64, config["width"]), nn.ReLU(), nn.Linear(config["width"], 10))
    optimizer, first = torch.optim.RMSprop(net.parameters(), lr=config["lr"]), 0
    if checkpoint := tune.get_checkpoint():
        with checkpoint.as_directory() as folder:
            state = torch.load(Path(folder, "state.pt"))
        net.load_state_dict(state["net"])
        optimizer.load_state_dict(state["optimizer"])
        first = state["epoch"] + 1
    for epoch in range(first, config["epochs"]):
        for inputs, labels in batches:
            optimizer.zero_grad()
            nn.functional.cross_entropy(net(inputs), labels).backward()
            optimizer.step()
        accuracy = (net(x[1400:]).argmax(1) == y[1400:]).float().mean().item()
        with tempfile.TemporaryDirectory() as folder:
            state = {"net": net.state_dict(), "optimizer": optimizer.state_dict(), "epoch": epoch}
            torch.save(state, Path(folder, "state.pt"))
            tune.report({"accuracy": accuracy}, checkpoint=tune.Checkpoint.from_directory(folder))


if __name__ == "__main__":
    space = {"lr": tune.loguniform(1e-4, 1e-1), "width": tune.choice([32, 128]), "epochs": 8}
    settings = tune.TuneConfig(metric="accuracy", mode="max", num_samples=24)
    print(tune.Tuner(train, param_space=space, tune_config=settings).fit().get_best_result().config)
