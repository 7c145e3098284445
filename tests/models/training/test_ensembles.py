import pytest
import torch

from paceline.models.training.ensembles import Picker, mean_outputs


def squared(outputs, targets):
    return ((outputs - targets).square().mean().item(),)


def test_picks_prefer_networks_whose_mistakes_cancel_to_the_next_best():
    torch.manual_seed(0)
    targets, mistake = torch.randn(2, 200, 1)
    candidates = targets + torch.stack([mistake, 1.1 * mistake, -1.3 * mistake])
    assert Picker("regression", squared, candidates, targets).picks(2) == [0, 2]


@pytest.mark.parametrize("seed", range(3))
def test_among_networks_of_pure_noise_held_out_rows_show_no_gain(seed):
    torch.manual_seed(seed)
    picker = Picker("regression", squared, torch.randn(300, 24, 1), torch.zeros(24, 1))
    seen = squared(mean_outputs(picker.candidates[picker.picks(4)], "regression"), picker.targets)[0]
    assert seen < 0.1 < squared(picker.held_out(4), picker.targets)[0]  # any four give 0.25


def test_classes_are_averaged_as_probabilities():
    shares = torch.tensor([[[0.9, 0.1]], [[0.3, 0.7]]])
    torch.testing.assert_close(mean_outputs(shares.log() + 5, "classification").exp(), shares.mean(0))
    torch.testing.assert_close(mean_outputs(shares.logit(), "multilabel").sigmoid(), shares.mean(0))
