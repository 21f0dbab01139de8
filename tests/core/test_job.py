import os
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.helpers import refused

from nbtrain import Job, UserError

BASIC = {"model": "sd15", "images": "photos", "prompt": "a photo of sks dog", "output": "run"}
CLEAN = (
    'model = "sd15"\nimages = "my photos/dog"\nprompt = "a photo of sks dog"\noutput = "run"\nsteps = 10\nema = true\n'
)


def load(text, encoding="utf-8"):
    Path("project/my photos/dog").mkdir(parents=True, exist_ok=True)
    Path("project/job.toml").write_bytes(text.encode(encoding))
    return Job.load("project/job.toml")


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, {"learning_rate": 1e-4, "steps": 500, "rank": 4, "alpha": 4, "num_class_images": 25, "batch_size": 1}),
        ({"method": "full"}, {"learning_rate": 5e-6, "steps": 400}),
        ({"method": "full", "class_prompt": "a dog"}, {"steps": 800, "num_class_images": 200, "prior_weight": 1}),
        ({"class_prompt": "a dog"}, {"prior_every": 4, "prior_weight": 2, "preview_every": 200}),
        ({"class_prompt": "a dog", "prior_every": 1}, {"num_class_images": 100, "prior_weight": 1}),
        ({"model": "z-image", "class_prompt": "a dog"}, {"num_class_images": 6, "preview_every": 300}),
        ({"model": "practice", "class_prompt": "a dog"}, {"prior_every": 1, "num_class_images": 64}),
        ({"steps": 2000, "preview_prompts": ["a", "b", "c"]}, {"preview_every": 700}),
        ({"rank": 16}, {"alpha": 16}),
        ({"optimizer": "prodigy"}, {"learning_rate": 1}),
    ],
)
def test_defaults_follow_the_other_settings(changes, expected):
    job = Job(**BASIC).replace(**changes)
    assert {name: getattr(job, name) for name in expected} == expected


def test_a_job_is_frozen_and_every_setting_has_help():
    with pytest.raises(ValueError, match="frozen"):
        Job(**BASIC).steps = 3
    assert [name for name, field in Job.model_fields.items() if not field.description] == []


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"lerning_rate": 1e-4}, 'Did you mean "learning_rate"'),
        ({"max_train_steps": 5}, 'Did you mean "steps"'),
        ({"steps": 0}, "steps: should be greater than or equal to 1, not 0"),
        ({"steps": True}, "steps: should be a number"),
        ({"learning_rate": float("nan")}, "learning_rate"),
        ({"resolution": 500}, "multiple of 8"),
        ({"precision": "fp8"}, "'fp16', 'bf16' or 'fp32'"),
        ({"gradient_checkpointing": 1.5}, "gradient_checkpointing"),
        ({"output": ""}, "output: missing"),
        ({"model": "a\0b"}, "model: a path cannot hold a null"),
        ({"images": "file:///a%00b"}, "images: a path cannot hold a null"),
        ({"images": None}, "images: missing"),
        ({"class_images": "dogs"}, "needs a class_prompt"),
        ({"class_prompt": "a photo of sks dog"}, "trigger word"),
        ({"concepts": [{"images": "a", "promt": "b"}]}, 'concept 1, promt: no such setting. Did you mean "prompt"'),
        ({"rank": 0, "method": "lorra"}, "2 problems"),
    ],
)
def test_a_bad_setting_is_named(changes, message):
    with pytest.raises(UserError, match=message):
        Job(**BASIC | changes)


def test_a_token_in_a_job_is_refused_and_not_repeated():
    with pytest.raises(UserError, match="hf auth login") as caught:
        Job(**BASIC, hub_token="hf_secret")
    assert "hf_secret" not in str(caught.value)


def test_paths_are_relative_to_the_file(tmp_path):
    job = load(CLEAN)
    assert (job.model, job.images, job.output) == (
        "sd15",
        str(tmp_path / "project/my photos/dog"),
        str(tmp_path / "project/run"),
    )
    assert load(CLEAN.replace("sd15", "some-one/model")).model == "some-one/model"
    assert load(CLEAN.replace('"run"', '"~/run"')).output == str(Path.home() / "run")


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (CLEAN, "utf-8-sig"),
        (CLEAN, "utf-16"),
        (f"```toml\n{CLEAN}```\n", "utf-8"),
        (CLEAN.replace("\n", "\r\n"), "utf-8"),
        (CLEAN.replace('= "', "= “").replace('"\n', "”\n"), "utf-8"),
        (CLEAN.replace('"', ""), "utf-8"),
        (CLEAN.replace("true", "True").replace("10", '"10"').replace("sd15", "SD15"), "utf-8"),
        (CLEAN.replace('"my photos/dog"', "'\"my photos/dog\"'"), "utf-8"),
        (CLEAN.replace('"my photos/dog"', '""my photos/dog""  # pasted'), "utf-8"),
        (CLEAN.replace("photos/dog", "photos\\dog\\"), "utf-8"),
        (CLEAN.replace("photos/dog", "photos\\\\dog"), "utf-8"),
        (CLEAN.replace('"run"', '".\\run"'), "utf-8"),
        (CLEAN.replace(" = ", "\u00a0=\u00a0"), "utf-8"),
    ],
)
def test_a_file_as_people_type_it_equals_the_clean_one(text, encoding):
    assert load(text, encoding) == load(CLEAN)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16-le"])
def test_a_file_in_another_encoding_is_refused(encoding):
    with refused("not_utf8", "job.toml"):
        load(CLEAN.replace("sks dog", "sks café"), encoding)


@pytest.mark.skipif(os.name == "nt" or os.path.isdir("/mnt/c"), reason="the drive exists")
def test_a_path_on_a_windows_drive_is_named_as_such():
    with refused("invalid_setting", "C:/Users/new/table", setting="images"):
        load(CLEAN.replace("my photos/dog", "C:\\Users\\new\\table"))


def test_broken_toml_names_its_line():
    with pytest.raises(UserError, match="line 3"):
        load(CLEAN.replace('sks dog"', "sks dog"))
    with refused("unreadable_job_file", "nothing.toml"):
        Job.load("nothing.toml")


def test_lists_long_strings_and_concepts_are_left_alone():
    job = load(
        CLEAN + 'preview_prompts = [\n  "a = b",\n  """x\ny = z""",\n]\n[[concepts]]\nimages = "cats"\nrepeats = 2\n'
    )
    assert job.preview_prompts == ("a = b", "x\ny = z")
    assert [(Path(concept.images).name, concept.repeats) for concept in job.all_concepts] == [("dog", 1), ("cats", 2)]


@given(
    prompt=st.text(st.characters(exclude_categories=["Cs"]), min_size=1), rank=st.integers(1, 64), share=st.floats(0, 1)
)
def test_a_saved_job_loads_as_it_was(prompt, rank, share):
    job = Job(**BASIC | {"prompt": prompt, "rank": rank, "gradient_checkpointing": share}).anchored()
    job.save("saved/job.toml")
    assert Job.load("saved/job.toml") == job


def test_a_saved_job_moves_with_its_folder(tmp_path):
    Job(**BASIC | {"images": "here/photos", "output": "here/run"}).anchored(tmp_path / "x").replace(
        images=tmp_path / "here/a/b"
    ).save("here/job.toml")
    Path("here").rename("there")
    assert Job.load("there/job.toml").images == str(tmp_path / "there/a/b")


def test_a_concepts_class_prompt_gives_the_longer_default_too():
    concept = {"images": "cats", "prompt": "a zwx cat"}
    assert Job(**BASIC, concepts=[concept]).steps == 500
    assert Job(**BASIC, concepts=[concept | {"class_prompt": "a cat"}]).steps == 800


@pytest.mark.parametrize("settings", [{}, {"rank": 8, "learning_rate": 1e-4}, {"method": "full", "steps": 500}])
@pytest.mark.parametrize("change", [{"method": "full"}, {"method": "lora"}, {"rank": 32}, {"class_prompt": "a dog"}])
def test_a_stored_jobs_defaults_still_follow_its_settings(settings, change):
    job = Job(**BASIC | settings)
    stored = Job.from_stored(job.model_dump(mode="json"), job.given())
    assert (stored, stored.replace(**change)) == (job, job.replace(**change))
