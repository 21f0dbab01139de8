"""A push sends what its preview showed, and spares what is not nbtrain's."""

import shutil
from pathlib import Path

import pytest
from huggingface_hub import CommitOperationAdd, HfApi
from nbtrain_widgets import PushPanel
from support.helpers import Log, command, train
from support.hub_server import Repo

from nbtrain import Run, UserError
from nbtrain.publishing.hub_ownership import RemoteRepo

pytestmark = pytest.mark.usefixtures("inline")


@pytest.fixture
def run(job):
    return train(job, steps=2, learning_rate=0.01)


def sample(run, count, seed=0):
    return run.sample(run.job.prompt, count, seed, on_event=Log()).paths


def sent(hub, name="me/ball"):
    return [content for file, content in sorted(hub.repos[name].files.items()) if file.startswith("images/")]


def read(files):
    return [file.read_bytes() for file in files]


def edit(hub, files):
    repo = hub.repos.setdefault("me/ball", Repo(private=True))
    repo.commits.append(repo.files | files)
    return repo


def panel_of(path):
    panel = PushPanel(Run(path))
    panel.repo.value = "me/ball"
    return panel


@pytest.mark.parametrize("count", [0, 2])
def test_pictures_drawn_after_the_dry_run_stay_home_until_the_next(run, hub, capsys, count):
    shown = sample(run, count) if count else []
    run.push("me/ball", dry_run=True)
    later = sample(run, 1, seed=7)
    expected = read(shown + later)
    moved = shutil.move(run.path, "moved")
    command(capsys, "push", moved, "me/ball")
    assert sent(hub) == expected[:-1]
    for options in ({"dry_run": True}, {}):
        Run(moved).push("me/ball", **options)
    assert sent(hub) == expected


def test_a_shown_picture_that_has_changed_stops_the_push(run, hub):
    first, second = sample(run, 2)
    run.push("me/ball", dry_run=True)
    shutil.copyfile(second, first)
    with pytest.raises(UserError, match=first.name):
        run.push("me/ball")
    assert hub.repos == {}


def test_a_named_gallery_is_remembered(run, hub):
    first, second = sample(run, 2)
    weaker = run.sample(run.job.prompt, 1, strength=0.5, on_event=Log()).paths
    run.push("me/ball", gallery=[*weaker, second], dry_run=True)
    run.push("me/ball")
    assert sent(hub) == read([*weaker, second])
    again = run.push("me/ball", dry_run=True)
    assert (list(again.gallery), list(again.left_out)) == ([*weaker, second], [first])


def test_the_panel_sends_what_it_shows_and_an_untick_outlasts_it(run, hub):
    first, second = sample(run, 2)
    panel = panel_of(run.path)
    panel.preview.click()
    panel.gallery.ticks[first].value = False
    Run(run.path).push("me/other")
    assert sent(hub, "me/other") == read([second])

    [third] = sample(run, 1, seed=7)
    run.push("me/ball", dry_run=True)
    panel.push.click()
    assert sent(hub) == read([second])

    restarted = panel_of(run.path)
    restarted.preview.click()
    assert [file for file, tick in restarted.gallery.ticks.items() if tick.value] == [second]
    assert list(restarted.gallery.ticks) == [first, second, third]
    restarted.gallery.ticks[first].value = True
    restarted.push.click()
    assert sent(hub) == read([first, second])


def test_damaged_choices_are_not_guessed(run, hub):
    run.push("me/ball", dry_run=True)
    (run.path / "push-gallery.json").write_text("{")
    with pytest.raises(UserError, match=r"push-gallery\.json"):
        run.push("me/ball")


@pytest.mark.parametrize("was_pushed", [False, True])
@pytest.mark.parametrize("name", ["README.md", "ball.safetensors", "images/0.png", "job.toml"])
def test_somebody_elses_file_is_replaced_only_when_told(run, hub, capsys, name, was_pushed):
    sample(run, 1)
    before = b""
    if was_pushed:
        run.push("me/ball")
        before = hub.repos["me/ball"].files[name]
    repo = edit(hub, {name: before + b"# mine\n"})
    commits = len(repo.commits)
    assert run.push("me/ball", dry_run=True).conflicts == [name]
    code, _, errors = command(capsys, "push", run.path, "me/ball", "--public")
    assert (code, name in errors, len(repo.commits), repo.private) == (2, True, commits, True)
    assert command(capsys, "push", run.path, "me/ball", "--overwrite")[0] == 0
    assert not repo.files[name].endswith(b"# mine\n")
    assert run.push("me/ball").conflicts == []


def test_only_unchanged_files_of_an_earlier_push_are_removed_also_after_a_squash(run, hub):
    sample(run, 2)
    run.push("me/ball")
    theirs = {"images/1.png": b"edited", "images/5.png": b"mine", "vae/config.json": b"{}"}
    repo = edit(hub, theirs)
    repo.commits = [repo.files]
    repo.titles = {}
    assert run.push("me/ball", gallery=[], overwrite=True).removed == ["images/0.png"]
    assert theirs.items() <= repo.files.items()


@pytest.mark.parametrize("edited", [[], ["README.md"]])
def test_a_repo_without_a_list_goes_by_its_commits(run, hub, edited):
    repo = edit(hub, {"images/5.png": b"mine"})
    names = ["job.toml", "README.md", "ball.safetensors", "images/0.png"]
    released = [CommitOperationAdd(name, b"---\nlicense: mit\n---\n") for name in names]
    HfApi().create_commit("me/ball", released, commit_message="Upload step 800 with nbtrain")
    edit(hub, dict.fromkeys(edited, b"mine"))
    assert run.push("me/ball", dry_run=True).conflicts == edited
    assert run.push("me/ball", overwrite=bool(edited)).removed == ["images/0.png"]
    assert repo.files["images/5.png"] == b"mine"


def test_an_edit_during_the_push_is_not_overwritten(run, hub, monkeypatch):
    changes = RemoteRepo.changes

    def then_edited(self, files):
        found = changes(self, files)
        edit(hub, {"README.md": b"mine"})
        return found

    monkeypatch.setattr(RemoteRepo, "changes", then_edited)
    with pytest.raises(UserError):
        run.push("me/ball")
    assert hub.repos["me/ball"].files == {"README.md": b"mine"}


def test_the_panel_overwrites_once(run, hub):
    repo = edit(hub, {"README.md": b"mine"})
    panel = panel_of(run.path)
    panel.push.click()
    assert len(repo.commits) == 1
    panel.overwrite.value = True
    panel.push.click()
    assert (len(repo.commits), panel.overwrite.value) == (2, False)


def test_the_card_says_so_while_the_run_is_unfinished(job, hub):
    train(job, Log(at_step=2), steps=7).push("me/ball")
    assert b"step 3 of 7" in hub.repos["me/ball"].files["README.md"]
    train(job, steps=7)
    Run(Path(job.output)).push("me/ball")
    assert b"unfinished" not in hub.repos["me/ball"].files["README.md"]
