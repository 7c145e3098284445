"""Three ordinary networks, as people write them: an MLP, a CNN and a small transformer. All take images."""

import math

import torch
from torch import nn


def mlp(input_shape, num_classes, hidden=128, dropout=0.2):
    return nn.Sequential(
        nn.Flatten(),
        nn.Linear(math.prod(input_shape), hidden),
        nn.ReLU(),
        nn.Dropout(dropout),
        nn.Linear(hidden, hidden),
        nn.ReLU(),
        nn.Dropout(dropout),
        nn.Linear(hidden, num_classes),
    )


def cnn(input_shape, num_classes, width=16, dropout=0.2):
    channels, rows, columns = input_shape
    return nn.Sequential(
        nn.Conv2d(channels, width, 3, padding=1, bias=False),
        nn.BatchNorm2d(width),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Conv2d(width, 2 * width, 3, padding=1, bias=False),
        nn.BatchNorm2d(2 * width),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Dropout(dropout),
        nn.Flatten(),
        nn.Linear(2 * width * (rows // 4) * (columns // 4), num_classes),
    )


class RowTransformer(nn.Module):
    """Reads an image as a sequence of rows."""

    def __init__(self, input_shape, num_classes, width, layers, dropout):
        super().__init__()
        channels, rows, columns = input_shape
        self.embed = nn.Linear(channels * columns, width)
        self.position = nn.Parameter(0.02 * torch.randn(rows, width))
        self.layers = nn.Sequential(
            *(nn.TransformerEncoderLayer(width, 2, 2 * width, dropout, batch_first=True) for _ in range(layers))
        )
        self.output = nn.Linear(width, num_classes)

    def forward(self, x):
        tokens = self.embed(x.transpose(1, 2).flatten(2)) + self.position
        return self.output(self.layers(tokens).mean(1))


def transformer(input_shape, num_classes, width=32, layers=2, dropout=0.1):
    return RowTransformer(input_shape, num_classes, width, layers, dropout)
