"""Rate limits, Xet and the hosts' secrets, with the real Hub client."""

import pytest
from huggingface_hub import constants
from support.checkpoints import described
from support.helpers import refused, train
from support.hub_server import NARROW_TOKEN, READ_TOKEN, WRITE_TOKEN

from nbtrain import UserError
from nbtrain.kernel import process
from nbtrain.models.fetch import fetch
from nbtrain.models.retries import requested_wait
from nbtrain.publishing.hub_access import check_write_access

pytestmark = pytest.mark.usefixtures("inline")


@pytest.fixture
def job(job, hub, models, tmp_path):
    """On a Hub model that no other test has left in the cache."""
    hub.publish(name := f"maker/{tmp_path.name}", models["sd15"])
    return job.replace(model=name, steps=1)


@pytest.fixture
def waits(monkeypatch):
    monkeypatch.setattr("nbtrain.models.retries.time.sleep", (waits := []).append)
    return waits


def download(job):
    return fetch(described(job, job.model), job)


def test_a_rate_limit_is_waited_out_for_as_long_as_the_hub_says(job, hub, waits):
    hub.limited, hub.limit_headers = ["/api/models"] * 2, {"RateLimit": '"api";r=0;t=41'}
    run = train(job)
    hub.limited, hub.limit_headers = ["/create", "/commit/"], {"Retry-After": "7"}
    run.push("me/ball")
    assert ([wait for wait in waits if wait > 1], len(hub.repos["me/ball"].commits)) == ([41, 41, 7, 7], 1)


@pytest.mark.parametrize("has_configs", [False, True])
def test_a_lasting_rate_limit_is_called_that(job, hub, waits, has_configs):
    if has_configs:
        described(job, job.model)
    hub.limited = ["/api/models"] * 99
    with refused("rate_limited", "429", "minutes"):
        train(job)
    assert waits == [2, 4, 8, 16]
    hub.limit_headers = {"Retry-After": "3000"}
    with refused("rate_limited", "50 min"):
        train(job)
    assert len(waits) == 4


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({}, None),
        ({"Retry-After": " 7 "}, 7),
        ({"Retry-After": "0", "RateLimit": '"api";r=0;t=41'}, 0),
        ({"Retry-After": "Wed, 21 Oct 2015 07:28:00 GMT"}, 0),
        ({"Retry-After": "soon", "RateLimit": '"api";r=0;t=41'}, 41),
        ({"Retry-After": "9" * 5000}, None),
        ({"RateLimit": '"api";r=3;t=41'}, None),
    ],
)
def test_the_wait_is_read_from_either_header(headers, seconds):
    assert requested_wait(headers) == seconds


def test_a_cached_model_waits_for_nothing(job, hub, waits):
    whole = download(job)
    hub.limited = ["."] * 99
    assert (download(job).identity, waits) == (whole.identity, [])


def test_downloads_and_uploads_go_on_without_a_xet_that_fails(job, hub, monkeypatch, capsys):
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", False)
    hub.offers_xet = True
    run = train(job)
    assert "Xet" in capsys.readouterr().err
    run.push("me/ball")
    assert "Xet" in capsys.readouterr().err
    assert (len(hub.repos["me/ball"].commits), constants.HF_HUB_DISABLE_XET) == (1, False)


def test_a_second_failure_is_one_message(job, monkeypatch):
    def fail(*arguments, **options):
        tries.append(True)
        raise RuntimeError("Data processing error: CAS service error")

    run, tries = train(job), []
    monkeypatch.setattr("huggingface_hub.hf_hub_download", fail)
    monkeypatch.setattr("huggingface_hub.HfApi.create_commit", fail)
    for code, attempt in (
        ("download_failed", lambda: download(job)),
        ("hub_request_failed", lambda: run.push("me/ball")),
    ):
        with refused(code, "CAS service error"):
            attempt()
    assert len(tries) == 4


@pytest.mark.parametrize(("host", "where"), [("colab", "key icon"), ("kaggle", "Add-ons > Secrets")])
@pytest.mark.parametrize("guard", ["gated", "private"])
def test_the_hosts_secret_opens_a_model_once_it_is_added(job, hub, move_to, host, where, guard):
    account, hub.has_licence = move_to(host), True
    setattr(hub.repos[job.model], guard, True)
    with pytest.raises(UserError, match=f"{guard}.*{where}"):
        download(job)
    account.set(secrets={"HF_TOKEN": f"{READ_TOKEN}\n"})
    asked = len(account.requests)
    assert download(job).folder.is_dir()
    assert len(account.requests) - asked == (host == "colab")
    assert process._environment("cpu", 1)["HF_TOKEN"] == READ_TOKEN


def test_a_push_on_colab_reads_the_secret_as_it_is_now(job, hub, move_to):
    account = move_to("colab")
    run = train(job)
    for state, message in (
        ({}, "secret called HF_TOKEN"),
        ({"tab_is_closed": True}, "with the tab open"),
        ({"tab_is_closed": False, "secrets": {"HF_TOKEN": READ_TOKEN}, "withheld": ["HF_TOKEN"]}, "Notebook access"),
        ({"withheld": []}, "read-only"),
    ):
        account.set(**state)
        with pytest.raises(UserError, match=message):
            run.push("me/ball")
    account.set(secrets={"HF_TOKEN": WRITE_TOKEN})
    run.push("me/ball")
    assert len(hub.repos["me/ball"].commits) == 1


def test_kaggles_internet_switch_is_named(job, hub, move_to):
    move_to("kaggle").set(is_offline=True)
    hub.drop = "."
    for attempt in (lambda: download(job), lambda: check_write_access("me/ball")):
        with pytest.raises(UserError, match=r"Kaggle.*Internet"):
            attempt()


@pytest.mark.parametrize(
    ("kind", "name", "refusal"),
    [
        ("model", "me/other", "model me/other"),
        ("dataset", "me/ball", "dataset me/ball"),
        ("org", "processes", "org processes"),
        ("model", "Me/Ball", None),
        ("user", "me", None),
    ],
)
def test_a_fine_grained_token_has_to_cover_the_repo(hub, monkeypatch, kind, name, refusal):
    monkeypatch.setenv("HF_TOKEN", NARROW_TOKEN)
    hub.scopes = [
        {"entity": {"type": "user", "name": "me"}, "permissions": ["repo.content.read"]},
        {"entity": {"type": kind, "name": name}, "permissions": ["repo.write"]},
    ]
    if refusal:
        with refused("cannot_write", refusal):
            check_write_access("ball")
    else:
        assert "me/ball" in check_write_access("me/ball")
