"""Muon, against its definition."""

import pytest
import torch
from torch import nn

from nbtrain.worker.optimizers import muon, optimizer_class
from nbtrain.worker.profiling.operators import OperatorCount


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def with_gradients(*shapes):
    weights = [nn.Parameter(torch.zeros(shape)) for shape in shapes]
    for weight in weights:
        weight.grad = torch.randn(weight.shape)
    return weights


@pytest.mark.parametrize("shape", [(4, 320), (320, 4), (1, 50), (16, 64)])
@pytest.mark.parametrize("size", [1e-9, 1.0, 1e6])
def test_directions_stay_and_every_singular_value_comes_near_one(shape, size):
    matrices = torch.randn(3, *shape) * size
    left, _, right = torch.linalg.svd(matrices, full_matrices=False)
    in_their_directions = left.mT @ muon.orthogonalised(matrices) @ right.mT
    values = in_their_directions.diagonal(dim1=1, dim2=2)
    assert 0.65 < values.min() <= values.max() < 1.25
    assert (in_their_directions - values.diag_embed()).abs().max() < 1e-3


@pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="this torch has none")
def test_it_steps_as_torchs_own_does():
    ours = with_gradients((8, 96), (96, 8))
    theirs = with_gradients((8, 96), (96, 8))
    # torch aims at an update of 0.2, and nbtrain at 0.3.
    stock = torch.optim.Muon(theirs, lr=0.015, weight_decay=1 / 1.5, momentum=0.9, adjust_lr_fn="match_rms_adamw")
    optimizer = muon.Muon(ours, lr=0.01, weight_decay=1)
    for _ in range(5):
        for one, other in zip(ours, theirs, strict=True):
            one.grad = torch.randn(one.shape)
            other.grad = one.grad.clone()
        optimizer.step()
        stock.step()
    assert all((one - other).norm() / other.norm() < 0.05 for one, other in zip(ours, theirs, strict=True))


def test_weights_without_a_gradient_or_with_one_of_zero_stay_as_they_are():
    weights = with_gradients((4, 8), (4, 8), (4, 8))
    weights[0].grad = None
    weights[1].grad = torch.zeros(4, 8)
    muon.Muon(weights).step()
    assert [bool(weight.any()) for weight in weights] == [False, False, True]


def test_any_module_learns_with_it():
    module = nn.Sequential(nn.Conv2d(2, 6, 3), nn.GroupNorm(2, 6), nn.Flatten(), nn.Linear(24, 3))
    module.gain = nn.Parameter(torch.tensor(1.0))
    inputs = torch.randn(8, 2, 4, 4)
    targets = torch.randn(8, 3)
    losses = []
    optimizer = optimizer_class("muon")(module.parameters(), lr=0.02)
    for _ in range(80):
        optimizer.zero_grad()
        losses.append((module(inputs) * module.gain - targets).square().mean())
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0] / 20


def test_more_weights_of_a_shape_cost_no_more_launches_and_no_wait():
    def counted(copies):
        optimizer = muon.Muon(with_gradients(*[(4, 64), (64, 4)] * copies))
        optimizer.step()
        with OperatorCount() as count:
            optimizer.step()
        return count.launches.total(), count.waits

    assert counted(50) == (counted(2)[0], 0)


def test_a_limit_on_the_stack_changes_nothing(monkeypatch):
    def stepped():
        torch.manual_seed(1)
        muon.Muon(weights := with_gradients(*[(4, 64)] * 5), lr=1).step()
        return torch.stack(weights)

    together = stepped()
    monkeypatch.setattr(muon, "_MOST_STACKED", 2 * 4 * 64)
    torch.testing.assert_close(stepped(), together, atol=1e-4, rtol=0)
