"""Products in int8 for a base that is stored so, with torch's real kernel."""

from pathlib import Path

import pytest
import torch
from support import quantised_files
from support.helpers import Log, distance, identical, train

from nbtrain.worker import int8
from nbtrain.worker.families.packed import EightBit, hadamard_signs
from nbtrain.worker.families.storage import PackedLinear
from nbtrain.worker.training import int8_trial
from nbtrain.worker.training.agreement import relative_error


@pytest.mark.parametrize(("dtype", "in_fp16"), [(torch.float32, False), (torch.float16, False), (torch.float32, True)])
def test_both_passes_are_near_the_exact_ones(dtype, in_fp16):
    torch.manual_seed(0)
    values = torch.randint(-127, 128, (40, 64), dtype=torch.int8)
    weight = EightBit(values, torch.rand(40, 1) / 500, hadamard_signs(16))
    layer = PackedLinear(torch.nn.Linear(64, 40, dtype=dtype).requires_grad_(False), dtype, in_fp16, weight)
    layer.choose_scale(torch.device("cpu"))
    size = 1e6 if in_fp16 else 1  # the mixed mode is for values that fp16 cannot hold
    inputs = (size * torch.randn(2, 21, 64)).to(dtype).requires_grad_()
    gradient = torch.randn(2, 21, 40).to(dtype) / size

    def passes():
        output = layer(inputs)
        return output.detach().float(), torch.autograd.grad(output, inputs, gradient)[0].float()

    exact = passes()
    layer.in_int8 = True
    errors = [relative_error(found, expected) for found, expected in zip(passes(), exact, strict=True)]
    assert all(0.002 < error < 0.02 for error in errors), errors


def test_an_overflow_still_shows_and_a_row_of_zeros_stays_zero():
    rows = torch.zeros(32, 8)
    rows[0, 0] = torch.inf
    result = int8.product(rows, torch.ones(8, 8, dtype=torch.int8), torch.ones(8, 1))
    assert not result[0].isfinite().any()
    assert result[1:].count_nonzero() == 0


@pytest.fixture
def job(job, models, inline):
    folder = models["z-image"]
    file = Path("int8.safetensors").absolute()
    quantised_files.write(quantised_files.weights_in(folder / "transformer"), file, "convrot")
    return job.replace(model=file, config_from=folder, steps=3, learning_rate=1e-4)


def test_a_job_learns_the_same_and_its_run_keeps_the_choice(job):
    plain = train(job, log := Log(), output="plain")
    assert "int8_taken" not in log.codes  # a CPU is asked only by name

    job = job.replace(int8_products=True)
    whole = train(job, log := Log(), output="whole")
    assert "int8_taken" in log.codes
    assert 0 < distance(plain, whole) < 0.3
    train(job, Log(at_step=1))
    assert identical(whole, train(job, log := Log()))
    assert "int8_taken" not in log.codes


def test_a_gradient_that_is_too_far_off_rules_it_out(job, monkeypatch):
    monkeypatch.setattr(int8, "_LARGEST", 2)
    run = train(job, log := Log(), int8_products=True)
    assert "int8_declined" in log.codes
    assert identical(run, train(job, output="plain"))


def test_a_base_in_another_form_is_left_as_it_is(job):
    train(job, log := Log(), int8_products=True, quantize="none", steps=1)
    assert "int8_unused" in log.codes


@pytest.mark.slow
@pytest.mark.parametrize(("seconds", "code"), [(1, "int8_taken"), (3, "int8_declined")])
def test_a_card_takes_the_faster_way(job, card, monkeypatch, seconds, code):
    times = iter([2, seconds])
    timed_pass = int8_trial._timed_pass
    monkeypatch.setattr(
        int8_trial, "_timed_pass", lambda *given: int8_trial._Pass(timed_pass(*given).gradient, next(times))
    )
    assert train(job, log := Log(), steps=1).finished
    assert code in log.codes
