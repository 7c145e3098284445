"""Averages networks' outputs, and picks the networks whose average does best (Caruana et al. 2004)."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from paceline.models.activity import beat

PARTS = 4  # of the rows, each of which judges the picks that were made on the others

type Cost = Callable[[Tensor, Tensor], tuple[float, ...]]  # of outputs and targets. Less is better


def mean_outputs(outputs: Tensor, task: str) -> Tensor:
    """Of [members, rows, outputs]. Classes are averaged as probabilities, and given back as logits."""
    if task == "multilabel":
        return outputs.double().sigmoid().mean(0).logit(1e-15).float()
    if task == "classification":
        return outputs.log_softmax(2).logsumexp(0) - math.log(len(outputs))
    return outputs.mean(0)


@dataclass(frozen=True)
class Picker:
    task: str
    cost: Cost
    candidates: Tensor  # [networks, rows, outputs]
    targets: Tensor

    def picks(self, size: int, rows: Tensor | slice = slice(None)) -> list[int]:
        """Each is the candidate that helps those before it most. One may be picked again."""
        candidates, targets, picks = self.candidates[:, rows], self.targets[rows], list[int]()
        for _ in range(size):
            beat()
            before = [mean_outputs(candidates[picks], self.task)] * len(picks) if picks else []
            costs = [self.cost(mean_outputs(torch.stack([*before, one]), self.task), targets) for one in candidates]
            picks.append(costs.index(min(costs)))
        return picks

    def held_out(self, size: int) -> Tensor:
        """Each row's outputs under picks that were made without it. On their own rows, picks look too good."""
        outputs, part = torch.empty_like(self.candidates[0]), torch.arange(len(self.targets)) % PARTS
        for own in (part == number for number in range(PARTS)):
            outputs[own] = mean_outputs(self.candidates[self.picks(size, ~own)][:, own], self.task)
        return outputs
