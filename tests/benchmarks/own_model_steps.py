"""Cost of one member's training step for the three example models: each engine beside a plain PyTorch loop."""

import argparse
import time
from functools import partial
from pathlib import Path

import torch

from paceline.models import registry
from paceline.models.custom import engines
from paceline.models.data.dataset import Schema
from paceline.models.device import without_denormals
from paceline.models.engine import Batch
from paceline.models.engines.graphs import Graph
from paceline.models.tape import Tape

EXAMPLES = Path(__file__).parents[2] / "examples"


def seconds(step, device, duration):
    """The least time of one call. On a CPU it is this thread's own, which other processes disturb less."""
    clock, best = time.perf_counter if device.type == "cuda" else time.thread_time, float("inf")
    for _ in range(Graph.REAL_STEPS):
        step()
    end = clock() + duration
    while (start := clock()) < end or best == float("inf"):
        step()
        torch.get_device_module(device).synchronize()
        best = min(best, clock() - start)
    return best


def plain(model, params, schema, x, y, layout=torch.contiguous_format, wrap=lambda module: module):
    module, x = wrap(model.build(params, schema).to(x.device, memory_format=layout)), x.contiguous(memory_format=layout)
    optimizer = torch.optim.SGD(module.parameters(), params.eta, params.momentum, weight_decay=1e-4, fused=True)

    @without_denormals()
    def step():
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(module(x), y).backward()
        optimizer.step()

    return step


def lock_step(kind, slots, model, params, schema, x, y):
    engine = kind(model, params, schema, slots, x.device)
    for slot in range(slots):
        engine.load(slot, params, model.build(params, schema).state_dict())
    key = torch.arange(slots, dtype=torch.int32, device=x.device)
    batch = Batch(torch.stack([x] * slots), torch.stack([y] * slots), key * 0 + params.eta, key, key)
    if engine.capturable:
        return partial(Graph().run, lambda: engine.step(batch))
    step = partial(engine.step, batch)
    return without_denormals()(partial(Tape().run, step) if engine.replayable else step)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=["mlp", "cnn", "transformer"])
    parser.add_argument("--sides", nargs="+", type=int, default=[8, 16], help="of the square images")
    parser.add_argument("--batches", nargs="+", type=int, default=[32, 128])
    parser.add_argument("--slots", nargs="+", type=int, default=[4, 16])
    parser.add_argument("--seconds", type=float, default=0.4, help="for each figure")
    options = parser.parse_args()
    torch.set_num_threads(1)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    kinds = [engines.Stacked, engines.Streams] if device.type == "cuda" else [engines.Stacked]
    methods = [(engines.Taped, 1), (engines.ChannelsLastOneByOne, 1)] + [(engines.Simd, 1)] * (device.type == "cpu")
    methods += [(kind, slots) for kind in kinds for slots in options.slots]
    print(f"Speed-up of a member's step over plain PyTorch, on the {device.type}")
    for name in options.models:
        model = registry.find(f"benchmark_nets.py:{name}", EXAMPLES)
        for side in options.sides:
            for rows in options.batches:
                params, schema = model.params(eta=0.01, batch_size=rows), Schema((1, side, side), tuple(range(10)))
                x, y = torch.randn(rows, 1, side, side, device=device), torch.randint(10, (rows,), device=device)
                peer = seconds(plain(model, params, schema, x, y), device, options.seconds)
                line = f"{name} {side}x{side}, batch {rows}: plain {1e3 * peer:.2f} ms"
                for kind, slots in methods:
                    own = seconds(lock_step(kind, slots, model, params, schema, x, y), device, options.seconds)
                    line += f", {kind.__name__} K={slots} {peer * slots / own:.2f}x"
                slots = model.slots(params, schema, device)
                print(f"{line}; chosen: {model.engine(params, schema, slots, device).name} K={slots}", flush=True)


if __name__ == "__main__":
    main()
