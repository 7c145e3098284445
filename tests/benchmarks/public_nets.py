"""Convolutional networks of the usual published shapes. `CASES` gives each one's input."""

import torch
from torch import nn
from torch.nn import functional

CASES = {
    "lenet": (3, 32, 32),
    "five_by_five": (1, 28, 28),
    "small_norm": (1, 8, 8),
    "wide_pair": (1, 28, 28),
    "resnet20": (3, 32, 32),
    "separable": (3, 32, 32),
    "Dense": (3, 32, 32),
    "all_convolutional": (1, 28, 28),
}


def lenet(num_classes):
    maps = nn.Conv2d(3, 6, 5), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(6, 16, 5), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()
    return nn.Sequential(
        *maps, nn.Linear(400, 120), nn.ReLU(), nn.Linear(120, 84), nn.ReLU(), nn.Linear(84, num_classes)
    )


def five_by_five(num_classes):
    first, second = (
        (nn.Conv2d(1, 10, 5), nn.MaxPool2d(2), nn.ReLU()),
        (nn.Conv2d(10, 20, 5), nn.Dropout2d(), nn.MaxPool2d(2)),
    )
    return nn.Sequential(
        *first,
        *second,
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(320, 50),
        nn.ReLU(),
        nn.Dropout(),
        nn.Linear(50, num_classes),
    )


def _unit(inputs, outputs, size=3, stride=1, groups=1):
    return nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False), nn.BatchNorm2d(outputs)


def small_norm(num_classes):
    maps = *_unit(1, 16), nn.ReLU(), *_unit(16, 32), nn.ReLU(), nn.MaxPool2d(2)
    return nn.Sequential(*maps, nn.Flatten(), nn.Linear(512, num_classes))


def wide_pair(num_classes):
    maps = nn.Conv2d(1, 32, 3), nn.ReLU(), nn.Conv2d(32, 64, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Dropout(0.25)
    return nn.Sequential(
        *maps, nn.Flatten(), nn.Linear(9216, 128), nn.ReLU(), nn.Dropout(), nn.Linear(128, num_classes)
    )


class _Residual(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        stride = outputs // inputs
        self.body = nn.Sequential(*_unit(inputs, outputs, 3, stride), nn.ReLU(inplace=True), *_unit(outputs, outputs))
        self.skip = nn.Sequential(*_unit(inputs, outputs, 1, stride) if stride > 1 else ())

    def forward(self, x):
        h = self.body(x)
        h += self.skip(x)
        return functional.relu(h)


def resnet20(num_classes):
    widths = [16] * 4 + [32] * 3 + [64] * 3
    blocks = map(_Residual, widths[:-1], widths[1:], strict=True)
    return nn.Sequential(
        *_unit(3, 16), nn.ReLU(), *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, num_classes)
    )


def separable(num_classes):
    layers = [*_unit(3, 16), nn.SiLU()]
    for inputs, outputs, stride in ((16, 32, 2), (32, 32, 1), (32, 64, 2), (64, 64, 1)):
        layers += [*_unit(inputs, inputs, 3, stride, inputs), nn.SiLU(), *_unit(inputs, outputs, 1), nn.SiLU()]
    return nn.Sequential(*layers, nn.AvgPool2d(8), nn.Flatten(), nn.Linear(64, num_classes))


def all_convolutional(num_classes):
    layers = []
    for inputs, outputs, stride in ((1, 12, 1), (12, 12, 2), (12, 24, 1), (24, 24, 2), (24, 24, 1)):
        layers += [nn.Conv2d(inputs, outputs, 3, stride, 1), nn.LeakyReLU(0.1), nn.Dropout(0.1)]
    return nn.Sequential(*layers, nn.Conv2d(24, num_classes, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten())


class Dense(nn.Module):
    def __init__(self, num_classes):
        super().__init__()
        self.stem, self.output = nn.Conv2d(3, 16, 3, 2, 1), nn.Linear(64, num_classes)
        self.layers = nn.ModuleList(nn.Sequential(*_unit(16 + 12 * count, 12), nn.GELU()) for count in range(4))

    def forward(self, x):
        h = self.stem(x).tanh()
        for layer in self.layers:
            h = torch.cat([h, layer(h)], 1)
        return self.output(functional.adaptive_avg_pool2d(h, 1).view(len(h), -1))
