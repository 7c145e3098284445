"""A training step of users' convolutional networks on one core: paceline's engine beside the best plain PyTorch."""

import argparse
from pathlib import Path

import torch

from paceline.models import registry
from paceline.models.data.dataset import Schema
from paceline.models.device import prepare
from tests.benchmarks.own_model_steps import lock_step, plain, seconds
from tests.benchmarks.public_nets import CASES


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("networks", nargs="*", default=list(CASES))
    parser.add_argument("--batch", type=int, default=64)
    parser.add_argument("--seconds", type=float, default=0.5, help="for each figure")
    parser.add_argument("--compile", action="store_true", help="try torch.compile too, which takes minutes")
    options, device = parser.parse_args(), prepare(False, 1)
    for name in options.networks:
        model, schema = (
            registry.find(f"public_nets.py:{name}", Path(__file__).parent),
            Schema(CASES[name], tuple(range(10))),
        )
        params, x = model.params(eta=0.01, batch_size=options.batch), torch.randn(options.batch, *CASES[name])
        case = model, params, schema, x, torch.randint(10, (options.batch,))
        steps = {"eager": plain(*case), "channels-last": plain(*case, torch.channels_last)}
        steps |= {"compiled": plain(*case, torch.channels_last, torch.compile)} if options.compile else {}
        steps["paceline"] = lock_step(lambda model, *rest: model.engine(*rest), 1, *case)
        # In turns, so that a busy spell of the machine falls on all alike.
        rounds = [{way: seconds(step, device, options.seconds / 4) for way, step in steps.items()} for _ in range(4)]
        peers = {way: min(one[way] for one in rounds) for way in steps}
        own = peers.pop("paceline")
        times = ", ".join(f"{peer} {1e3 * time:.1f} ms" for peer, time in (peers | {"paceline": own}).items())
        print(f"{name:13} {min(peers.values()) / own:.2f}x  {times}", flush=True)


if __name__ == "__main__":
    main()
