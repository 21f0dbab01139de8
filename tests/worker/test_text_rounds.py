"""Captions that are too many for the cache are encoded in rounds, and the result is the same."""

import os
from pathlib import Path

import pytest
from support.helpers import Log, identical, noise_png, train, write_files

from nbtrain import events
from nbtrain.core.files import GIB
from nbtrain.data import text_load
from nbtrain.data.text_load import TextLoad
from nbtrain.kernel import local
from nbtrain.models.describe import describe
from nbtrain.planning import hardware
from nbtrain.settings.job import ModelJob


def cached_texts():
    return len(list(Path(os.environ["NBTRAIN_CACHE"]).glob("text/*/*/*")))


def test_rounds_train_the_same_weights_with_few_captions_in_the_cache(job, inline, monkeypatch):
    files = {f"{number}.png": noise_png(number) for number in range(60)}
    write_files("many", files | {f"{number}.txt": f"sks ball {number}" for number in range(60)})
    job = job.replace(images="many", captions={}, steps=12, batch_size=2, caption_dropout=0.2, preview_every=6)
    whole = train(job, output="whole")
    assert cached_texts() > 60

    base = describe(job)
    monkeypatch.setenv("NBTRAIN_CACHE", str(Path("small cache").absolute()))
    monkeypatch.setattr(text_load, "CACHE_FOR_A_ROUND", 16 * 2 * base.spec.text_numbers(base.configs))
    log = Log(at_step=7)
    counts = []

    def watch(event):
        counts.append(cached_texts())
        log(event)

    assert not train(job, watch).finished
    assert identical(train(job, watch), whole)
    assert len(log.of(events.Started)) == 3
    assert (max(counts) <= 32, cached_texts(), log.codes.count("preview_failed")) == (True, 2, 0)


def test_the_plan_for_50000_captions_counts_one_round():
    job = ModelJob(model="flux2-klein")
    plan = local.make_plan(job, describe(job), hardware.T4, Log(), texts=TextLoad(50_000))
    assert plan.text_cache_gib == pytest.approx(text_load.CACHE_FOR_A_ROUND / GIB, rel=0.01)
