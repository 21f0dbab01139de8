"""Machines that are not a plain Linux box with a whole card."""

import platform

import pytest
from support.helpers import Log, train

import nbtrain
from nbtrain import Job, UserError
from nbtrain.core import hosts
from nbtrain.kernel import process
from nbtrain.planning import hardware

SPLIT = """GPU 0: NVIDIA L4 (UUID: GPU-0)
GPU 1: NVIDIA A100-SXM4-40GB (UUID: GPU-1)
  MIG 3g.20gb     Device  0: (UUID: MIG-c78853aa-0001)
  MIG 1g.5gb      Device  1: (UUID: MIG-b4b2228d-0002)
  MIG 1c.2g.10gb  Device  2: (UUID: MIG-GPU-1/5/0)"""


@pytest.mark.parametrize(
    ("release", "expected"), [("6.8.0-generic", "expandable_segments:True"), ("5.15.1-microsoft-standard-WSL2", None)]
)
def test_expandable_segments_are_left_off_on_wsl(monkeypatch, release, expected):
    monkeypatch.setattr(platform, "release", lambda: release)
    monkeypatch.setattr(hosts, "on_windows", lambda: False)
    for name in ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"):
        monkeypatch.delenv(name, raising=False)
    assert process._environment("cuda", 1).get("PYTORCH_CUDA_ALLOC_CONF") == expected


def test_two_processes_on_windows_are_refused_first(job, monkeypatch, tmp_path):
    monkeypatch.setattr(hosts, "on_windows", lambda: True)
    with pytest.raises(UserError, match="Windows can start only one"):
        train(job, log := Log(), processes=2, batch_size=2)
    assert (log, (tmp_path / "run").exists()) == ([], False)


@pytest.mark.parametrize(
    ("visible", "name", "size"),
    [
        ("MIG-b4b2228d-0002", "MIG 1g.5gb", 5),
        ("MIG-c788", "MIG 3g.20gb", 20),
        ("MIG-GPU-1/5/0,MIG-c788", "MIG 1c.2g.10gb", 10),
        ("1", "MIG 3g.20gb", 20),
        ("0", "L4", 22),
    ],
)
def test_a_mig_slice_is_a_card_of_its_own_size(fake_card, monkeypatch, visible, name, size):
    fake_card(("NVIDIA L4", 22528, 8.9), ("NVIDIA A100-SXM4-40GB", "[Insufficient Permissions]", 8.0), listing=SPLIT)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    plan = nbtrain.plan(Job(model="sd15", images="a", output="b"))
    assert (plan.hardware.name.endswith(name), plan.hardware.count, plan.setup.precision) == (True, 1, "bf16")
    assert 0.9 * size < plan.hardware.free_gib <= size
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "MIG-none")
    assert hardware.nvidia_cards() == []
