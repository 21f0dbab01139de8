import pytest
from support.helpers import noise_png, write_files

import nbtrain
from nbtrain.mirroring import mirror


@pytest.fixture
def small(inline, models, monkeypatch):
    """The quickest job that still trains for real."""
    monkeypatch.setattr(mirror, "RETRY_SECONDS", 0.01)
    photos = write_files("project/photos", {"a.png": noise_png(1), "b.png": noise_png(2)})
    brief = {"resolution": 16, "rank": 1, "sample_steps": 1, "steps": 4, "checkpoint_every": 2, "preview_every": 0}
    return nbtrain.Job(model=models["sd15"], images=photos, prompt="sks ball", output="project/run", **brief)


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Go to another machine, which shares all but the cache."""
    return lambda name: monkeypatch.setenv("NBTRAIN_CACHE", str(tmp_path / f"cache-{name}"))
