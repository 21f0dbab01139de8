"""The worker reaches adapters and objectives only through their protocols."""

from pathlib import Path

import pytest
from PIL import Image
from support.helpers import Log, train

import nbtrain.worker
from nbtrain.worker.adapters import catalog as adapters
from nbtrain.worker.adapters.adapter import Adapter
from nbtrain.worker.objectives import catalog as objectives
from nbtrain.worker.objectives.subject import Subject

WORKER = Path(nbtrain.worker.__file__).parent


def files_that_mention(*words):
    files = sorted(WORKER.rglob("*.py"))
    return [file.relative_to(WORKER).as_posix() for file in files if any(word in file.read_text() for word in words)]


def test_only_an_objective_asks_for_pairs():
    assert files_that_mention("takes_source", "is_paired", "source_dropout") == ["objectives/pairs.py"]


def test_only_its_module_knows_loras_weights():
    assert files_that_mention("lora_A", "LoraLayer", "Matrices") == ["adapters/lora.py"]


@pytest.mark.usefixtures("inline")
def test_an_adapter_in_the_catalog_is_used_through_its_protocol_alone(job, monkeypatch):
    make_lora = adapters.ADAPTERS["lora"]
    called = set()

    class Recording:
        def __init__(self, job, base):
            self.lora = make_lora(job, base)

        def __getattr__(self, name):
            called.add(name)
            return getattr(self.lora, name)

    monkeypatch.setitem(adapters.ADAPTERS, "lora", Recording)
    first = train(job, steps=1)
    run = train(job, steps=1, output="second", init_lora=first.weights)
    run.sample("a ball", count=1, on_event=Log())
    run.export(layout="folder", on_event=Log())
    assert called == {name for name in vars(Adapter) if not name.startswith("_")}


@pytest.mark.usefixtures("inline")
def test_an_objective_in_the_catalog_shapes_draws_and_previews(job, monkeypatch):
    dropped = []

    class Reconstruction(Subject):
        def input_images(self, photo, reader):
            return {"copy": reader.crop(photo)}

        def input_dropout(self, job):
            return 1.0

        def batch_inputs(self, cached, is_dropped):
            assert cached["copy"].equal(cached["mean"])
            dropped.append(is_dropped)
            return {}

        def reference_images(self, photo, reader):
            return [Image.new("RGB", (5, 7))]

        def present(self, result, references):
            return references[0], {}

    monkeypatch.setattr(objectives, "OBJECTIVES", (Reconstruction(), *objectives.OBJECTIVES))
    run = train(job, steps=1, preview_every=1)
    assert any(dropped)
    assert {preview.size for preview in run.previews} == {(5, 7)}
