"""Two of torch's modes make the pretend device: one answers Python's questions, and one watches every operator."""

from contextlib import contextmanager

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from tests.pretend.card import memory, on_card, tensors, unwatched

aten = torch.ops.aten
CUDA = torch.device("cuda", 0)
HOST_READS = {Tensor.tolist, Tensor.__repr__}
HOST_ONLY = {Tensor.numpy, Tensor.__array__}
FROM_DATA = {torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor}
# The host has to wait for their values or for their results' shapes.
WAITING = {aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten.equal, aten._unique2, aten.bincount}
INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
PRODUCTS = {aten.mm, aten.bmm, aten.addmm, aten.baddbmm}


def _is_cuda(device):
    return isinstance(device, str | torch.device) and str(device).startswith("cuda")


@contextmanager
def _making(card, target):
    """Where the tensors go that are made from nothing during a call. None leaves them with their operator's inputs."""
    before, card.target = card.target, target
    try:
        yield
    finally:
        card.target = before


class Functions(TorchFunctionMode):
    def __init__(self, card):
        super().__init__()
        self._card, card.target = card, None

    def __torch_function__(self, func, types, args=(), kwargs=None):
        card, kwargs = self._card, dict(kwargs or {})
        resident = any(map(on_card, tensors((args, kwargs))))
        if resident and getattr(func, "__name__", "") == "__get__":
            answers = {"device": CUDA, "is_cuda": True, "is_cpu": False}
            if (name := getattr(func.__self__, "__name__", "")) in answers:
                return answers[name]
        if resident and func in HOST_ONLY:
            raise TypeError("can't convert cuda:0 device type tensor to numpy. Use Tensor.cpu() first")
        if resident and func in HOST_READS:
            card.wait(func.__name__)
            with unwatched():
                return func(*args, **kwargs)
        if func in (Tensor.to, Tensor.cpu, Tensor.cuda, Tensor.type_as):
            return self._convert(func, args[0], args[1:], kwargs)
        if func is torch._C._nn._parse_to:
            return func(*args, **kwargs)
        target = resident
        if kwargs.get("device") is not None:
            target = _is_cuda(kwargs["device"])
            kwargs["device"] = "cpu" if target else kwargs["device"]
        if target and func in FROM_DATA:
            with _making(card, "host"):
                made = func(*args, **kwargs)
            return self._copy(made, True)
        explicit = "device" in kwargs and kwargs["device"] is not None
        with _making(card, ("card" if target else "host") if explicit else "near" if target else None):
            return func(*args, **kwargs)

    def _convert(self, func, tensor, args, kwargs):
        target = {Tensor.cpu: False, Tensor.cuda: True}.get(func)
        if func is Tensor.cuda:
            func, args, kwargs = Tensor.cpu, (), {}
        for value in (*args, kwargs.get("device")):
            if isinstance(value, Tensor | str | torch.device):
                target = on_card(value) if isinstance(value, Tensor) else _is_cuda(value)
        args = ["cpu" if _is_cuda(value) else value for value in args]
        kwargs = {name: "cpu" if _is_cuda(value) else value for name, value in kwargs.items()}
        converted = func(tensor, *args, **kwargs)
        return converted if target is None else self._copy(converted, target)

    def _copy(self, tensor, to_card):
        if on_card(tensor) == to_card:
            return tensor
        self._card.wait("a copy between the host and the device")
        with _making(self._card, "card" if to_card else "host"):
            return tensor.clone()


class Operators(TorchDispatchMode):
    def __init__(self, card):
        super().__init__()
        self._card = card

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunction():
            return self._dispatch(operator, args, kwargs or {})

    def _dispatch(self, operator, args, kwargs):
        card, kind, inputs = self._card, operator.overloadpacket, tensors((args, kwargs))
        resident = [tensor for tensor in inputs if on_card(tensor)]
        if resident:
            self._check(kind, args, inputs)
        to_card = {"card": True, "host": False, "near": bool(resident) or not inputs, None: bool(resident)}[card.target]
        recording = card.capture and (resident or to_card) and not operator.is_view
        if recording:
            card.capture.note(inputs)
        if resident and kind in PRODUCTS:
            card.use_workspace()
        result = _uncomputed(operator, args, kwargs) if recording else operator(*args, **kwargs)
        if to_card:
            old = {id(memory(tensor)) for tensor in inputs}
            for storage in map(memory, tensors(result)):
                if id(storage) not in old:
                    storage.on_card = True
        if recording:
            with unwatched():
                card.capture.record(operator, args, kwargs, result)
        return result

    def _check(self, kind, args, inputs):
        strangers = [tensor for tensor in inputs if not on_card(tensor) and tensor.dim() and tensor.numel()]
        if kind in WAITING or (kind is aten.copy_ and strangers):
            self._card.wait(kind.__name__)
        elif kind in INDEXING and on_card(args[0]):
            indices = tensors(args[1])
            if strangers or any(index.dtype == torch.bool for index in indices):
                self._card.wait("indexing by a mask, or by a tensor on the host")
        elif strangers:
            raise RuntimeError(f"Expected all tensors to be on the same device, but found cuda:0 and cpu in {kind}")


def _uncomputed(operator, args, kwargs):
    """What an operator returns during a capture: memory of the right shape, with nothing in it yet."""
    originals = {}

    def shape_of(tensor):
        twin = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
        originals[id(twin)] = tensor
        return twin

    def memory_for(twin):
        if id(twin) in originals:
            return originals[id(twin)]
        return torch.empty_strided(twin.shape, twin.stride(), dtype=twin.dtype).zero_()

    args, kwargs = tree_map_only(Tensor, shape_of, (args, kwargs))
    return tree_map_only(
        Tensor, memory_for, operator(*args, **kwargs | ({"device": "meta"} if "device" in kwargs else {}))
    )
