import hashlib
import shutil
import subprocess
import sys

import pytest
import torch
from pydantic import ValidationError
from ray import cloudpickle

from paceline.models import registry
from paceline.models.custom.code import same_code
from paceline.models.data.dataset import Schema
from paceline.models.errors import InputError
from paceline.models.model import METRICS
from paceline.models.params import Params

TABLE = Schema((4,), ("a", "b", "c"))
HEAD = "import torch\nfrom torch import nn\n"
LINEAR = "def build(input_shape, num_classes):\n    return nn.Linear(4, num_classes)\n"
PROJECT = {
    "nets.py": "import parts.blocks\n\ndef build(input_shape, num_classes, hidden=5):\n"
    "    from sizes import FACTOR\n    return parts.blocks.block(input_shape[0], FACTOR * hidden, num_classes)\n"
    "metrics = {'rows': lambda outputs, targets: len(targets)}\n",
    "sizes.py": "FACTOR = 2\n",
    "parts/blocks.py": "from torch import nn\nfrom . import kinds\n"
    "def block(a, b, c):\n    return nn.Sequential(kinds.Dense(a, b), kinds.Dense(b, c))\n",
    "parts/kinds.py": "from torch.nn import Linear as Dense\n",
    "unrelated.py": "raise SystemExit\n",
}


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def find(folder, source):
    return registry.find("nets.py:build", write(folder, {"nets.py": HEAD + source}))


def hidden(model):
    return model.build(model.params(), TABLE)[0].out_features


def test_signature_gives_typed_parameters(tmp_path):
    model = find(
        tmp_path,
        "from typing import Literal\n"
        "def build(input_shape, num_classes, depth: int, p_h=0.5, sizes=(8, 4), *, kind: Literal['a', 'b'] = 'a',\n"
        "          limit: int = None, activation=nn.ReLU, norm: nn.Module | None = None, **rest): ...",
    )
    assert model.params.model_fields.keys() - Params.model_fields.keys() == {"depth", "p_h", "sizes", "kind", "limit"}
    params = model.params(depth=2, p_h=1, sizes=[3], eta=0.5)
    assert (repr(params.p_h), params.sizes, params.eta) == ("1.0", (3,), 0.5)
    assert model.params(**params.model_dump(mode="json")) == params
    for values in ({}, {"depth": 1.5}, {"depth": 1, "kind": "c"}, {"depth": 1, "other": 1}):
        with pytest.raises(ValidationError):
            model.params(**values)


@pytest.mark.parametrize(
    "takes", ["shape, n", "shape, n, /", "num_classes, input_shape", "*, input_shape, num_classes"]
)
def test_build_gets_its_first_two_arguments_by_name_or_else_by_position(tmp_path, takes):
    body = "shape[0], n" if "n," in takes + "," else "input_shape[0], num_classes"
    model = find(tmp_path, f"def build({takes}): return nn.Linear({body})")
    assert model.build(model.params(), TABLE).weight.shape == (3, 4)


@pytest.mark.parametrize(
    ("takes", "body", "values"),
    [
        ("", "4, 3", {}),
        ("num_classes=10", "4, num_classes", {}),
        ("input_shape", "input_shape[0], 3", {}),
        ("num_classes, inputs", "inputs, num_classes", {"inputs": 4}),
        ("first, second, num_classes=1000", "first + second, num_classes", {"first": 1, "second": 3}),
        ("momentum=4, shape=3", "momentum, shape", {"momentum": 0.5}),
    ],
)
def test_build_gets_only_what_it_asks_for(tmp_path, takes, body, values):
    model = find(tmp_path, f"def build({takes}): return nn.Linear({body})")
    assert model.build(model.params(**values), TABLE).weight.shape == (3, 4)


def test_comments_and_layout_leave_the_code_the_same_and_other_edits_do_not(tmp_path):
    source = "def build():\n    if True:\n        size = 3\n    size = 4\n    return nn.Linear(size, 3)\n"
    first = find(tmp_path, source).fingerprint
    reworded = "# A note.\n\n" + source.replace("():", '():\n    """Why."""').replace("size, 3)", "size,3)  # now")
    assert same_code(first, find(tmp_path, reworded.replace("    ", "\t").replace("\n", "\r\n")).fingerprint)
    for old, new in (("= 4", "= 5"), ("    size = 4", "        size = 4")):
        assert not same_code(first, find(tmp_path, source.replace(old, new)).fingerprint)
    released = hashlib.sha256(repr([("nets.py", (HEAD + source).encode())]).encode()).hexdigest()
    assert same_code(released, first)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def build(:", r"SyntaxError.*nets.py, line 3"),
        ("import not_installed", r"No module named 'not_installed' \(nets.py, line 3\)"),
        ("import argparse\nargparse.ArgumentParser().parse_args(['-x'])", "__main__"),
        ("def biuld(a, b): ...", "did you mean biuld"),
        ("build = 3", "not a callable"),
        ("def build(a, b, momentum): ...", "momentum, which is the name of a training setting"),
        ("def build(a, b, shape): ...", "shape, which is a reserved name"),
        ("def build(a, b, layer: nn.Module): ...", "add a default"),
        ("def build(a, b): return 3", "must return an nn.Module, but returned int"),
        ("def build(a, b): return 1 / 0", r"ZeroDivisionError.*nets.py, line 3"),
        ("def build(a, b): return nn.Linear(5, b)", r"fails on a batch of shape \(8, 4\)"),
        ("def build(a, b): return nn.Linear(4, 10)", r"must output shape \(8, 3\).*gave \(8, 10\)"),
        ("def build(a, b): return nn.GRU(4, b)", "gave a tuple"),
        ("def build(a, b): return nn.ReLU()", "no parameters to train"),
        ("def build(a, b): return nn.Linear(4, b).double()", "float32"),
        ("def build(a, b): return nn.Linear(15_000, 15_000)", "limit of 200,000,000"),
        (LINEAR + "def loss(model, x, y): ...", r"loss\(outputs, targets\) fails"),
        (LINEAR + "loss = nn.CrossEntropyLoss(reduction='none')", "scalar"),
        (LINEAR + "loss = lambda o, t: (o.argmax(1) != t).float().mean()", "differentiable"),
        (LINEAR + "loss = lambda o, t: nn.functional.mse_loss(o[:, :1], t.float())", "target size"),
        (LINEAR + "metrics = {'f1': lambda o, t: o}", "f1.*one number"),
        (LINEAR + "metrics = {'f1': len, 'best': 0.9}", "must map names to functions"),
        (LINEAR + "metrics = {'val_loss': len}", "built in"),
        ("from paceline.models.sresnet import SResNetModel as build", "must be installed"),
    ],
)
def test_faults_are_named_before_any_training(tmp_path, source, message):
    with pytest.raises(InputError, match=message):
        model = find(tmp_path, source)
        model.check(model.params(), TABLE)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("gone.py:build", "no file .*gone.py"),
        ("gone.module:build", "No module named 'gone'"),
        ("nets.py", "nets.py:build"),
        ("sresnt", "did you mean sresnet"),
    ],
)
def test_unknown_names_are_explained(tmp_path, name, message):
    with pytest.raises(InputError, match=message):
        registry.find(name, tmp_path)


@pytest.mark.parametrize(
    "leftovers", ["loss = torch.tensor(0.3)\nfrom sklearn import metrics", "loss = 0.3\nmetrics = {'acc': [0.9]}"]
)
def test_a_scripts_leftovers_are_not_its_loss_or_metrics(tmp_path, capsys, leftovers):
    model = find(tmp_path, f"{LINEAR}{leftovers}\nprint('done')")
    assert model.metrics == METRICS
    assert model.loss(torch.zeros(2, 3), torch.tensor([0, 1])) == pytest.approx(torch.tensor(3.0).log())
    assert capsys.readouterr().out == ""


def test_edits_are_seen_and_leave_a_model_already_found_as_it_was(tmp_path):
    before = registry.find("nets.py:build", write(tmp_path, PROJECT))
    assert registry.find("nets.py:build", write(tmp_path, {"unrelated.py": ""})).fingerprint == before.fingerprint
    after = registry.find("nets.py:build", write(tmp_path, {"sizes.py": "FACTOR = 3\n"}))
    assert (hidden(before), hidden(after)) == (10, 15)
    assert before.fingerprint != after.fingerprint
    assert registry.find("sresnet").fingerprint == ""
    assert "sizes" not in sys.modules


def test_model_runs_in_a_process_that_lacks_its_files(tmp_path):
    model = registry.find("nets.py:build", write(tmp_path / "project", PROJECT))
    shutil.rmtree(tmp_path / "project")
    script = (
        "import pickle, sys; model, schema = pickle.load(sys.stdin.buffer);"
        "print(model.size(model.params(hidden=1), schema), model.metrics[-1], model.fingerprint)"
    )
    sent = cloudpickle.dumps((model, TABLE))
    done = subprocess.run([sys.executable, "-c", script], input=sent, cwd=tmp_path, stdout=subprocess.PIPE, check=True)
    assert done.stdout.decode().split() == ["19", "rows", model.fingerprint]


@pytest.mark.parametrize("name", ["nets.py:build", "nets:build", "lab.entry:build", "lab/my-net.v2.py:build"])
def test_export_is_found_again_without_the_original(tmp_path, monkeypatch, name):
    more = {"lab/__init__.py": "", "lab/entry.py": "from nets import build", "lab/my-net.v2.py": "from nets import *"}
    with monkeypatch.context() as patch:
        patch.chdir(write(tmp_path / "project", PROJECT | more))
        model = registry.find(name)
    shutil.rmtree(tmp_path / "project")
    again = registry.find(model.export(tmp_path / "export"), tmp_path / "export")
    assert (hidden(again), again.fingerprint) == (10, model.fingerprint)
    assert not list(tmp_path.rglob("unrelated.py"))


def test_entry_points_give_build_functions_and_model_subclasses(tmp_path, monkeypatch):
    files = {
        "acme_nets.py": HEAD
        + LINEAR
        + "from paceline.models.sresnet import SResNetModel\nclass Own(SResNetModel): ...",
        "acme-1.dist-info/METADATA": "Name: acme\nVersion: 1\n",
        "acme-1.dist-info/entry_points.txt": "[paceline.models]\nlinear = acme_nets:build\nown = acme_nets:Own\n",
    }
    monkeypatch.syspath_prepend(write(tmp_path / "site", files))
    assert {"sresnet", "linear", "own"} <= set(registry.installed())
    linear, own = cloudpickle.loads(cloudpickle.dumps([registry.find("linear"), registry.find("own")]))
    assert linear.size(linear.params(), TABLE) == 15
    assert (own.name, type(own).__name__, linear.export(tmp_path)) == ("own", "Own", "linear")
    assert registry.find("acme_nets:build").fingerprint == linear.fingerprint != ""


def test_annotation_that_only_a_type_checker_can_resolve_is_left_alone(tmp_path):
    (tmp_path / "net.py").write_text(
        "from torch import nn\n"
        "def build(input_shape: Shape, num_classes, hidden: Width = 3, rate: float = 0) -> Network:\n"
        "    return nn.Linear(input_shape[0], num_classes)\n"
    )
    params = registry.find("net.py:build", tmp_path).params(hidden=5, rate=0.5)
    assert (params.hidden, params.rate) == (5, 0.5)


def test_users_code_can_hand_its_own_functions_to_a_process_pool(tmp_path):
    (tmp_path / "net.py").write_text(
        "from concurrent.futures import ProcessPoolExecutor\n"
        "from torch import nn\n"
        "def double(n): return 2 * n\n"
        "def build(input_shape, num_classes):\n"
        "    with ProcessPoolExecutor(1) as pool:\n"
        "        return nn.Linear(pool.submit(double, 21).result(), num_classes)\n"
    )
    program = (
        "from paceline.models import registry; from paceline.models.data.dataset import Schema\n"
        "model = registry.find('net.py:build'); print(model.build(model.params(), Schema((42,), (0, 1))).in_features)"
    )
    done = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout == "42\n", done.stderr
