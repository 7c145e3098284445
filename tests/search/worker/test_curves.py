import numpy as np
import pytest

from paceline.search.worker import curves
from tests.search.simulation import spec_of

SPEC, EPOCHS = spec_of(), 100


def stops_at(val_loss, mean_loss, spec=SPEC, train_loss=lambda epoch: 1 / epoch):
    curve = []
    for epoch in range(1, EPOCHS + 1):
        mean = {"averaged/val_loss": mean_loss(epoch)} if curves.needs_check(spec, curve, EPOCHS) else {}
        curve.append({"train_loss": train_loss(epoch), "val_loss": val_loss(epoch), "val_error": 1 / epoch} | mean)
        if curves.overfitted(spec, curve):
            break
    return len(curve)


def rising(epoch):
    return 0.5 + 0.05 * abs(epoch - 4)


def test_network_that_overfits_stops_soon_after_its_best_epoch():
    assert stops_at(rising, rising) == 10


@pytest.mark.parametrize(
    "arguments",
    [
        (rising, lambda epoch: 0.3),  # it waits for its annealing
        (rising, rising, SPEC, rising),  # it is unstable, and fits nothing
        (rising, rising, spec_of(objective="val_error")),  # what it is judged by still improves
        (rising, rising, spec_of(scored_at="last")),
        (lambda epoch: np.random.default_rng(epoch).uniform(1, 1.05), lambda epoch: 1.05),
    ],
)
def test_others_train_to_their_end(arguments):
    assert stops_at(*arguments) == EPOCHS


def test_best_epoch_meets_the_constraints_and_a_tie_goes_to_the_lower_loss():
    rows = [(0.1, 9.0), (0.2, 0.7), (0.2, 0.5), (0.2, 0.6), (float("nan"), 0.1)]
    curve = [{"val_error": error, "val_loss": loss} for error, loss in rows]
    assert curves.best_epoch(spec_of(objective="val_error"), curve) == 1
    assert curves.best_epoch(spec_of(objective="val_error", constraints={"val_loss": {"max": 1}}), curve) == 3
