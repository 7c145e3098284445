"""An ordinary training script. `python nets.py` trains it once; `paceline run study.yaml` searches its settings."""

import math

import torch
from sklearn.datasets import load_digits
from torch import nn


def build(input_shape, num_classes, hidden=128, dropout=0.2):
    return nn.Sequential(
        nn.Flatten(),
        nn.Linear(math.prod(input_shape), hidden),
        nn.GELU(),
        nn.Dropout(dropout),
        nn.Linear(hidden, num_classes),
    )


loss = nn.CrossEntropyLoss(label_smoothing=0.05)


def top2(outputs, targets):
    return (outputs.topk(2).indices == targets[:, None]).any(1).float().mean()


metrics = {"top2": top2}


def main():
    images, labels = load_digits(return_X_y=True)
    x, y = torch.tensor(images / 16, dtype=torch.float32), torch.tensor(labels)
    model = build((64,), 10)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, weight_decay=0.01)
    for _ in range(20):
        for rows in torch.randperm(1500).split(64):
            optimizer.zero_grad()
            loss(model(x[rows]), y[rows]).backward()
            optimizer.step()
    print(f"top-2 accuracy: {top2(model.eval()(x[1500:]), y[1500:]):.1%}")


if __name__ == "__main__":
    main()
