import json
import os
import sys
import types
from pathlib import Path

import pytest
import torch
from support.helpers import Log, command, distance, press_stop, refused, train, write_files

import nbtrain
from nbtrain import UserError, events
from nbtrain.kernel import local, versions
from nbtrain.kernel.diagnosis import device_checks
from nbtrain.worker.torch_build import card_problem


def stub(monkeypatch, package, version, files):
    """Put a package first on the path, which workers inherit."""
    metadata = {
        f"{package}-{version}.dist-info/METADATA": f"Metadata-Version: 2.1\nName: {package}\nVersion: {version}\n"
    }
    monkeypatch.syspath_prepend(
        write_files("stubs", metadata | {f"{package}/{name}": text for name, text in files.items()}).absolute()
    )


def pretend_card(monkeypatch, capability, built_for):
    monkeypatch.setattr(torch.version, "cuda", "12.8")
    answers = {
        "is_available": True,
        "get_device_capability": capability,
        "get_arch_list": built_for,
        "get_device_name": "card",
    }
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, lambda *arguments, answer=answer: answer)
    return card_problem(torch.device("cuda"))


def test_the_doctor_tries_a_real_step_and_holds_no_secrets(capsys, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_" + "s" * 30)
    stub(
        monkeypatch,
        "torchvision",
        "0.1",
        {"__init__.py": f"import os; raise RuntimeError(os.environ['HF_TOKEN'] + {str(Path.home())!r})"},
    )
    code, result, _ = command(capsys, "doctor")
    statuses = {check["name"]: check["status"] for check in result["checks"]}
    assert (code, result["ok"], statuses["training step"], statuses["torchvision"]) == (0, True, "ok", "warning")
    assert "hf_sss" not in json.dumps(result)
    assert str(Path.home()) not in json.dumps(result)


def test_an_outdated_diffusers_is_named_before_anything_starts(job, monkeypatch):
    installed, log = versions.installed, Log()
    monkeypatch.setattr(
        versions, "installed", lambda package: "0.7.0" if package == "diffusers" else installed(package)
    )
    with refused("incompatible_packages", "0.7.0", 'pip install -U "diffusers'):
        train(job, log)
    assert log == []


def test_a_step_that_fails_at_batch_2_is_met_before_any_model_loads(job, inline, monkeypatch):
    def convolve(self, inputs):
        assert len(inputs) == 2
        raise RuntimeError("CUDA error: invalid argument")

    monkeypatch.setattr(torch.nn.Conv2d, "forward", convolve)
    log = Log()
    with refused("tiny_step_failed", "invalid argument", "pip install -U diffusers"):
        train(job, log, class_prompt="a ball")
    assert log.stages == {"checking the installation"}


@pytest.mark.slow
def test_training_and_sampling_need_no_peft(job, monkeypatch):
    stub(monkeypatch, "peft", "0.1.0", {"__init__.py": "raise ImportError('an incompatible version of torchao')"})
    assert train(job, steps=1, train_text_encoder=True).sample("a ball", 1, on_event=Log())


def test_a_torch_build_without_code_for_the_card_is_named_with_the_fix(monkeypatch):
    builds = ["sm_75", "sm_80", "sm_86", "sm_90"]
    assert "sm_60" in (problem := pretend_card(monkeypatch, (6, 0), builds))
    assert "CUDA 12.6" in problem
    problem = pretend_card(monkeypatch, (12, 0), builds)
    assert ("sm_120" in problem, "CUDA 12.6" in problem) == (True, False)
    assert [pretend_card(monkeypatch, card, builds) for card in ((7, 5), (8, 9))] == [None, None]
    assert pretend_card(monkeypatch, (12, 0), [*builds, "compute_90"]) is None


def test_a_cpu_only_torch_beside_an_nvidia_card(job, inline, fake_card, monkeypatch):
    fake_card(("Tesla T4", 14910, 7.5))
    monkeypatch.setattr(torch.version, "cuda", None)
    with pytest.raises(UserError, match="CPU-only build"):
        train(job)
    assert not nbtrain.doctor().ok


@pytest.mark.skipif(sys.platform == "darwin", reason="bitsandbytes is not installed there")
def test_an_optimizer_is_tried_before_use(job, inline, monkeypatch):
    import bitsandbytes

    def step(self, *arguments):
        raise RuntimeError("no kernel for this device")

    monkeypatch.setattr(bitsandbytes.optim.AdamW8bit, "update_step", step)
    log = Log()
    run = train(job, log, method="full", class_prompt="a ball", steps=1)
    [recovery] = log.of(events.Recovered)
    assert (recovery.code, "bitsandbytes" in recovery.text) == ("feature", True)
    assert log.index(recovery) < log.index(log.of(events.ClassImages)[0])
    assert run.record.plan["optimizer"] == "adamw"


@pytest.mark.slow
def test_packages_that_break_at_import_are_left_out(job, monkeypatch):
    stub(monkeypatch, "bitsandbytes", "0.50.0", {"__init__.py": "raise RuntimeError('CUDA setup failed')"})
    stub(monkeypatch, "xformers", "0.0.36", {"__init__.py": "", "ops.py": "raise OSError('built for another torch')"})
    log = Log()
    run = train(job, log, optimizer="adamw8bit", attention="xformers", steps=1)
    lines = [event.text for event in log.of(events.Recovered)]
    assert ["built for another torch" in lines[0], "CUDA setup failed" in lines[1]] == [True, True]
    assert (run.record.plan["optimizer"], run.record.plan["attention"]) == ("adamw", "sdpa")


def test_xformers_is_used_when_it_passes_the_start_up_check(job, inline, monkeypatch):
    """Its kernel needs a card, so a stand-in with its signature does the arithmetic."""
    from diffusers.models import attention_processor

    calls = []

    def kernel(query, key, value, attn_bias=None, op=None, scale=None):
        calls.append(query.shape)
        return torch.nn.functional.scaled_dot_product_attention(query, key, value, scale=scale)

    def switch(self, on, attention_op=None):
        self.set_processor(attention_processor.XFormersAttnProcessor())

    plain = train(job, output="plain")
    monkeypatch.setattr(
        attention_processor,
        "xformers",
        types.SimpleNamespace(ops=types.SimpleNamespace(memory_efficient_attention=kernel)),
    )
    for prefix in ("", "_"):  # from 0.44 on, diffusers calls the private one
        name = f"{prefix}set_use_memory_efficient_attention_xformers"
        monkeypatch.setattr(attention_processor.Attention, name, switch, raising=False)
    monkeypatch.setattr(local, "_is_installed", lambda package: True)
    run = train(job, attention="xformers")
    assert run.record.plan["attention"] == "xformers"
    assert len(calls) > 4 * job.steps
    assert distance(plain, run) < 0.01


def by_name(checkup):
    return {check.name: check for check in checkup.checks}


@pytest.mark.slow(takes_minutes=True)
def test_the_full_doctor_runs_what_a_cpu_can_and_says_what_it_left_out(capsys, hub, tmp_path, inline, monkeypatch):
    # The demo's own test proves the longer, classic job.
    monkeypatch.setattr(device_checks, "practice_job", lambda folder: nbtrain.practice_job(folder, recipe="fast"))
    Path("nbtrain-doctor.md").write_text("an earlier report")
    code, result, _ = command(capsys, "doctor", "--full")
    statuses = {check["name"]: check["status"] for check in result["checks"]}
    assert (code, result.keys(), statuses["left out"]) == (0, {"ok", "checks"}, "skipped")
    proved = ("resuming", "learning", "8-bit and NF4", "offloading", "peak memory", "step time", "plain peft")
    assert [statuses[name] for name in proved] == ["ok"] * len(proved), result
    report = Path("nbtrain-doctor-2.md").read_text()
    assert all(f"| {check['status']} | {check['name']} |" in report for check in result["checks"])
    assert not any(words in report for words in (str(tmp_path), str(Path.home())))
    assert (hub.downloads, Path("nbtrain-doctor.md").read_text()) == ([], "an earlier report")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["nbtrain-doctor-2.md", "nbtrain-doctor.md"]


@pytest.fixture
def brief_proof(monkeypatch):
    """Too few steps to learn the subject, and the practice model in place of SD1.5."""
    job, brief = device_checks.practice_job, {"steps": 4, "num_class_images": 2, "sample_steps": 2}
    monkeypatch.setattr(device_checks, "practice_job", lambda folder: job(folder).replace(**brief))
    for name, value in {"SAMPLES": 2, "TIMED_MODEL": "practice", "_SHORT_STEPS": 6}.items():
        monkeypatch.setattr(device_checks, name, value)


@pytest.mark.slow(takes_minutes=True)
def test_the_full_doctor_on_a_simulated_card_fails_a_job_that_learned_nothing(card, brief_proof):
    checkup = nbtrain.doctor(full=True, on_event=Log())
    checks = by_name(checkup)
    assert ([name for name in checks if checks[name].status == "failed"], checkup.ok) == (["learning"], False), checkup
    assert "in fp16, the subject shows in 0 of 2" in checks["learning"].detail
    assert [checks[name].status for name in ("resuming", "paging", "peak memory", "plain peft")] == ["ok"] * 4, checkup
    assert ("left out" in checks, "unfolded" in checks["step time"].detail, bool(card.paged)) == (False, True, True)


def test_the_full_doctor_can_be_stopped_and_leaves_its_report_so_far(inline, brief_proof):
    cache = os.environ["NBTRAIN_CACHE"]
    with pytest.raises(KeyboardInterrupt):
        nbtrain.doctor(
            full=True, on_event=lambda event: event == events.Progress("encoding photos", 0, 8) and press_stop()
        )
    assert "| ok | training step |" in Path("nbtrain-doctor.md").read_text()
    assert (os.environ["NBTRAIN_CACHE"], "HF_HUB_OFFLINE" in os.environ) == (cache, False)
