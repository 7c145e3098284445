import pytest

from paceline.models.training.pool import Pool
from tests.models.custom.test_engines import assert_as_alone, make_data, member, own

NET = """
def build(input_shape, num_classes, hidden=8, layers=1, p=0.25):
    inner = [part for _ in range(layers) for part in (nn.Linear(hidden, hidden), nn.GELU())]
    first = nn.Linear(48, hidden, bias=False), {layer}, nn.Dropout(p)
    last = nn.Linear(hidden, hidden // 2), nn.Tanh(), nn.Linear(hidden // 2, num_classes)
    return nn.Sequential(nn.Flatten(), *first, *inner, *last)
"""


@pytest.mark.parametrize(
    ("layer", "cohorts"),
    [("nn.ReLU()", 2), ("nn.BatchNorm1d(hidden)", 2), ("nn.Sigmoid()", 4), ("nn.LayerNorm(hidden)", 4)],
)
def test_widths_share_a_cohort_only_where_each_trains_as_it_does_alone(tmp_path, layer, cohorts):
    model = own(tmp_path, NET.format(layer=layer))
    model.ranged = frozenset({"hidden", "layers", "p"})
    pool = Pool(model, make_data())
    for seed, (hidden, layers, p) in enumerate([(9, 1, 0.1), (30, 1, 0.4), (64, 1, 0.2), (30, 2, 0.3)]):
        pool.add(str(seed), [member(model, seed, hidden=hidden, layers=layers, p=p, lambda1=1e-4, lambda2=1e-3)])
    pool.train_epoch()
    places = [pool.place(str(seed)) for seed in range(4)]
    assert len({cohort for cohort, _ in places}) == cohorts and not pool.notes
    for cohort, [slot] in places:
        assert_as_alone(cohort, slot)
