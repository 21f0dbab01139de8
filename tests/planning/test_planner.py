import shutil
from collections import namedtuple
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.helpers import Log, command, python, refused, train

import nbtrain
from nbtrain import Job, events
from nbtrain.core import hosts
from nbtrain.kernel import warm_worker
from nbtrain.models.describe import describe
from nbtrain.planning import hardware, profile
from nbtrain.planning.plan import Plan
from nbtrain.settings.job import ModelJob
from nbtrain.worker import meter
from nbtrain.worker.profiling.fit import Fitter, variants
from nbtrain.worker.profiling.trace import FakeJob, trace_stages, trace_step, trace_update
from nbtrain.worker.training.agreement import gradient, in_fp32

PRIOR = {"class_prompt": "a photo of dog"}
T4_CARD = ("Tesla T4", 14910, 7.5)
# The card, the job, and the most of the forward pass that may be recomputed.
MUST_FIT = {
    "sd15-lora-4": (4, {"model": "sd15", **PRIOR}, 1),
    "sd15-lora-t4": ("T4", {"model": "sd15", **PRIOR}, 0),
    "sd15-full-8": (8, {"model": "sd15", "method": "full", **PRIOR}, 1),
    "sd15-full-t4": ("T4", {"model": "sd15", "method": "full", **PRIOR}, 0),
    "sd15-full-text-t4": ("T4", {"model": "sd15", "method": "full", "train_text_encoder": True, **PRIOR}, 0),
    "sdxl-lora-8": (8, {"model": "sdxl", **PRIOR}, 1),
    "sdxl-lora-t4": ("T4", {"model": "sdxl", **PRIOR}, 1 / 3),
    "sd15-full-ema-t4": (
        "T4",
        {"model": "sd15", "method": "full", "ema": True, "gradient_accumulation": 4, "precision": "fp16"},
        1,
    ),
    **{
        f"{model}-{side}-{precision}": (
            "T4",
            {"model": model, "resolution": side, "quantize": quantize, "precision": precision, **PRIOR},
            1,
        )
        for model, side, quantize in (
            ("flux2-klein", 512, "none"),
            ("flux2-klein", 1024, "none"),
            ("flux1", 512, "nf4"),
            ("z-image", 512, "none"),
            ("anima", 1024, "none"),
            ("krea2", 512, "nf4"),
        )
        for precision in ("fp16", "fp32")
    },
    **{
        f"{model}-default": ("T4", {"model": model, **PRIOR}, 1)
        for model in ("qwen-image-2.1", "flux3-klein", "flux2-klein-9b")
    },
    "z-image-default": ("T4", {"model": "z-image", **PRIOR}, 0),
    "sd15-full-6": (6, {"model": "sd15", "method": "full", "optimizer": "adafactor", **PRIOR}, 1),
    "sdxl-full-t4": ("T4", {"model": "sdxl", "method": "full", "optimizer": "adafactor", **PRIOR}, 1),
    "sd15-lora-ema-t4": ("T4", {"model": "sd15", "ema": True, "gradient_accumulation": 4, "precision": "fp16"}, 0),
}
# A step's traced peak in GiB, under the plan. A change that raises one has to be a decision.
TRACED = {
    "sd15-lora-4": 3.07,
    "sd15-lora-t4": 3.07,
    "sd15-full-8": 6.89,
    "sd15-full-t4": 8.74,
    "sd15-full-text-t4": 9.69,
    "sdxl-lora-8": 6.97,
    "sdxl-lora-t4": 11.00,
    "sd15-full-ema-t4": 13.21,
    "flux2-klein-512-fp16": 13.11,
    "flux2-klein-512-fp32": 13.12,
    "flux2-klein-1024-fp16": 12.80,
    "flux2-klein-1024-fp32": 13.05,
    "flux1-512-fp16": 13.22,
    "flux1-512-fp32": 12.84,
    "z-image-512-fp16": 13.11,
    "z-image-512-fp32": 13.21,
    "anima-1024-fp16": 12.97,
    "anima-1024-fp32": 12.88,
    "krea2-512-fp16": 13.13,
    "krea2-512-fp32": 12.83,
    "qwen-image-2.1-default": 13.01,
    "flux3-klein-default": 12.9,
    "flux2-klein-9b-default": 13.1,
    "z-image-default": 12.6,
    "sd15-full-6": 5.19,
    "sdxl-full-t4": 12.68,
    "sd15-lora-ema-t4": 2.40,
}


def plan(gpu="T4", **settings):
    return nbtrain.plan(Job(**{"model": "sd15", "images": "no photos yet", "output": "run"} | settings), gpu)


@pytest.mark.parametrize("case", MUST_FIT)
def test_the_promised_jobs_are_planned_to_fit(case):
    gpu, settings, recomputed = MUST_FIT[case]
    planned = plan(gpu, **settings)
    assert planned.fits
    assert {"encoding text", "encoding photos", "training", "previews", "saving"} <= planned.stages.keys()
    assert planned.peak_gib == pytest.approx(TRACED[case], rel=0.03)
    assert planned.budget_gib == pytest.approx({4: 3.30, 6: 5.19, 8: 7.08, "T4": 13.26}[gpu], abs=0.01)
    assert planned.estimate.recomputed_share(planned.setup) <= recomputed
    assert planned.ram_gib < 10


# These run the same code as a job that is traced, on the same model or with the same kind of layers.
TRACED_ELSEWHERE = {
    "sd15-lora-4",
    "z-image-default",
    "flux2-klein-1024-fp32",
    "z-image-512-fp32",
    "anima-1024-fp32",
    "krea2-512-fp32",
}


@pytest.mark.slow
@pytest.mark.parametrize("case", [case for case in MUST_FIT if case not in TRACED_ELSEWHERE])
def test_the_promised_jobs_fit_by_trace(case):
    planned = plan(MUST_FIT[case][0], **MUST_FIT[case][1])
    traced = trace_step(planned.job, describe(planned.job), planned.setup)
    assert traced <= min(planned.budget_gib, TRACED[case] + 0.005)
    assert -0.03 <= planned.peak_gib / traced - 1 <= 0.1
    if planned.planner.base.spec.has_large_text_encoder:
        for stage, peak in trace_stages(planned.job, describe(planned.job), planned.setup).items():
            assert peak <= min(1.03 * planned.stages[stage], planned.budget_gib), stage


@pytest.mark.parametrize(
    "settings",
    [
        {"batch_size": 4, "rank": 16},
        {
            "batch_size": 4,
            "micro_batch": 3,
            "gradient_checkpointing": 0.5,
            "targets": "all",
            "train_text_encoder": True,
        },
        {
            "method": "full",
            "optimizer": "adamw",
            "batch_size": 2,
            "ema": True,
            "offload_optimizer": True,
            "offload_ema": True,
        },
        {"method": "full", "optimizer": "adafactor", "batch_size": 2, "gradient_checkpointing": 0.5},
    ],
)
def test_the_prediction_matches_what_a_real_step_allocates(job, inline, settings):
    job, log = job.replace(memory_limit=1, steps=2, **settings), Log()
    train(job, log)
    assert nbtrain.plan(job).peak_gib == pytest.approx(log.of(events.Step)[-1].peak_gib, rel=0.05)


@pytest.mark.parametrize(
    ("preset", "section"),
    [
        ("practice", "attention half"),
        # The other presets' profiles are held against traces of the promised jobs, above.
        pytest.param("practice", "full fp32", marks=pytest.mark.slow),
        pytest.param("sd21", "all dora half", marks=pytest.mark.slow),
        pytest.param("z-image", "attention mixed", marks=pytest.mark.slow),
    ],
)
def test_the_shipped_profiles_are_those_of_todays_step(preset, section):
    job = ModelJob(model=preset)
    base = describe(job)
    shipped, fitter, kinds = profile.find(job, base, "fp16"), Fitter(job, base), variants(job, base)
    traced = fitter.common() | {section: fitter.training(*kinds[section])}
    assert traced == {name: shipped[name] for name in traced}
    assert shipped.keys() == {"architecture", *traced, *kinds}


@pytest.mark.parametrize("preset", ["sd15", "sdxl", "flux2-klein", "flux1", "anima", "krea2"])
def test_each_shipped_profile_has_a_section_for_every_kind_of_job(preset):
    job = ModelJob(model=preset)
    base = describe(job)
    assert profile.find(job, base, "fp16").keys() >= variants(job, base).keys()


@pytest.mark.slow
def test_a_step_has_no_more_flops_or_launches_than_it_had():
    planned = plan(**PRIOR)
    _, operators = trace_update(planned.job, describe(planned.job), planned.setup)
    assert (operators.launches.total() <= 2795, operators.flops < 3.41e12, operators.waits) == (True, True, 0)


@pytest.mark.slow
def test_an_unknown_architecture_is_traced_once(job, models, inline):
    job = job.replace(model=models["sdxl"], batch_size=3, resolution=64, gradient_checkpointing=0.3)
    base = describe(job)
    assert profile.find(job, base, "fp16") is None
    planned = nbtrain.plan(job, "T4")
    assert planned.peak_gib == pytest.approx(trace_step(planned.job, base, planned.setup), rel=0.05)
    assert profile.find(planned.job, base, "fp16")


def test_planning_imports_no_torch_and_downloads_nothing():
    code = (
        "import sys, nbtrain; nbtrain.plan(nbtrain.Job(model='sdxl', images='a', output='b'), 8); print(*sys.modules)"
    )
    assert not {"torch", "huggingface_hub", "diffusers", "transformers"} & set(python(code).split())


@given(
    settings=st.fixed_dictionaries(
        {
            "model": st.sampled_from(["sd15", "sd21", "sdxl"]),
            "method": st.sampled_from(["lora", "full"]),
            "batch_size": st.integers(1, 9),
            "ema": st.booleans(),
        },
        optional={
            "precision": st.sampled_from(["fp16", "fp32"]),
            "optimizer": st.sampled_from(["adamw", "adamw8bit"]),
            "micro_batch": st.integers(1, 4),
        }
        | dict.fromkeys(["gradient_checkpointing", "offload_optimizer", "vae_tiling"], st.booleans()),
    ),
    size=st.integers(2, 80),
)
def test_pins_hold_more_memory_is_never_slower_and_the_nearest_job_fits(settings, size):
    planned, roomier = plan(size, **settings), plan(size + 4, **settings)
    assert all(value == settings.get(name, value) for name, value in planned.settings.items())
    assert planned.setup.resolution == {"sd15": 512, "sd21": 768, "sdxl": 1024}[settings["model"]]
    if planned.fits:
        assert roomier.fits
        assert roomier.planner._cost(roomier.setup) <= planned.planner._cost(planned.setup)
        assert nbtrain.plan(planned.job.replace(**planned.settings), size).peak_gib == pytest.approx(planned.peak_gib)
    elif planned.nearest_job:
        assert nbtrain.plan(planned.nearest_job, size).fits


def test_only_as_many_blocks_as_needed_are_checkpointed():
    shares = [plan(size, model="sdxl").setup.gradient_checkpointing for size in (7.5, 9, 10, 24)]
    assert 1 > shares[0] > shares[1] > shares[2] > shares[3] == 0


@pytest.mark.parametrize(
    ("gpu", "precision"), [("T4", "fp16"), ("Tesla V100", "fp16"), ("16GB", "fp16"), ("l4", "bf16"), ("4090", "bf16")]
)
def test_precision_goes_by_compute_capability(gpu, precision):
    assert plan(gpu).settings["precision"] == precision


def test_a_job_that_cannot_fit_is_told_so_with_the_nearest_that_does(job, fake_card, hub, capsys):
    fake_card(T4_CARD)
    job = job.replace(model="sdxl", method="full")
    with refused("does_not_fit", "Tesla T4", 'optimizer = "adafactor"'):
        train(job)
    assert hub.downloads == []
    job.save("job.toml")
    code, result, _ = command(capsys, "plan", "job.toml", "--gpu", "T4")
    assert (code, result["fits"], result["nearest"]) == (0, False, {"optimizer": "adafactor"})
    assert nbtrain.plan(job, 8).nearest == {"method": "lora"}
    assert nbtrain.plan(job.replace(optimizer="adafactor"), 8).nearest == {"method": "lora", "optimizer": "auto"}
    assert command(capsys, "plan", "job.toml", "--gpu", "T5")[0] == 2


def test_nf4_is_chosen_only_to_fit_and_never_against_a_pin():
    assert (plan(model="flux1").fits, plan(model="flux1").setup.quantize) == (True, "nf4")
    assert plan(80, model="flux1").setup.quantize == "none"
    planned = plan(model="flux1", quantize="none")
    assert (planned.fits, planned.nearest, planned.setup.quantize) == (False, {"quantize": "auto"}, "none")
    assert "changes the result a little" in planned.advice
    assert "changes the result a little" in repr(plan(model="flux1", quantize="nf4"))
    assert plan(model="sdxl", quantize="nf4").stages["saving"] < 0.5 * plan(model="sdxl").stages["saving"]


def test_a_text_encoder_that_does_not_fit_the_card_stays_on_disk():
    settings = {"model": "qwen-image-2.1", "quantize": "nf4"}
    assert (plan(9.5, **settings).fits, plan(9.5, **settings).setup.text_from_disk) == (True, True)
    assert not plan(**settings).setup.text_from_disk


def test_the_duration_is_an_estimate_until_steps_are_timed(job, inline):
    job, log = job.replace(steps=50), Log(at_step=6)
    assert "an estimate" in repr(nbtrain.plan(job))
    train(job, log)
    assert "an estimate" in log.of(events.Planned)[0].duration
    timed, seconds = nbtrain.plan(job), sorted(step.seconds for step in log.of(events.Step)[:5])
    assert ("measured" in repr(timed), timed.times["training"]) == (True, pytest.approx(50 * seconds[2] / 60))
    assert "an estimate" in nbtrain.plan(job, "T4").duration
    assert "an estimate" in nbtrain.plan(job.replace(batch_size=9)).duration


def test_ram_and_disk_count_too(fake_card, monkeypatch):
    fake_card(T4_CARD)
    monkeypatch.setattr(hardware, "available_ram_gib", lambda: 3.0)
    assert "RAM" in plan(None).advice
    monkeypatch.setattr(hardware, "available_ram_gib", lambda: 12.0)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: namedtuple("Usage", "free")(8 * 2**30))
    assert plan(None).fits
    assert "disk" in plan(None, method="full").advice


def test_the_card_is_read_without_cuda_and_an_idle_worker_counts_as_free(fake_card, monkeypatch):
    fake_card(("NVIDIA L4", 3072, 8.9), T4_CARD)
    assert (plan(None).hardware.free_gib, plan(None).setup.precision) == (3, "bf16")
    assert plan(None, processes=2, batch_size=2).setup.precision == "fp16"
    with refused("too_many_processes", "3"):
        plan(None, processes=3)
    monkeypatch.setattr(warm_worker, "held_gib", lambda: 5.0)
    assert plan(None).hardware.free_gib == 8
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    assert plan(None).hardware.name == "Tesla T4"


def test_the_limit_is_on_by_default_where_the_driver_spills(fake_card, monkeypatch):
    fake_card(T4_CARD)
    monkeypatch.setattr(hosts, "has_windows_driver", lambda: False)
    assert plan(None).setup.memory_limit is None
    monkeypatch.setattr(hosts, "has_windows_driver", lambda: True)
    assert plan(None).setup.memory_limit == pytest.approx(14.06, abs=0.01)


def test_buckets_and_several_processes_are_allowed_for():
    square = plan(8, method="full", **PRIOR)
    mixed = Plan(replace(square.planner, mixed_shapes=True))
    assert mixed.fits
    assert mixed.estimate.step(square.setup) > square.peak_gib
    assert plan(20, method="full", optimizer="adamw", processes=2, **PRIOR).fits


def test_the_plan_states_what_is_mirrored_and_what_can_be_lost():
    lora, full = plan(mirror=True), plan(mirror=True, method="full")
    assert (lora.minutes_at_risk, full.minutes_at_risk) == (4, 30)
    assert 0 < lora.mirrored_gib < 0.2
    assert 3 < full.mirrored_gib < 8
    assert "a disconnect loses" in repr(lora)
    assert "<table>" in lora._repr_html_()


@pytest.mark.parametrize("model", ["sd15", "sd21", "sdxl", "flux1", "flux2-klein"])
@pytest.mark.parametrize("targets", ["attention", "attention_ff", "kohya", "all"])
def test_a_high_rank_pass_holds_a_cast_copy_and_the_gradients_of_its_weights(model, targets):
    estimate = plan(
        "H100", model=model, targets=targets, rank=1024, resolution=256, gradient_checkpointing=True
    ).estimate
    assert estimate._pass_peak("first", 1, 1.0) > 6 * estimate.trainable


@pytest.mark.slow
@pytest.mark.parametrize(("model", "quantize"), [("z-image", "none"), ("krea2", "nf4")])
def test_the_comparison_with_fp32_fits_a_t4_beside_the_largest_models(model, quantize):
    planned = nbtrain.plan(nbtrain.Job(model=model, images="photos", output="run", quantize=quantize), "T4")
    fake = FakeJob(planned.job, planned.planner.base, planned.setup)
    trained = fake.model()
    with fake.running(), meter.Meter() as counter, in_fp32(meter.counted(trained)):
        fake.context = trained.context
        gradient(trained, fake.batch(1))
    peak = (counter.peak + planned.estimate.optimizer_state(planned.setup)) / 2**30
    print(f"{model}: {peak:.2f} GiB")
    assert planned.estimate.weights / 2**30 < peak < planned.budget_gib
