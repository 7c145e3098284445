"""A spec's search as a skilled user of stock Ray Tune would run it. `study` starts it, and reads its last line.

It has OptunaSearch, the MLflow callback, reused actors, a tuned allocator and the data on the device, and writes
neither checkpoints nor Tune's own logs.

What is no part of the comparison it borrows: reading data, the schedule, the DBN's pre-training and the plain `mlp`.
"""

import argparse
import json
import os
from importlib import import_module
from pathlib import Path

import ray
import torch
from ray import tune
from ray._private import ray_constants
from ray.air.integrations.mlflow import MLflowLoggerCallback
from ray.tune.search.optuna import OptunaSearch
from torch import nn
from torch.nn import functional

from examples import benchmark_nets
from paceline.models.engines.graphs import Graph
from paceline.models.home import home
from paceline.models.mlp import MLPParams
from paceline.models.mlp.network import MLP
from paceline.models.params import Params
from paceline.models.training.cohort import EVALUATION_ROWS
from paceline.models.training.schedule import learning_rates
from paceline.models.training.subsets import DeviceData, Rows
from paceline.search.checks.problem import Problem
from paceline.search.cluster import connection
from paceline.search.sampling import algorithms
from paceline.search.spec.parsing import read_spec
from tests.benchmarks.peers import KEEP_MEMORY, PeerNet, asha, trainer

WORST = 1e30  # for a diverged trial: NaN would leave it running in Optuna


def network(model, config, schema, pretrained):
    shape, classes = schema.input_shape, schema.outputs
    if model == "sresnet":
        names = ("depth", "width", "filter_size", "dense", "p_s", "p_h")
        return PeerNet(shape, classes, **{name: config[name] for name in names})
    if model == "mlp":
        net = MLP(MLPParams(**config), schema)
        net.load_state_dict({name: pretrained[name] for name in ("centre", "spread")}, strict=False)
        return net
    if model != "dbn":
        own = {name: config[name] for name in ("dropout", "hidden") if name in config}
        net = getattr(benchmark_nets, model.rpartition(":")[2])(shape, classes, **own)
        return net.to(memory_format=torch.channels_last)
    layers = [nn.Flatten()]
    for number, keep in enumerate((config["p_input"] or 0.8, config["p_h"], config["p_h"])):
        state = {part: pretrained[f"layers.{number}.{part}"] for part in ("weight", "bias")}
        layers += [nn.Dropout(1 - keep), nn.Linear(*state["weight"].shape[::-1]), nn.Sigmoid()]
        layers[-2].load_state_dict(state)
    return nn.Sequential(*layers[:-1])


class Trial(tune.Trainable):
    def setup(self, config, model, defaults, schema, x, y, train_size, pretrained, options):
        torch.set_num_threads(options.cpus)
        torch.backends.cudnn.benchmark = True
        torch.set_float32_matmul_precision("high" if options.sharing else "highest")
        self.device, self.graphed = torch.device("cuda" if options.sharing else "cpu"), options.graph
        self.x, self.y = torch.tensor(x, device=self.device), torch.tensor(y, device=self.device)
        self.train_size, self.defaults, self.bf16 = train_size, defaults, options.graph or options.bf16
        self.build = lambda config: network(model, config, schema, pretrained)
        self.reset_config(config)

    def reset_config(self, new_config):
        config = self.defaults | new_config
        self.params = params = Params(**{name: config[name] for name in Params.model_fields})
        self.graph, self.net, self.epoch = Graph(), self.build(config).to(self.device), 0
        self.train_step, self.optimizer = trainer(
            self.net,
            0.0,
            params.momentum,
            params.lambda1,
            params.lambda2,
            bf16=self.bf16,
            adamw=params.optimizer == "adamw",
        )
        self.loss, self.eta = torch.zeros(2, device=self.device)
        self.rows = torch.zeros(params.batch_size, dtype=torch.int64, device=self.device)
        return True

    def step(self):
        size = self.params.batch_size
        steps = self.train_size // size
        order = torch.randperm(self.train_size, device=self.device)[: steps * size].view(steps, size)
        self.net.train()
        self.loss.zero_()
        for rows, eta in zip(order, learning_rates(self.params, self.epoch, steps).tolist(), strict=True):
            (self._replay if self.graphed else self._eager)(rows, eta)
        self.epoch += 1
        self.net.eval()
        with torch.no_grad():
            chunks = self.x[self.train_size :].split(EVALUATION_ROWS[self.device.type])
            outputs, targets = torch.cat([self.net(chunk) for chunk in chunks]), self.y[self.train_size :]
        loss = functional.cross_entropy(outputs, targets)
        return {
            "train_loss": (self.loss / steps).nan_to_num(WORST, WORST).item(),
            "val_loss": loss.nan_to_num(WORST, WORST).item(),
            "val_error": (outputs.argmax(1) != targets).float().mean().item(),
            "done": self.epoch == self.params.epochs or not loss.isfinite().item(),
        }

    def _eager(self, rows, eta):
        for group in self.optimizer.param_groups:
            group["lr"] = eta
        self.loss += self.train_step(self.x[rows], self.y[rows])

    def _replay(self, rows, eta):
        self.rows.copy_(rows)
        self.eta.fill_(eta)
        self.graph.run(self._capturable)

    def _capturable(self):
        """A graph would freeze the optimizer's rate, so that stays 0, and the weights move by a rate in a tensor."""
        self.loss += self.train_step(self.x[self.rows], self.y[self.rows])
        weights = list(self.net.parameters())
        with torch.no_grad():
            velocities = [self.optimizer.state[weight]["momentum_buffer"] for weight in weights]
            torch._foreach_sub_(weights, torch._foreach_mul(velocities, self.eta))


def trainable_arguments(problem, options):
    space, dataset = problem.space, problem.dataset
    model, defaults = space.model, space.params({})
    dbn = space.spec.model == "dbn"
    data = DeviceData(dataset, model.scaling, torch.device("cuda" if dbn and options.sharing else "cpu"))
    subset = data.subset(Rows())
    return {
        "model": space.spec.model,
        "defaults": defaults.model_dump(),
        "schema": dataset.schema,
        "x": subset.inputs.apply(data.x.float()).cpu().numpy(),
        "y": dataset.y,
        "train_size": dataset.train_size,
        "pretrained": model.initial(defaults, 0, subset)
        if space.spec.model in ("dbn", "mlp")
        else None,  # once, for all trials
        "options": options,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("spec", type=Path)
    parser.add_argument("--cpus", type=int, default=1, help="for each trial")
    parser.add_argument("--sharing", type=int, default=0, help="trials on the GPU at once; 0 for no GPU")
    parser.add_argument("--graph", action="store_true", help="a CUDA graph in each trial")
    parser.add_argument("--bf16", action="store_true", help="train under autocast, as with --graph")
    options = parser.parse_args()
    spec, folder = read_spec(options.spec)
    problem = Problem.of(spec, folder)
    epochs, cores = problem.space.epochs, os.cpu_count()
    at_once = options.sharing or max(1, cores // options.cpus)
    resources = {"CPU": options.cpus}
    if options.sharing:  # rounded down to Ray's precision, so that all the shares fit
        resources = {"CPU": min(1, 1000 * cores // at_once / 1000), "GPU": 1000 // at_once / 1000}
    os.environ["TUNE_DISABLE_AUTO_CALLBACK_LOGGERS"] = "1"
    os.environ["TUNE_MAX_PENDING_TRIALS_PG"] = str(at_once)  # else its actors start one after another
    ray_constants.ENABLE_RAY_CLUSTER = False  # binds loopback
    variables = connection.private_environment(home() / "ray") | connection.foreground_environment() | KEEP_MEMORY
    with connection.environment(variables), ray.init("local", include_dashboard=False):
        results = tune.Tuner(
            tune.with_resources(tune.with_parameters(Trial, **trainable_arguments(problem, options)), resources),
            tune_config=tune.TuneConfig(
                metric="val_loss",
                mode="min",
                search_alg=OptunaSearch(problem.space.distributions, "val_loss", "min", seed=spec.seed),
                scheduler=asha(algorithms.rungs(spec, epochs)),
                num_samples=spec.budget.trials,
                max_concurrent_trials=at_once,
                reuse_actors=True,
            ),
            run_config=tune.RunConfig(
                storage_path=str(home() / "tune"),
                verbose=0,
                callbacks=[MLflowLoggerCallback(f"sqlite:///{home()}/mlflow.db", experiment_name=spec.name)],
                checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
            ),
        ).fit()
    if results.errors:
        raise results.errors[0]
    last = [result.metrics for result in results]
    complete = [
        (result.metrics["timestamp"], result.metrics["val_loss"], result.config)
        for result in results
        if result.metrics["training_iteration"] == problem.space.epochs_of(result.config)
    ]
    best = {"value": min((loss for _, loss, _ in complete), default=WORST)}
    print(json.dumps({"epochs": sum(m["training_iteration"] for m in last), "best": best, "complete": complete}))


if __name__ == "__main__":
    import_module(__spec__.name).main()  # so that workers import `Trial`: by value, Ray cannot pickle it
