"""Member-steps per second of a real cohort, beside the best that stock PyTorch offers on the same device.

python -m tests.benchmarks.engine [usps mnist ...] [--tiny]
"""

import argparse
import multiprocessing
import os
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from unittest.mock import patch

import numpy as np
import psutil
import torch

from paceline.models.data.dataset import Dataset, Schema
from paceline.models.device import prepare
from paceline.models.engines.graphs import Graph
from paceline.models.sresnet import SResNetModel, SResNetParams
from paceline.models.training.cohort import Member, diverged
from paceline.models.training.selection import Selector
from paceline.models.training.subsets import DeviceData
from tests.benchmarks.peers import HAS_BF16, KEEP_MEMORY, PeerNet, trainer

SHAPES = {
    "usps": ((1, 16, 16), {}),
    "mnist": ((1, 28, 28), {"filter_size": 5, "dense": 128}),
    "digits": ((1, 8, 8), {"depth": 8, "batch_size": 64}),
    # Shapes that nothing was tuned on.
    "colour": ((3, 32, 32), {"depth": 20, "width": 32}),
    "odd": ((1, 21, 27), {"depth": 32, "width": 24}),
    "wide": ((3, 16, 16), {"depth": 14, "width": 64}),
}
CUDA = torch.cuda.is_available()
DEVICE = torch.device("cuda" if CUDA else "cpu")
ETA = 0.01
# Stops glibc from returning each step's memory to the system. Studies set it for their workers, so peers get it too.


def network(shape, tiny):
    input_shape, settings = SHAPES[shape]
    return input_shape, SResNetParams(eta=ETA, **settings | ({"depth": 4, "batch_size": 8} if tiny else {}))


def make_cohort(input_shape, params, slots=None):
    model, schema = SResNetModel(), Schema(input_shape, tuple(range(10)))
    steps = 2 if params.depth == 4 else 49 if CUDA else max(2, 200 // params.depth)  # depth 4 is a rehearsal
    rows, random = params.batch_size * steps, np.random.default_rng(0)
    dataset = Dataset(
        schema, random.standard_normal((rows, *input_shape), np.float32), random.integers(10, size=rows), rows
    )
    selector, like = Selector(model, DeviceData(dataset, "standard", prepare(CUDA))), Member(params, 0)
    selection = selector.select(like)
    slots = slots or selection.option.slots()
    members = selector.cohort(like, slots)
    for seed in range(slots):
        members.add(Member(params, seed))
    print(f"  ({members.engine.name} engine, K={slots})", *selection.notes, sep="\n  ", flush=True)
    return members


def cohort(input_shape, params, slots=None):
    """Whole epochs, with their shuffling and their batches gathered from the data, but no validation."""
    members = make_cohort(input_shape, params, slots)

    def epoch():
        assert not any(map(diverged, members.train_epoch().values()))

    return epoch, members.slots * members.steps


def peer(input_shape, params, bf16=False, compiled=False):
    """One batch that stays on the device, which spares the peers the cost of gathering."""
    net = PeerNet(input_shape, 10, params.depth, params.width, params.filter_size, params.dense).to(DEVICE)
    if compiled:  # block by block: the whole network takes many minutes
        torch._dynamo.config.recompile_limit = 64
        for group in net.groups:
            for block in group:
                block.compile(dynamic=False)
    x = torch.randn(params.batch_size, *input_shape, device=DEVICE).contiguous(memory_format=torch.channels_last)
    step, _ = trainer(net, ETA, bf16=bf16)
    return partial(step, x, torch.randint(10, (params.batch_size,), device=DEVICE)), 1


def graphs(input_shape, params, streams, compiled):
    """Several networks in one process, each a CUDA graph on a stream of its own."""
    steps = [peer(input_shape, params, bf16=True, compiled=compiled)[0] for _ in range(streams)]
    # A graph does not keep the tensors that it reads alive; `step` does.
    lanes = [(Graph(), torch.cuda.Stream(), step) for step in steps]

    def replay():
        for graph, stream, step in lanes:
            with torch.cuda.stream(stream):
                graph.run(step)

    return replay, streams


def on_threads(count, make):
    torch.set_num_threads(count)
    return make()


def measure(make, seconds, barrier):
    """Returns member-steps a second and peak memory in GiB: what torch reserved on a GPU, else the process's."""
    torch.set_num_threads(1)
    torch.backends.cudnn.benchmark = torch.backends.cuda.matmul.allow_tf32 = True
    wait = torch.cuda.synchronize if CUDA else lambda: None
    try:
        work, steps = make()
        for _ in range(3 if CUDA else 1):
            work()
        wait()
    except BaseException:
        barrier.abort()
        raise
    memory = torch.cuda.max_memory_reserved() if CUDA else psutil.Process().memory_info().rss
    barrier.wait()
    start, calls = time.perf_counter(), 0
    while time.perf_counter() - start < seconds:
        work()
        wait()
        calls += 1
    return calls * steps / (time.perf_counter() - start), memory / 2**30


def run(make, processes, seconds, environment):
    """Each method gets fresh processes, which start the clock together."""
    context = multiprocessing.get_context("spawn")
    with (
        context.Manager() as manager,
        patch.dict(os.environ, environment),
        ProcessPoolExecutor(processes, context) as pool,
    ):
        barrier = manager.Barrier(processes)
        futures = [pool.submit(measure, make, seconds, barrier) for _ in range(processes)]
        return np.sum([future.result() for future in futures], 0)


def methods(input_shape, params, options):
    """(name, what to run, processes, environment). Paceline comes first, on all of the device."""
    ours, eager = partial(cohort, input_shape, params, options.slots), partial(peer, input_shape, params)
    count = options.processes
    if not CUDA:
        yield f"paceline, {count} processes", ours, count, KEEP_MEMORY
        yield f"paceline, {count} threads", partial(on_threads, count, ours), 1, KEEP_MEMORY
        yield f"eager, {count} processes", eager, count, {}
        yield f"eager, {count} processes, malloc tuned", eager, count, KEEP_MEMORY
        yield f"eager, {count} threads, malloc tuned", partial(on_threads, count, eager), 1, KEEP_MEMORY
        if HAS_BF16:
            yield f"eager, {count} processes, malloc tuned, bf16", partial(eager, bf16=True), count, KEEP_MEMORY
        if options.compile:
            yield f"compiled, {count} processes, malloc tuned", partial(eager, compiled=True), count, KEEP_MEMORY
        return
    yield "paceline", ours, 1, {}
    yield "eager, 1 process", eager, 1, {}
    yield f"eager, {count} processes", eager, count, {}
    yield "CUDA graph, bf16", partial(graphs, input_shape, params, 1, False), 1, {}
    yield "CUDA graphs, bf16, 8 streams", partial(graphs, input_shape, params, 8, False), 1, {}
    if options.compile:
        yield "compiled CUDA graphs, bf16, 8 streams", partial(graphs, input_shape, params, 8, True), 1, {}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", default=["usps"], help=f"of {', '.join(SHAPES)}")
    parser.add_argument("--seconds", type=float, default=5, help="of timing for each method")
    parser.add_argument("--slots", type=int, help="K; by default what a study would choose")
    parser.add_argument(
        "--processes", type=int, default=12 if CUDA else os.process_cpu_count(), help="sharing the device"
    )
    parser.add_argument("--compile", action=argparse.BooleanOptionalAction, default=CUDA, help="add torch.compile")
    parser.add_argument("--tiny", action="store_true", help="a smoke test")
    options = parser.parse_args()
    if options.tiny:
        options.seconds, options.processes = 0.1, 1

    print(f"{torch.cuda.get_device_name() if CUDA else 'CPU'}, torch {torch.__version__}")
    for shape in options.shapes:
        input_shape, params = network(shape, options.tiny)
        print(f"\n{shape}: {input_shape}, depth {params.depth}, width {params.width}, batch {params.batch_size}")
        print(f"{'method':46}{'member-steps/s':>15}{'paceline is':>13}{'peak GiB':>10}", flush=True)
        rates, peers = [], []
        for name, make, processes, environment in methods(input_shape, params, options):
            rate, memory = run(make, processes, options.seconds, environment)
            (rates if name.startswith("paceline") else peers).append(rate)
            print(f"{name:46}{rate:15.1f}{rates[0] / rate:12.2f}x{memory:10.2f}", flush=True)
        print(f"paceline is {rates[0] / max(peers):.2f}x the best peer")


if __name__ == "__main__":
    main()
