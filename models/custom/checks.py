"""What is asked of a user's module, each fault with its own message."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from paceline.models.custom import CustomModel, endings
from paceline.models.custom.blame import blame
from paceline.models.custom.generators import seeded
from paceline.models.custom.trace import sample
from paceline.models.data.dataset import Schema
from paceline.models.device import move
from paceline.models.errors import InputError, Unbuildable
from paceline.models.model import MAX_PARAMETERS, Model
from paceline.models.params import Params


@contextmanager
def size_limit() -> Iterator[None]:
    """Counts weights as they are registered, which is before their initialisation touches memory."""
    sizes: dict[int, int] = {}

    def count(module: nn.Module, name: str, weight: Tensor) -> None:
        sizes[id(weight)] = 0 if nn.parameter.is_lazy(weight) else weight.numel()
        if sum(sizes.values()) > MAX_PARAMETERS:
            raise Unbuildable(f"params: the network could have more parameters than the limit of {MAX_PARAMETERS:,}")

    with nn.modules.module.register_module_parameter_registration_hook(count):
        yield


def require_module(name: str, module: object) -> nn.Module:
    if not isinstance(module, nn.Module):
        raise InputError(f"model: {name} must return an nn.Module, but returned {type(module).__name__}")
    return module


def overlap(first: nn.Module, second: nn.Module) -> bool:
    """Whether two modules hold a weight or a buffer in common."""
    one, other = ({t.data_ptr() for t in (*module.parameters(), *module.buffers())} for module in (first, second))
    return bool(one & other - {0})


def needs_integers(module: nn.Module, schema: Schema) -> bool:
    """Whether it fails on normalised values and runs on indices, as an `nn.Embedding` does. It is spent afterwards."""

    def runs(x: Tensor) -> bool:
        try:
            with torch.no_grad():
                move(module, torch.device("cpu")).eval()(x)
        except Exception:
            return False
        return True

    x = sample(replace(schema, normalise=None))[0]
    return not runs(x) and runs(torch.tensor(schema.highest).clamp_max(1).repeat(len(x), 1))


def prepare(module: nn.Module, schema: Schema, integers: bool) -> nn.Module:
    """What `build` returned, on the CPU, with lazy layers filled in and one tensor of columns for its output."""
    move(module, torch.device("cpu"))
    for parent in module.modules():
        for part in filter(partial(_is_frozen_norm, parent), parent.children()):
            vars(part.eval())["train"] = _nothing
    if integers:
        module.register_forward_pre_hook(_as_integers)
    if any(isinstance(part, nn.modules.lazy.LazyModuleMixin) for part in module.modules()):
        with torch.no_grad():
            module.eval()(sample(schema)[0])
    for part in module.modules():
        if isinstance(part, nn.RNNBase):  # on a GPU this would move the weights out of the cohort's buffer
            vars(part)["flatten_parameters"] = _nothing
    module.register_forward_hook(partial(_as_tensor, column=schema.targets == 1))
    return module.train()


def _is_frozen_norm(parent: nn.Module, part: nn.Module) -> bool:
    """Batch norm that was put in evaluation mode on its own, or whose weights are frozen, keeps its statistics."""
    weights = [*part.parameters(recurse=False)]
    frozen = bool(weights) and not any(weight.requires_grad for weight in weights)
    return getattr(part, "running_mean", None) is not None and (frozen or (parent.training and not part.training))


def _nothing(*_: object, **__: object) -> None:
    pass


def _as_integers(module: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    return inputs[0].long()


def _as_tensor(module: nn.Module, inputs: Any, outputs: Any, column: bool) -> Tensor:
    """Hugging Face's classifiers, and some of torchvision's, return their logits in a record."""
    outputs = outputs.get("logits", outputs) if isinstance(outputs, Mapping) else getattr(outputs, "logits", outputs)
    if not isinstance(outputs, Tensor):
        raise TypeError(f"its forward gave a {type(outputs).__name__}; return one tensor, or a record with `logits`")
    return outputs.reshape(-1, 1) if column and outputs.dim() < 2 else outputs


def check(model: Model[Any], params: Params, schema: Schema) -> None:
    module = model.build(params, schema)
    _check_state(model.name, module)
    x, y = sample(schema)
    with seeded(0):
        for training in (True, False):
            with blame(f"{model.name} fails on a batch of shape {tuple(x.shape)}"):
                outputs = module.train(training)(x)
            _check_outputs(model.name, outputs, (len(x), schema.outputs), schema)
        shapes = f"{tuple(outputs.shape)} and {tuple(y.shape)}"
        with blame(f"loss(outputs, targets) fails on shapes {shapes}"), warnings.catch_warnings():
            warnings.filterwarnings("error", "Using a target size")  # it would broadcast, and train on nonsense
            loss = model.loss(outputs, y)
        if loss.dim() or not loss.requires_grad:
            raise InputError("model: loss(outputs, targets) must return the batch's mean, as a differentiable scalar")
        x, y = sample(schema, min(max(len(x), 2 * schema.outputs), 2048))  # a metric may need to see every class
        with torch.no_grad(), blame(f"{model.name} fails on a batch of shape {tuple(x.shape)}"):
            outputs = torch.cat([module(rows) for rows in x.split(7)])
    _check_outputs(model.name, outputs, (len(x), schema.outputs), schema)
    with warnings.catch_warnings(action="ignore"):  # of scores on made-up rows
        model.score(outputs, y)


def check_meaning(model: CustomModel, params: Params, schema: Schema, has_loss: bool) -> None:
    module, (x, y) = model.build(params, schema), sample(schema)
    if hasattr(module, "training_step") and not has_loss:
        raise InputError(
            f"model: {model.name} has a training_step, which paceline does not run: it trains `forward` with its own "
            "optimizer. To go on so, define `loss(outputs, targets)` beside the module"
        )
    if schema.regression:
        if unsuited := sorted(model.trace(params, schema).calls & endings.NOT_FOR_VALUES):
            raise InputError(
                f"model: {model.name} uses {unsuited[0]}, but the targets of a regression are standardised. For rows "
                "of 0 and 1 set data.task: multilabel; for classes, classification"
            )
        return
    with seeded(0):
        for training in (True, False):
            outputs = module.train(training)(x)
            endings.check(model.name, outputs, model.loss(outputs, y))


def _check_state(name: str, module: nn.Module) -> None:
    if not any(weight.requires_grad for weight in module.parameters()):
        raise InputError(f"model: {name} has no parameters to train")
    for key, weight in module.named_parameters():
        if weight.requires_grad and weight.dtype != torch.float32:
            raise InputError(f"model: {name} must train in float32, but {key} is {weight.dtype}")
    for key, value in module.state_dict().items():
        if not isinstance(value, Tensor):
            raise InputError(f"model: the state_dict of {name} must hold tensors, but {key} is {type(value).__name__}")


def _check_outputs(name: str, outputs: Tensor, shape: tuple[int, int], schema: Schema) -> None:
    if outputs.shape != shape:
        found = tuple(outputs.shape)
        column = "target" if schema.regression else "class"
        raise InputError(f"model: {name} must output shape {shape}, with a column per {column}, but gave {found}")
