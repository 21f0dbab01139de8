"""The mixed mode's products and attention, against fp64, at sizes far outside fp16's range."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from nbtrain.worker.devices import HOST
from nbtrain.worker.families.storage import Nf4Linear, ScaledLinear
from nbtrain.worker.fp16 import products
from nbtrain.worker.fp16.attention import scaled_attention


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def gaps(ours, exact, inputs, of_output):
    """Of the output, and then of each input's gradient."""
    results = []
    for function, dtype in ((ours, torch.float32), (exact, torch.float64)):
        given = [one.to(dtype, copy=True).requires_grad_() for one in inputs]
        output = function(*given)
        results.append([output.detach(), *torch.autograd.grad(output, given, of_output.to(dtype))])
    return [float((found - expected).norm() / expected.norm()) for found, expected in zip(*results, strict=True)]


def stored(weight, kind):
    like = nn.Linear(*weight.shape[::-1]).requires_grad_(False)
    layer = ScaledLinear(like) if kind == "plain" else Nf4Linear(like, torch.float32, in_fp16=True)
    layer.load_weight(lambda: weight, HOST)
    return layer


def product_gaps(layer, inputs, down, up, of_output):
    def exact(inputs, down, up):
        return functional.linear(inputs, layer.expanded().double() + up @ down, layer.bias.double())

    return gaps(
        lambda inputs, *matrices: products.linear(inputs, layer, *matrices), exact, (inputs, down, up), of_output
    )


def test_a_unit_is_a_power_of_two_that_brings_its_size_just_under_the_limit():
    sizes = torch.cat([10 ** torch.linspace(-15, 15, 200), 2.0 ** torch.arange(-8, 8)])
    units = products.scale_for(sizes, 256)
    assert (torch.frexp(units).mantissa == 0.5).all()
    assert ((sizes / units >= 128) & (sizes / units < 256)).all()


@pytest.mark.parametrize("kind", ["plain", "nf4"])
@pytest.mark.parametrize(("of_inputs", "of_weight", "of_gradient"), [(1, 1, 1), (1e6, 1e6, 1e-12), (1e-7, 1e-7, 1e7)])
def test_a_product_and_its_gradients(kind, of_inputs, of_weight, of_gradient):
    layer = stored(torch.randn(96, 64) * of_weight, kind)
    tokens = 10 ** torch.linspace(-3, 0, 50)[:, None]
    inputs = torch.randn(2, 50, 64) * tokens * of_inputs
    of_output = torch.randn(2, 50, 96) / tokens * of_gradient
    assert max(product_gaps(layer, inputs, torch.randn(4, 64), torch.randn(96, 4) * of_weight, of_output)) < 2e-3


@pytest.mark.parametrize("kind", ["plain", "nf4"])
def test_nothing_overflows_where_every_term_adds_up(kind):
    almost = 1.999  # just under a power of two, so no room is left over
    inputs, down, up, of_output = (
        torch.full(shape, almost) for shape in ((1024, 256), (4, 256), (256, 4), (1024, 256))
    )
    assert max(product_gaps(stored(torch.full((256, 256), almost), kind), inputs, down, up, of_output)) < 2e-3


def test_one_huge_channel_leaves_the_others_their_digits():
    inputs = torch.randn(8, 64)
    weight = torch.randn(64, 64)
    inputs[:, 0] = 1e6
    weight[:, 0] = 0
    layer = stored(weight, "plain")
    expected = functional.linear(inputs, weight, layer.bias)
    assert (layer(inputs) - expected).norm() / expected.norm() < 2e-3


def test_zeros_stay_zeros_and_a_nan_stays_a_nan():
    layer = stored(torch.randn(8, 8), "plain")
    inputs = torch.zeros(2, 8)
    inputs[1, 0] = torch.nan
    output = products.linear(inputs, layer, torch.randn(2, 8), torch.zeros(8, 2))
    assert output[0].equal(layer.bias)
    assert output[1].isnan().all()


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize(("of_queries", "of_values", "of_gradient"), [(1, 1, 1), (1e6, 1e6, 1e-12), (1e-6, 1e-7, 1e7)])
def test_attention_and_its_gradients(masked, of_queries, of_values, of_gradient):
    query, key, value, of_output = torch.randn(4, 2, 3, 200, 16)
    mask = torch.rand(2, 1, 1, 200) < 0.7 if masked else None
    attend = functional.scaled_dot_product_attention
    inputs = query * of_queries, key / of_queries, value * of_values * torch.tensor([1, 1e-4, 1e4]).view(3, 1, 1)

    def ours(*given):
        return scaled_attention(attend, *given, mask)

    def exact(*given):
        return attend(*given, mask)

    assert max(gaps(ours, exact, inputs, of_output * of_gradient)) < 3e-3
