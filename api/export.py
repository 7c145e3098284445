"""A study's model as a folder to use elsewhere, with a README on it."""

import json
import tempfile
from pathlib import Path

from pydantic import TypeAdapter

from paceline.api.cli import report
from paceline.models.data import encoding
from paceline.models.data.dataset import Schema
from paceline.models.errors import InputError
from paceline.models.export.folders import DESCRIPTION, load_model
from paceline.search.results.summary import Summary, summarise
from paceline.search.studies import Study

ONNX = "model.onnx"

_README = """# {name}

A model for {task}, found by a paceline study.

## Using it

Install paceline and the packages in `requirements.txt`. Then, in this folder:

```sh
paceline predict . FILE
```

```python
import torch
from paceline.search import load_model

model = load_model(".")
model.predict(rows)  # a file's path, a data frame or an array, like the training data
model.module(torch.as_tensor(model.inputs(rows)))  # one nn.Module, with the scaling and the ensemble inside
```

The module takes float32 values of shape {shape} in the data's own units, with NaN for a blank. It gives {gives}.
{onnx}{code}{inputs}
## The study

{study}
"""


def export(study: Study, folder: Path, onnx: bool = False) -> None:
    """Nothing is written until all of it is ready."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} exists and is not an empty folder; name a new one")
    with tempfile.TemporaryDirectory(prefix="paceline-") as scratch:
        write(study, Path(scratch), onnx)
        folder.mkdir(parents=True, exist_ok=True)
        for part in Path(scratch).iterdir():
            part.move_into(folder)


def write(study: Study, folder: Path, onnx: bool = False) -> None:
    """Runs the model's code only for `onnx`."""
    if not (store := study.model_store) or not store.names():
        raise InputError(f"study {study.name} has no model in the store")
    store.download(folder)
    if onnx:
        from paceline.models.export import onnx_file

        onnx_file.write(load_model(folder), folder / ONNX)
    (folder / "README.md").write_text(_readme(summarise(study), folder), encoding="utf-8")


def _readme(summary: Summary, folder: Path) -> str:
    description = json.loads((folder / DESCRIPTION).read_bytes())
    schema = TypeAdapter(Schema).validate_python(description["schema"])
    titles = schema.columns or [f"column {number + 1}" for number in range(len(schema.encoding))]
    inputs = [*encoding.names(schema.encoding, titles)] if schema.encoding else schema.columns
    kind = "logit" if schema.multilabel else "log-probability" if description["head"] == "softmax" else "SVM's score"
    classes = f"the {kind} of each class, in the order of `schema.classes` in `{DESCRIPTION}`"
    return _README.format(
        name=summary.name,
        task=schema.task,
        shape=f"[N, {', '.join(map(str, schema.input_shape))}]",
        gives="the predicted values" if schema.regression else classes,
        onnx=f"`{ONNX}` does the same, from `inputs` to `outputs`, and ONNX Runtime agreed with PyTorch on it.\n"
        * (folder / ONNX).exists(),
        code="Loading the model runs the Python files in this folder.\n" * any(folder.rglob("*.py")),
        inputs=f"\nIts inputs, in order:\n\n{_verbatim('\n'.join(inputs))}\n" if inputs else "",
        study=_verbatim(report.describe(summary.model_copy(update={"has_model": False, "edges": {}}))),
    )


def _verbatim(text: str) -> str:
    """Indented, so that Markdown shows users' names and labels as they are."""
    return "\n".join(f"    {line}".rstrip() for line in text.splitlines())
