"""A file is used, replaced or deleted only if it is as nbtrain wrote it."""

import json
import os
import shutil
from pathlib import Path

import pytest
from support.drive import contents
from support.helpers import Log, identical, noise_png, refused, tensors, train, undelivered, write_files

import nbtrain
from nbtrain import Run
from nbtrain.mirroring import transfer
from nbtrain.runs import checksums, manifest
from nbtrain.runs.history import History
from nbtrain.scoring.scores import Row, Scores, stored_scores

RUN = Path("project/run")


def flip_a_byte(file):
    data = bytearray(file.read_bytes())
    data[-5] ^= 1
    file.write_bytes(data)


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("settings", [{"dora": True}, {"method": "full"}], ids=["dora", "full"])
def test_the_users_files_keep_their_names_and_are_never_the_result(small, mirrored, settings):
    mine = {"model-4/thesis.txt": "a", "run-4.diffusers.safetensors": "b", "previews/step-4-0.png": "c"}
    write_files(RUN, mine)
    run = train(small, mirror=mirrored, preview_every=4, **settings)
    assert all((RUN / name).read_text() == text for name, text in mine.items())
    assert run.weights.name == ("run-4-2.safetensors" if run.job.dora else "model-4-2")
    assert json.loads((RUN / "run.json").read_text())["exports"] == {"4": run.weights.name}
    assert (len(tensors(run.weights)) > 0, [path.name for path in run.previews.paths]) == (True, ["step-4-0-2.png"])
    write_files(run.weights if run.weights.is_dir() else RUN, {"unet/private.txt": "d"})
    pushed = run.push("me/x", dry_run=True).files
    assert ("unet/private.txt" in pushed, "x.diffusers.safetensors" in pushed) == (False, run.job.dora)


def test_the_users_files_among_checkpoints_survive_pruning_and_saving(small):
    train(small, steps=2, checkpoint_every=0)
    mine = {"step-2/weights-001.safetensors": "a", "step-2/optimizer-000.safetensors": "b", "step-3/state.json": "c"}
    write_files(RUN / "checkpoints", mine | {"../log.jsonl": "d"})
    train(small, log := Log(), steps=6, checkpoint_every=0, checkpoint_minutes=1e-9)
    assert {b"a", b"b", b"c", b"d"} <= set(contents(RUN).values())
    assert "set-aside/checkpoints/step-3" in log.text


@pytest.mark.parametrize("damage", [flip_a_byte, lambda file: os.truncate(file, 0), Path.unlink])
def test_a_damaged_export_is_made_again_before_any_use(small, damage):
    weights = train(small).weights
    content = weights.read_bytes()
    for use in (lambda log: train(small, log), lambda log: Run(RUN).sample("a", 1, on_event=log)):
        damage(weights)
        assert Run(RUN).to_json()["weights"] is None
        use(log := Log())
        assert weights.read_bytes() == content
        assert ("damaged_export" in log.codes) == (damage is not Path.unlink)
    damage(weights)
    assert Run(RUN).push("me/x", dry_run=True).files["x.safetensors"] == len(content)
    assert weights.read_bytes() == content


def test_a_step_with_nothing_intact_leaves_the_run_and_is_trained_again(small):
    content = train(small).weights.read_bytes()
    for file in ("run-4.safetensors", "checkpoints/step-4/weights-000.safetensors"):
        flip_a_byte(RUN / file)
    run = Run(RUN)
    assert (run.steps, run.finished, run.compare(count=1, on_event=Log()).width > 0) == ([2], False, True)
    with refused("no_such_step", "step 4", "[2]"):
        run.push("me/x", step=4, dry_run=True)
    assert run.export(on_event=(log := Log())).name == "run-2.safetensors"
    assert "4" in log.text_of("damaged_step")
    assert train(small).weights.read_bytes() == content


def test_an_export_is_known_from_the_record_while_its_entry_has_not_arrived(small):
    weights = train(small).weights
    for folder in ("manifest", "checkpoints"):
        shutil.rmtree(RUN / folder)
    assert Run(RUN).weights == weights


def test_a_changed_number_in_a_checkpoints_state_is_damage(small):
    train(small, Log(at_step=2))
    state = RUN / "checkpoints/step-3/state.json"
    state.write_text(state.read_text().replace('"passed_over": 0', '"passed_over": 1'))
    assert train(small).resumed_from == 2


def test_opening_hashes_little_and_using_hashes_once(small, monkeypatch):
    run, hashed, file_digest = train(small), [], checksums.file_digest
    monkeypatch.setattr(checksums, "file_digest", lambda file: hashed.append(file.name) or file_digest(file))
    monkeypatch.setattr(checksums, "QUICK_CHECK_BYTES", 0)
    monkeypatch.setattr(checksums, "LARGE_BYTES", 1000)
    flip_a_byte(RUN / "checkpoints/step-2/weights-000.safetensors")
    assert (Run(RUN).steps, hashed) == ([2, 4], [])
    with refused("no_such_step", "step 2"):
        run.export(2)
    weights = run.weights
    hashed.clear()
    checksums._hashes.clear()  # as in a new process
    assert (Run(RUN).steps, Run(RUN).weights, hashed) == ([4], weights, [])


def test_scores_replace_only_earlier_scores_and_hold_only_for_their_history(small):
    def save(score):
        Scores([Row(step, 0, 0, 0, 0, 0, score, 0) for step in (0, 2, 4)], "a test").save(History([RUN]), print)
        return stored_scores(History([RUN])).rows[0].score

    train(small)
    write_files(RUN, {"scores.json": "mine"})
    assert (save(0.1), save(0.2)) == (0.1, 0.2)
    assert sorted(file.name for file in RUN.rglob("scores*")) == ["scores-2.json", "scores.json"]
    nbtrain.train(small.replace(learning_rate=0.5), Log(), from_step=2)
    assert stored_scores(History([RUN])) is None
    assert (RUN / "scores.json").read_text() == "mine"


def test_all_that_was_put_in_a_working_copy_arrives_before_it_goes(small, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(transfer, "copy_checkpoints", lambda *_: open("/no/such/mount"))  # noqa: SIM115
        local = undelivered(small, mirror=True)
    [sample], early = local.sample("a ball", 1, on_event=Log()).paths, local.export(2, on_event=Log())
    write_files(local.path, {"notes.txt": "mine", "checkpoints/step-2/why.txt": "mine too"})
    write_files(RUN, {"notes.txt": "also mine"})
    expected = {sample.read_bytes(), early.read_bytes(), b"mine", b"mine too", b"also mine"}
    assert train(small, mirror=True).steps == [2, 4]
    assert expected <= set(contents(RUN).values())
    assert (local.path.exists(), (RUN / "notes.txt").read_text()) == (False, "also mine")


def test_a_mirror_stays_out_of_the_users_class_images_and_checks_its_own(small, machine):
    own = write_files(RUN / "class-images", {"mine.png": noise_png(7)})
    job = small.replace(mirror=True, class_prompt="a ball", class_images=own, num_class_images=3)
    train(job, steps=2)
    assert list(contents(own)) == ["mine.png"]
    first, second = sorted(RUN.glob("nbtrain-class-images/*/*.png"))
    content = second.read_bytes()
    shutil.copyfile(first, second)
    machine("B")
    resumed = train(job, log := Log())
    assert (resumed.class_images["generated"], second.read_bytes(), "1 of the class" in log.text) == (1, content, True)
    machine("C")
    write_files("project", {"form.json": "{}"})
    second_attempt = train(job, output="project/run-2")
    assert (identical(resumed, second_attempt), second_attempt.class_images["generated"]) == (True, 0)


@pytest.mark.parametrize(("name", "code"), [("samples/a.png", "photos_in_run_folder"), ("previews", "file_in_the_way")])
def test_what_is_in_the_way_of_the_runs_folders_is_refused_first(small, name, code):
    write_files(RUN, {name: noise_png()})
    with refused(code):
        train(small, images=RUN / "samples" if "/" in name else small.images)


def test_an_entry_cannot_point_outside_its_run():
    entry = {"kind": "lora", "name": "a", "files": {"a": {"size": 1, "sha256": "0"}}}
    outside = [entry | {"name": "../a"}, entry | {"name": "/a"}, entry | {"files": {"C:\\a": entry["files"]["a"]}}]
    write_files("run", {"run.json": json.dumps({"manifest": [entry, *outside, 3]}), "manifest/x.json": "{"})
    assert [one.name for one in manifest.read(Path("run"))] == ["a"]
