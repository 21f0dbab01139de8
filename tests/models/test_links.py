"""Models behind links, against a site on the loopback interface."""

import base64
import hashlib
import os
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import save
from support.checkpoints import described, header_only, single_file
from support.helpers import Log, identical, refused, train
from support.site_server import TOKEN

import nbtrain
from nbtrain import Job, UserError
from nbtrain.models import links, web

FP16, FP32 = {"size": "pruned", "fp": "fp16"}, {"size": "full", "fp": "fp32"}
LARGE = save({"weight": torch.arange(2**20, dtype=torch.float32)})


def fetched(url):
    return links.download(links.look_up(url, None, "model")[0]).read_bytes()


def sd15(mark="a"):
    return Path(header_only("sd15", [mark])).read_bytes()


def test_a_run_from_a_civitai_page_stays_on_its_version_and_needs_no_network_again(
    job, inline, site, hub, models, monkeypatch, tmp_path
):
    site.publish(1, {"mix_v1.safetensors": (single_file(job, models["sd15"]).read_bytes(), FP16)})
    site.needs_token = True
    monkeypatch.setenv("CIVITAI_TOKEN", f" {TOKEN}\n")
    unbroken = train(job, model=models["sd15"], output="unbroken")
    job = job.replace(model="civitai.com/models/7/mix", config_from=models["sd15"])
    train(job, steps=2)
    site.publish(2, {"mix_v2.safetensors": (sd15(), FP16)})
    shutil.rmtree("cache")
    run = train(job)
    assert identical(run, unbroken)
    site.requests.clear()
    run.sample("a ball", 1, on_event=Log())
    run.push("me/ball")
    assert site.requests == []
    assert b"(https://civitai.com/models/7?modelVersionId=1)" in hub.repos["me/ball"].files["README.md"]
    assert not any(TOKEN.encode() in file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())


@pytest.mark.parametrize(
    ("link", "chosen"),
    [
        ("https://civitai.com/models/7", "newest"),
        ("https://www.civitai.com/models/7/a-name?modelVersionId=1#top", "half"),
        ("https://civitai.green/api/download/models/1?type=Model&format=PickleTensor", "half"),
        ("https://civitai.com/api/download/models/1?type=Model&format=SafeTensor&size=full&fp=fp32", "full"),
    ],
)
def test_each_form_of_link_gets_its_file(site, job, link, chosen):
    files = {"full.safetensors": (sd15("full"), FP32), "a.ckpt": (b"PK", {}), "half.safetensors": (sd15("half"), FP16)}
    site.publish(1, files)
    site.publish(2, {"newest.safetensors": (sd15("newest"), FP16)})
    assert fetched(link) == sd15(chosen)
    assert nbtrain.plan(job.replace(model=link), "T4").download_gib == len(sd15(chosen)) / 2**30


def test_the_cache_follows_a_page_to_its_newest_and_outlives_a_signature(site, monkeypatch):
    monkeypatch.setattr(links, "_FRESH_SECONDS", 0)
    for version in (1, 2):
        site.publish(version, {f"{version}.safetensors": (sd15(str(version)), FP16)})
        assert fetched("https://civitai.com/models/7") == sd15(str(version))
    fetched(f"{site.storage}/1.safetensors?signature=a")
    site.requests.clear()
    fetched(f"{site.storage}/1.safetensors?signature=b")
    assert len(site.requests) == 1  # for its header
    site.close()
    assert fetched("https://civitai.com/models/7") == sd15("2")


def test_a_token_goes_to_its_own_host_only(site, hub, monkeypatch):
    site.publish(1, {"mix.safetensors": (LARGE, FP16)})
    site.needs_token = True
    for name in ("CIVITAI_TOKEN", "HF_TOKEN"):
        monkeypatch.setenv(name, TOKEN)
    assert fetched("https://civitai.com/models/7") == fetched(f"{site.storage}/mix.safetensors") == LARGE
    assert {headers.get("Authorization") for headers in site.sent(site.storage)} == {None}

    monkeypatch.setenv("CIVITAI_ENDPOINT", hub.url)
    with refused("needs_token", "TOKEN_FOR_127_0_0_1"):
        fetched(f"{site.url}/mix.safetensors")
    monkeypatch.setenv("TOKEN_FOR_127_0_0_1", TOKEN)
    assert fetched(f"{site.url}/mix.safetensors") == LARGE
    assert {headers.get("Authorization") for headers in site.sent(site.storage)} == {None}
    assert web.secret_name("https://a-b.example/x") != web.secret_name("https://a.b.example/x")


def test_a_secret_that_is_added_after_a_refusal_is_used(site, move_to):
    site.publish(1, {"mix.safetensors": (LARGE, FP16)})
    site.needs_token, account = True, move_to("colab")
    for secrets, code in (({}, "needs_token"), ({"CIVITAI_TOKEN": "expired"}, "token_refused")):
        account.set(secrets=secrets)
        with refused(code, "CIVITAI_TOKEN"):
            fetched("https://civitai.com/models/7")
    account.set(secrets={"CIVITAI_TOKEN": TOKEN})
    assert fetched("https://civitai.com/models/7") == LARGE


@pytest.mark.parametrize("takes_ranges", [True, False])
def test_a_broken_download_goes_on_where_it_stopped(site, takes_ranges):
    site.files["a.safetensors"], site.takes_ranges, url = LARGE, takes_ranges, f"{site.storage}/a.safetensors"
    site.cuts, site.refusals = [None, 2**20, *[0] * 5], [429, 503]
    with refused("download_interrupted"):
        fetched(url)
    site.cuts = [2**21]
    assert fetched(url) == LARGE
    assert site.sent(url)[-1]["Range"] == f"bytes={2**21 + 2**20 * takes_ranges}-"


def test_parts_of_two_versions_are_never_joined(site):
    site.files["a.safetensors"], site.cuts, url = LARGE, [None, 2**20, *[0] * 5], f"{site.storage}/a.safetensors"
    with refused("download_interrupted"):
        fetched(url)
    site.files["a.safetensors"] = save({"weight": torch.ones(2**20)})
    assert fetched(url) == site.files["a.safetensors"]


@pytest.mark.parametrize("where", ["civitai", "fragment", "header"])
def test_a_file_that_is_not_the_published_one_is_deleted(site, where):
    site.publish(1, {"a.safetensors": (LARGE, FP16)})
    right, url = hashlib.sha256(LARGE), f"{site.storage}/a.safetensors"
    url = {"civitai": "https://civitai.com/models/7", "fragment": f"{url}#sha256={right.hexdigest()}"}.get(where, url)
    site.headers = (
        {"Repr-Digest": f"sha-256=:{base64.b64encode(right.digest()).decode()}:"} if where == "header" else {}
    )
    site.files["a.safetensors"] = LARGE[:-1] + b"?"
    with refused("wrong_hash"):
        fetched(url)
    assert sum(map(os.path.getsize, filter(Path.is_file, Path("cache").rglob("*")))) == 0
    site.files["a.safetensors"] = LARGE
    assert fetched(url) == LARGE


def test_what_cannot_be_trained_is_named_from_its_first_bytes(site, job):
    site.publish(1, {"a.ckpt": (b"PK", {})})
    site.publish(2, {"style.safetensors": (LARGE, {})}, kind="LORA")
    site.publish(3, {})
    site.publish(4, {"cos.safetensors": (Path(header_only("sdxl", ["edm_mean"])).read_bytes(), FP16)})
    site.files |= {"page": b"\n<!DOCTYPE html><html>", "cut": LARGE[:5000]}
    for link, *expected in (
        ("https://civitai.com/api/download/models/1", "pickled_file", "a.ckpt"),
        ("https://civitai.com/api/download/models/2", "not_a_base_model", "LoRA"),
        ("https://civitai.com/api/download/models/3", "no_file_on_civitai"),
        ("https://civitai.com/api/download/models/4", "other_schedule", "cos.safetensors"),
        ("https://civitai.com/models/8", "not_found"),
        ("https://civitai.com/images/5", "not_a_model_page"),
        (f"{site.storage}/page?signature=secret", "web_page"),
        (f"{site.storage}/cut", "file_is_cut_off"),
        (f"{site.storage}/cut#sha256=abc", "invalid_hash"),
        ("http://models.example/a.safetensors", "not_https"),
        ("https://", "invalid_link"),
    ):
        with refused(*expected):
            described(job, link)
    assert not list(Path("cache").rglob("*.partial"))
    site.close()
    with refused("unreachable"):
        described(job, f"{site.storage}/other")
    with pytest.raises(UserError, match="CIVITAI_TOKEN"):
        Job(model=f"https://civitai.com/api/download/models/1?token={TOKEN}", images="a", output="b")


@pytest.mark.parametrize(
    ("listed", "answered", "token", "code"),
    [
        ({"paidAccess": {"endsAt": "2099-01-01T00:00:00Z"}}, None, "", "early_access"),
        ({}, {"error": "Early Access", "deadline": "2099-01-01T00:00:00Z"}, TOKEN, "early_access"),
        ({"usageControl": "Generation"}, None, TOKEN, "downloads_disabled"),
        ({}, {"message": "The creator of this asset has disabled downloads on this file"}, TOKEN, "downloads_disabled"),
    ],
)
def test_a_file_that_civitai_withholds_is_no_token_problem(site, monkeypatch, listed, answered, token, code):
    monkeypatch.setenv("CIVITAI_TOKEN", token)
    site.publish(1, {"mix.safetensors": (LARGE, FP16)})
    site.versions[1] |= listed
    site.withheld = answered
    with refused(code):
        fetched("https://civitai.com/models/7")
