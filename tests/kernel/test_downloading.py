"""Text and photos are encoded while the denoiser downloads."""

import pytest
from support.helpers import Log, identical, train, wait_for

from nbtrain.core.files import cache_folder
from nbtrain.events import Stage
from nbtrain.models import downloads

ENCODING = {Stage.ENCODING_TEXT, Stage.ENCODING_PHOTOS}


@pytest.fixture
def job(job, hub, models, tmp_path):
    """On a Hub model that no other test has left in the cache."""
    hub.publish(name := f"maker/{tmp_path.name}", models["sd15"])
    return job.replace(model=name, steps=1)


@pytest.mark.slow
def test_a_real_worker_encodes_during_a_slow_download_and_changes_nothing(job, models, monkeypatch):
    download = downloads.download

    def slow_download(hub, name):
        if name == "unet/diffusion_pytorch_model.safetensors":
            wait_for(lambda: len(list(cache_folder().glob("latents/*/*/[!.]*.safetensors"))) == 6)
        return download(hub, name)

    monkeypatch.setattr(downloads, "download", slow_download)
    run = train(job, log := Log())
    assert not ENCODING & log.stages
    assert identical(run, train(job, model=models["sd15"], output="local"))


def test_what_the_first_worker_fails_at_is_done_again(job, inline, monkeypatch):
    def fail(request, channel):
        raise RuntimeError

    monkeypatch.setattr("nbtrain.worker.dispatch.encode", fail)
    assert train(job, log := Log()).finished
    assert log.stages >= ENCODING


def test_no_worker_is_started_for_a_model_that_is_downloaded(job, inline, monkeypatch):
    train(job, log := Log())
    assert not ENCODING & log.stages
    monkeypatch.delattr("support.helpers.InlineWorker.start")
    assert train(job, steps=2).step == 2
