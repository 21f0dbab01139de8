"""The real Hub client, against a server on the loopback interface."""

import base64
import io
import json
import re
import shutil
import tomllib
from pathlib import Path

import pytest
from huggingface_hub import ModelCard
from PIL import Image
from safetensors.torch import load
from support import hub_server, tiny
from support.helpers import Log, command, pixel_gap, refused, train, write_files

from nbtrain import Job, Run, UserError
from nbtrain.core.families.stable_diffusion import SD15
from nbtrain.publishing.card import model_card
from nbtrain.runs.record import BaseRecord

pytestmark = pytest.mark.usefixtures("inline")
AWKWARD = 'sks ball: "quoted", it\'s <img src=x> ``` # [a](b) \\ 犬'


@pytest.fixture
def run(job):
    run = train(job, steps=2, learning_rate=0.01)
    run.sample(job.prompt, 2, on_event=Log())
    return run


def same_tensors(content, file):
    pushed, own = load(content), load(file.read_bytes())
    return pushed.keys() == own.keys() and all(pushed[name].equal(own[name]) for name in own)


def metadata(content):
    return json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])["__metadata__"]


def run_snippet(card):
    space = {}
    exec(re.search(r"```python\n(.*?)\n```", card, re.DOTALL)[1], space)
    return space


def test_a_push_is_one_private_commit_of_the_listed_files(run, hub, capsys, tmp_path):
    run.sample("a box", 1, base=True, on_event=Log())
    (run.path / "notes.txt").write_text("mine")
    code, result, _ = command(capsys, "push", run.path, "me/ball")
    repo = hub.repos["me/ball"]
    assert (code, result["url"], repo.private, len(repo.commits)) == (0, f"{hub.url}/me/ball", True, 1)
    assert sorted(repo.files) == ["README.md", "ball.safetensors", "images/0.png", "images/1.png", "job.toml"]
    assert same_tensors(repo.files["ball.safetensors"], run.weights)
    assert Job(**tomllib.loads(repo.files["job.toml"].decode())).rank == run.job.rank
    assert not any(str(tmp_path).encode() in content for content in repo.files.values())
    written = [*repo.files.values(), *(file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())]
    assert not any(hub_server.WRITE_TOKEN.encode() in content for content in written)


@pytest.mark.parametrize("settings", [{}, {"method": "full"}, {"dora": True}, {"model": "practice"}], ids=str)
def test_the_cards_snippet_runs_on_what_was_pushed(job, hub, models, settings):
    hub.publish("maker/base", models["sd15"])
    run = train(
        job, **{"model": "maker/base", "prompt": AWKWARD, "learning_rate": 0.003, "train_text_encoder": True} | settings
    )
    [ours], name = run.sample(AWKWARD, 1, on_event=Log()), "me/" + "-".join(["toy", *settings])
    run.push(name)
    text = hub.repos[name].files["README.md"].decode()
    card = ModelCard(text)
    assert card.data.instance_prompt == card.data.widget[0]["text"] == AWKWARD
    assert card.data.base_model == (None if "model" in settings else "maker/base")
    assert "<img" not in re.sub(r"(?s)```python.*\n```", "", card.text)
    space = run_snippet(text)
    assert space["image"].size == ours.size
    pipe = space["pipe"]
    pipe.scheduler = tiny.stock(models["sd15"]).scheduler.from_config(pipe.scheduler.config)
    assert pixel_gap(tiny.stock_picture(pipe, AWKWARD, 0, run.job), ours) <= 1


def test_a_dry_run_sends_nothing_and_needs_no_token(run, hub, monkeypatch):
    monkeypatch.delenv("HF_TOKEN")
    preview = run.push("me/ball", dry_run=True)
    assert preview._repr_html_().count("<img") == 2
    assert "ball.safetensors" in preview.files
    assert hub.repos == {}
    with refused("no_token"):
        run.push("me/ball")


def test_a_dropped_connection_commits_nothing_and_the_push_can_be_repeated(run, hub):
    hub.drop = "/commit/"
    with refused("hub_request_failed"):
        run.push("me/ball")
    assert hub.repos["me/ball"].commits == []
    hub.drop = None
    run.push("me/ball")
    assert len(hub.repos["me/ball"].commits) == 1


@pytest.mark.parametrize("exists", [False, True])
def test_a_public_push_that_fails_leaves_the_repo_private(run, hub, exists):
    hub.repos |= {"me/ball": hub_server.Repo(private=True)} if exists else {}
    for hub.drop, words in (("/commit/", "The run is safe"), ("/settings", "files are there.*still be private")):
        with pytest.raises(UserError, match=words):
            run.push("me/ball", public=True)
        assert hub.repos["me/ball"].private


def test_a_silent_hub_is_given_up_on(run, hub, monkeypatch):
    monkeypatch.setattr("nbtrain.publishing.hub_access.TIMEOUT_SECONDS", 0.1)
    hub.drop, hub.silence = "/create", 20
    with pytest.raises(UserError, match="timed out"):
        run.push("me/ball")


def test_a_dry_run_tells_what_the_repo_is_now(run, hub):
    hub.repos["me/open"], hub.repos["me/shut"] = hub_server.Repo(), hub_server.Repo(private=True)
    for name, public, words in (
        ("me/open", False, "would be refused"),
        ("shut", True, "old ones too, public"),
        ("me/shut", False, "to the private repo"),
        ("me/new", True, "the new public repo"),
    ):
        assert words in run.push(name, public, dry_run=True).heading
    assert [(repo.private, repo.commits) for repo in hub.repos.values()] == [(False, []), (True, [])]


def test_the_gallery_is_of_the_subject_and_an_earlier_push_leaves_nothing_behind(run, hub):
    first, moon = run.push("me/ball").gallery, run.sample("sks ball on the moon", 9, on_event=Log()).paths
    run.sample("sks ball", 1, strength=0, on_event=Log())
    run.sample("a photo of ball", 1, on_event=Log())
    gallery = run.push("me/ball").gallery
    assert (len(gallery), first.keys() <= gallery.keys() <= {*first, *moon}) == (8, True)
    hub.repos["me/ball"].files["images/mine.png"] = b"mine"
    assert len(run.push("me/ball", gallery=moon[:1]).removed) == 7
    assert sorted(name for name in hub.repos["me/ball"].files if "/" in name) == ["images/0.png", "images/mine.png"]
    with refused("not_a_generated_picture"):
        run.push("me/ball", gallery=[Path(run.job.images, "beach.png")])


def test_an_existing_repo_is_never_more_public_than_was_asked(run, hub):
    hub.repos["me/open"], hub.repos["me/shut"] = (
        hub_server.Repo(),
        hub_server.Repo(private=True, commits=[{"theirs.txt": b"x"}]),
    )
    with pytest.raises(UserError, match="public=True"):
        run.push("me/open")
    assert hub.repos["me/open"].commits == []
    run.push("me/shut")
    assert hub.repos["me/shut"].private
    assert "theirs.txt" in hub.repos["me/shut"].files
    run.push("shut", public=True)
    assert not hub.repos["me/shut"].private


@pytest.mark.parametrize(
    ("token", "repo", "message"),
    [
        (hub_server.READ_TOKEN, "me/ball", "read-only"),
        (hub_server.WRITE_TOKEN, "someone/ball", "cannot write to someone|owner is someone else"),
        ("hf_expired", "me/ball", "does not accept this token"),
        (hub_server.WRITE_TOKEN, "me/my ball", "not a repo's name"),
    ],
)
def test_write_access_is_checked_before_training_and_at_the_push(run, job, hub, monkeypatch, token, repo, message):
    monkeypatch.setenv("HF_TOKEN", token)
    for attempt in (lambda: train(job, hub_repo=repo, output="next"), lambda: run.push(repo)):
        with pytest.raises(UserError, match=message) as caught:
            attempt()
        assert token not in str(caught.value)
    assert not Path("next").exists()


def test_the_job_names_the_repo_and_kaggle_holds_the_token(job, hub, move_to):
    move_to("kaggle").set(secrets={"HF_TOKEN": hub_server.WRITE_TOKEN})
    log = Log()
    run = train(job, log, hub_repo="processes/ball", checkpoint_every=2)
    assert "as me" in log.text
    assert hub.repos == {}
    run.push(step=2)
    pushed = hub.repos["processes/ball"].files["ball.safetensors"]
    assert (same_tensors(pushed, run.export(2)), same_tensors(pushed, run.weights)) == (True, False)


def test_a_lora_describes_itself_and_has_its_tags_when_asked(job, hub, models, tmp_path):
    captions = {"beach.png": "sks ball, my garden, 犬", "room.png": "sks ball, my garden, my garden"}
    settings = {"preview_every": 2, "checkpoint_every": 2, "learning_rate": 0.002, "text_encoder_learning_rate": 5e-4}
    run = train(job, model=models["sd15"], captions=captions, train_text_encoder=True, tags_in_file=True, **settings)
    own, earlier = metadata(run.weights.read_bytes()), metadata(Run("run").export(2, on_event=Log()).read_bytes())
    expected = {
        "modelspec.sai_model_spec": "1.0.0",
        "modelspec.architecture": "stable-diffusion-v1/lora",
        "modelspec.resolution": "32x32",
        "modelspec.prediction_type": "epsilon",
        "ss_sd_model_name": models["sd15"].name,
        "ss_unet_lr": "0.002",
        "ss_text_encoder_lr": "0.0005",
    }
    assert expected.items() <= own.items()
    tags = {"photos": {job.prompt: 4, "sks ball": 2, "my garden": 2, "犬": 1}}
    assert json.loads(own["ss_tag_frequency"]) == json.loads(earlier["ss_tag_frequency"]) == tags
    assert Image.open(io.BytesIO(base64.b64decode(own["modelspec.thumbnail"].partition(",")[2]))).format == "JPEG"
    assert own["modelspec.thumbnail"] != earlier["modelspec.thumbnail"]

    for gallery, missing in ((None, set()), ([], {"modelspec.thumbnail"})):
        run.push("me/ball", gallery=gallery)
        files = hub.repos["me/ball"].files
        assert own.keys() - metadata(files["ball.safetensors"]).keys() == missing
        assert [name for name, content in files.items() if b"garden" in content] == ["ball.safetensors"]


OTHER = "license: other\nlicense_name: fair-ai\nlicense_link: LICENSE.txt"


@pytest.mark.parametrize(
    ("card", "terms"),
    [
        ("license: cc-by-nc-4.0", ("cc-by-nc-4.0", None, None)),
        (OTHER, ("other", "fair-ai", "https://huggingface.co/{}/blob/main/LICENSE.txt")),
        ("license: [", (None, None, None)),
        (None, (None, None, None)),
    ],
)
def test_the_card_has_the_bases_own_licence_or_none(job, hub, models, tmp_path, card, terms):
    folder, name = shutil.copytree(models["sd15"], tmp_path / "base"), f"maker/{tmp_path.name}"
    hub.publish(name, write_files(folder, {"README.md": f"---\r\n{card}\r\n---\r\n# A mix"} if card else {}))
    train(job, model=name, steps=1).push("me/ball")
    stated = ModelCard(hub.repos["me/ball"].files["README.md"].decode()).data
    assert (stated.license, stated.license_name, stated.license_link) == (
        *terms[:2],
        terms[2] and terms[2].format(name),
    )


@pytest.mark.parametrize(("repo", "licence"), [("maker/mix", None), (SD15.repo, "creativeml-openrail-m")])
def test_an_older_record_keeps_its_familys_licence_only_for_the_preset(run, repo, licence):
    base = BaseRecord(family="sd15", identity="", prediction_type="epsilon", repo=repo, licence="creativeml-openrail-m")
    record = run.record.model_copy(update={"base": base, "job": run.record.job | {"model": repo}})
    assert ModelCard(model_card(record, "me/ball", "ball.safetensors", 2, {})).data.license == licence


def test_what_a_ui_gets_wrong_is_said_on_the_card_and_at_the_export(job, hub, models):
    run = train(job, log := Log(), model=models["sd21"], dora=True, steps=1)
    run.push("me/ball")
    card = hub.repos["me/ball"].files["README.md"].decode()
    for text in (card, log.text):
        assert all(words in text for words in ("A1111 gets a DoRA wrong", "v_pred mark only for SDXL"))
    assert "models/Lora" not in card
    run.export(layout="single_file", on_event=(log := Log()))
    assert ("DoRA" in log.text, "ModelSamplingDiscrete" in log.text) == (False, True)
