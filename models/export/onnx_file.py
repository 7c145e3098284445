"""Writes a model's module as ONNX, and checks the file with ONNX Runtime."""

import logging
import warnings
from importlib.util import find_spec
from pathlib import Path

import torch
from torch import Tensor

from paceline.models.errors import InputError, one_line
from paceline.models.predictor import Predictor

TOLERANCE = 2e-3  # as a share of the largest output


def write(model: Predictor, file: Path) -> None:
    if missing := [name for name in ("onnx", "onnxscript", "onnxruntime") if not find_spec(name)]:
        raise InputError(f"--onnx needs {', '.join(missing)}; install paceline with its `onnx` extra")
    import onnxruntime

    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # it lists the libraries that it did not find
    try:
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(
                model.module,
                (_rows(model, 3),),
                file,
                input_names=["inputs"],
                output_names=["outputs"],
                dynamic_shapes=[{0: "rows"}],
                external_data=False,
                verbose=False,
            )
        session = onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"])
        batches = [_rows(model, count) for count in (1, 16)]
        found = [torch.from_numpy(session.run(None, {"inputs": rows.numpy()})[0]) for rows in batches]
    except Exception as error:
        raise InputError(f"this network cannot be written as ONNX: {one_line(error.__cause__ or error)}") from error
    with torch.no_grad():
        actual, expected = torch.cat(found), torch.cat([model.module(rows) for rows in batches])
    if not (gap := (actual - expected).abs().max() / expected.abs().max().clamp_min(1e-6)) <= TOLERANCE:
        raise InputError(f"as ONNX, this network's outputs would differ from PyTorch's by {gap:.1%}")


def _rows(model: Predictor, count: int) -> Tensor:
    """Made up, and like those that it was trained on."""
    generator, schema, first = torch.Generator().manual_seed(count), model.schema, model.module.members[0]
    if schema.highest:
        return (torch.rand(count, *schema.input_shape, generator=generator) * torch.tensor(schema.highest)).round()
    noise = torch.randn(count, *schema.input_shape, generator=generator)
    return first.get_buffer("input_shift") + noise * first.get_buffer("input_scale").nan_to_num(posinf=0)
