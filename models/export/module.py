"""A study's model as one `nn.Module`, with its scaling, its head and its ensemble inside."""

from typing import Any

import torch
from torch import Tensor, nn

from paceline.models.engine import State
from paceline.models.torch_internals import load_state
from paceline.models.training import heads, svm
from paceline.models.training.ensembles import mean_outputs
from paceline.models.training.subsets import Scaling


class Member(nn.Module):
    """From inputs in the file's units to class scores, or to values in the user's units."""

    input_shift: Tensor
    input_scale: Tensor
    target_shift: Tensor | None
    target_scale: Tensor
    svm: Tensor | None

    def __init__(self, network: Any, state: State) -> None:
        super().__init__()
        state = dict(state)
        for name, prefix in (("input", heads.INPUTS), ("target", heads.TARGETS)):
            for part in ("shift", "scale"):
                self.register_buffer(f"{name}_{part}", state.pop(prefix + part, None))
        self.register_buffer("svm", state.pop(heads.SVM, None))
        load_state(network, state)
        self.network = network

    def forward(self, x: Tensor, with_head: bool = True) -> Tensor:
        x = Scaling(self.input_shift, self.input_scale).apply(x.float())
        if with_head and self.svm is not None:
            return svm.decide(self.network.features(x), self.svm).float()
        outputs = self.network(x)
        return outputs if self.target_shift is None else Scaling(self.target_shift, self.target_scale).invert(outputs)


class Ensemble(nn.Module):
    """Takes [N, *input_shape] in the file's units, and gives [N, outputs].

    Those are log-probabilities, an SVM head's scores, a multilabel model's logits, or a regression's values.
    """

    def __init__(self, members: list[Member], task: str) -> None:
        super().__init__()
        self.members, self.task = nn.ModuleList(members), task
        self.eval()

    def forward(self, x: Tensor) -> Tensor:
        return self.mean(self.each(x))

    def each(self, x: Tensor, with_head: bool = True) -> Tensor:
        """[members, N, outputs]"""
        return torch.stack([member(x, with_head) for member in self.members]).float()

    def mean(self, outputs: Tensor, with_head: bool = True) -> Tensor:
        """An SVM's scores are no logits, and are averaged as they are."""
        return outputs.mean(0) if with_head and self.members[0].svm is not None else mean_outputs(outputs, self.task)
