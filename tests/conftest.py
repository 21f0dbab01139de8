import functools
import gc
import importlib
import json
import os
import shutil
import sys
import tempfile
from contextlib import nullcontext
from pathlib import Path

import pytest
from support import hub_server

# The Hub client reads these once, at import. No test can then reach the real Hub, or the user's own token.
HUB = hub_server.Hub()
# Parallel workers inherit this process's environment, so the user's own values are passed down to them.
_own = {name: os.environ.get(name) for name in ("HF_ENDPOINT", "HF_HOME")}
OUTSIDE = json.loads(os.environ.setdefault("NBTRAIN_TESTS_OUTSIDE", json.dumps(_own)))
os.environ.update(
    HF_ENDPOINT=HUB.url,
    HF_HOME=tempfile.mkdtemp(prefix="nbtrain-tests-"),
    HF_HUB_DISABLE_XET="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    CIVITAI_ENDPOINT=HUB.url,
    NO_PROXY="127.0.0.1,localhost",
)
for name in ("HF_TOKEN", "CIVITAI_TOKEN", "WANDB_API_KEY", "HF_HUB_CACHE", "HF_HUB_OFFLINE"):
    os.environ.pop(name, None)
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = "1"

from hypothesis import settings  # noqa: E402
from support import helpers, machines, site_server, tiny  # noqa: E402

import nbtrain  # noqa: E402
from nbtrain.core import credentials  # noqa: E402
from nbtrain.kernel import process  # noqa: E402
from nbtrain.planning import hardware, profile  # noqa: E402

settings.register_profile("quick", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("quick")


def pytest_collection_modifyitems(items):
    """The longest go first, or one core would sit idle while the other ends on one of them."""
    items.sort(key=lambda item: not any(mark.kwargs.get("takes_minutes") for mark in item.iter_markers("slow")))


def pytest_sessionfinish():
    shutil.rmtree(os.environ["HF_HOME"], ignore_errors=True)


def _spare_the_collector():
    """As the worker does after its imports. A job collects several times, and would walk all of torch at each."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def isolated(request, tmp_path, monkeypatch):
    """Each test has its own cache and working directory, and sees no GPU unless it is marked."""
    monkeypatch.setenv("NBTRAIN_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    hardware.forget_readings()
    credentials.forget()
    if not request.node.get_closest_marker("gpu"):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
        monkeypatch.setattr(hardware, "has_apple_gpu", lambda: False)
    elif not hardware.nvidia_cards():
        pytest.skip("needs an NVIDIA card")
    _spare_the_collector()
    yield
    nbtrain.release()


@pytest.fixture(scope="session")
def remembered_patch_faults():
    """`Patch.fault`, checking each patch once for a device and dtype. It takes a tenth of a short job."""
    from nbtrain.worker.patches.patch import Patch

    return functools.cache(Patch.fault)


@pytest.fixture
def inline(monkeypatch, remembered_patch_faults):
    """Run the worker's functions in this process, which saves its imports."""
    monkeypatch.setattr(process, "Worker", helpers.InlineWorker)
    monkeypatch.setattr("nbtrain.worker.patches.patch.Patch.fault", remembered_patch_faults)
    importlib.import_module("nbtrain.worker.families.sdxl")
    _spare_the_collector()


@pytest.fixture
def job(tmp_path):
    """A short job on the practice model, without class images or previews."""
    short = {"steps": 4, "num_class_images": 3, "sample_steps": 2, "preview_every": 0, "rank": 4}
    demo = nbtrain.practice_job(tmp_path)
    return nbtrain.Job(model="practice", images=demo.images, prompt=demo.prompt, output=demo.output, **short)


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """Folders of tiny random models, by family."""
    return tiny.Models(tmp_path_factory.mktemp("models"))


@pytest.fixture
def hub(monkeypatch):
    HUB.reset()
    monkeypatch.setenv("HF_TOKEN", hub_server.WRITE_TOKEN)
    yield HUB
    HUB.reset()


@pytest.fixture
def site(monkeypatch):
    """It is also Civitai."""
    site = site_server.Site()
    monkeypatch.setenv("CIVITAI_ENDPOINT", site.url)
    monkeypatch.setattr("nbtrain.models.retries.FIRST_WAIT", 0.001)
    yield site
    site.close()


@pytest.fixture
def move_to(tmp_path, monkeypatch):
    """Make this process look like "colab" or "kaggle", without a login. Returns the user's account there."""

    def move(host):
        account = machines.Account(tmp_path)
        monkeypatch.syspath_prepend(machines.STAND_INS)
        monkeypatch.delenv("HF_TOKEN", raising=False)
        for name, value in (
            machines.MARKS[host] | {"STAND_IN_ACCOUNT": account.file, "STAND_IN_KERNEL": os.getpid()}
        ).items():
            monkeypatch.setenv(name, str(value))
        return account

    yield move
    for name in [name for name in sys.modules if name.startswith(("google.colab", "kaggle_secrets"))]:
        del sys.modules[name]
    if "google" in sys.modules:
        vars(sys.modules["google"]).pop("colab", None)


@pytest.fixture
def outside_environment():
    """For a subprocess that has to download a real model."""
    return {name: value for name, value in (os.environ | OUTSIDE).items() if value is not None}


@pytest.fixture
def fake_card(tmp_path, monkeypatch):
    """Make nvidia-smi report cards, each as (name, free MiB, compute capability). `listing` is for its -L."""

    def install(*cards, listing=""):
        rows = [
            [str(index), f"GPU-{index}", name, str(free), str(capability)]
            for index, (name, free, capability) in enumerate(cards)
        ]
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        if os.name == "nt":
            pytest.skip("the stand-in is a shell script")
        program = tmp_path / "bin" / "nvidia-smi"
        program.parent.mkdir(exist_ok=True)
        table = "\n".join(", ".join(row) for row in rows)
        program.write_text(f"#!/bin/sh\nif [ \"$1\" = -L ]; then echo '{listing}'; else echo '{table}'; fi\n")
        program.chmod(0o755)
        monkeypatch.setenv("PATH", f"{program.parent}{os.pathsep}{os.environ['PATH']}")
        hardware.forget_readings()

    return install


@pytest.fixture
def plug_in(inline, fake_card, monkeypatch, tmp_path_factory):
    """Give the worker a simulated card: "cuda" for a T4, or "mps"."""
    from support.simulated_card import SimulatedCard

    def plug(kind):
        card = SimulatedCard(kind)

        class Worker(helpers.InlineWorker):
            def run(self, *arguments):
                with nullcontext() if self.device == "cpu" else card.plugged_in():
                    return super().run(*arguments)

        monkeypatch.setattr(process, "Worker", Worker)
        if kind == "cuda":
            fake_card(("Tesla T4", 14910, 7.5))
        else:
            monkeypatch.setattr(hardware, "has_apple_gpu", lambda: True)
        return card

    # A card needs a plan, and so a trace of each tiny model. They are shared between tests.
    monkeypatch.setattr(profile, "cache_folder", tmp_path_factory.getbasetemp)
    return plug


@pytest.fixture
def card(plug_in):
    return plug_in("cuda")


@pytest.fixture(scope="session")
def dino_folder():
    """The real DINOv2. This process cannot reach the Hub, so another one downloads it."""
    environment = {name: value for name, value in (os.environ | OUTSIDE).items() if value is not None}
    code = "from nbtrain.models.helpers import fetch_dino; print(fetch_dino())"
    return Path(helpers.python(code, env=environment).strip())


@pytest.fixture
def dino(hub, dino_folder):
    """Serve the real DINOv2 from the tests' Hub."""
    hub.publish("facebook/dinov2-small", dino_folder)
    yield
    shutil.rmtree(Path(os.environ["HF_HOME"], "hub/models--facebook--dinov2-small"), ignore_errors=True)
