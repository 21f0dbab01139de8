"""However pairs are packed, corrected and added to, each picture keeps its own source."""

from pathlib import Path

import pytest
from support.helpers import noise_png
from support.uploading import upload, zipped

from nbtrain.data.sources import content_digest
from nbtrain.projects.project import Project


def side(files, name):
    return zipped({file.partition("/")[2]: data for file, data in files.items() if file.startswith(name)})


PACKINGS = {
    "a zip for each side": lambda files, mark: {f"{name}{mark}.zip": side(files, name) for name in ("before", "after")},
    "one zip": lambda files, mark: {f"pairs{mark}.zip": zipped(files)},
    "dropped folders": lambda files, mark: files,
    "endings": lambda files, mark: {
        f"{Path(name).stem}_{Path(name).parent}{Path(name).suffix}": data for name, data in files.items()
    },
}
FIRST = [(1, 11), (2, 12), (3, 13), (4, 14)]


def files_of(pairs):
    return {
        f"{name}/{number}.png": noise_png(seed)
        for number, pair in enumerate(pairs)
        for name, seed in zip(("before", "after"), pair, strict=True)
    }


def trained_on(project):
    seeds = {content_digest(noise_png(seed)): seed for seed in range(40)}
    assert project.problems() == {}
    photos = project.resolved.data.photos
    return sorted((seeds[photo.source_picture.digest], seeds[photo.digest]) for photo in photos)


@pytest.fixture
def project():
    made = Project("edits")
    made.settings.take_arguments({"model": "practice", "kind": "edit"})
    return made


@pytest.mark.parametrize("packing", PACKINGS)
@pytest.mark.parametrize("mark", ["", " (1)"])
def test_a_correction_replaces_what_differs_and_other_sets_are_added(project, packing, mark):
    upload(project, PACKINGS[packing](files_of(FIRST), ""))
    corrected = [(1, 11), (2, 15), (3, 16), (5, 14), (6, 17)]
    assert "earlier-pictures" in upload(project, PACKINGS[packing](files_of(corrected), mark))
    assert trained_on(project) == corrected
    earlier = {file.read_bytes() for file in Path("edits/earlier-pictures").rglob("*.png")}
    assert earlier == set(map(noise_png, (12, 13, 4)))

    from_most_of_the_same_sources, other = [(1, 21), (2, 22), (3, 23), (7, 24)], [(8, 31), (9, 32)]
    for pairs in (from_most_of_the_same_sources, other):
        upload(project, PACKINGS[packing](files_of(pairs), mark))
    assert trained_on(project) == sorted(corrected + from_most_of_the_same_sources + other)


def test_one_side_can_come_alone_and_in_another_format_and_a_removed_pair_stays_removed(project):
    files, second = files_of(FIRST), [(5, 15), (6, 16)]
    for name in ("before", "after"):
        upload(project, {f"{name}.zip": side(files, name)})
    project.exclude("after/3.png")
    del files["after/1.png"]
    upload(project, {"after (1).zip": side(files | {"after/1.jpg": noise_png(20)}, "after")})
    for name in ("after", "before"):
        upload(project, {f"{name}.zip": side(files_of(second), name)})
    assert trained_on(project) == [(1, 11), (2, 20), (3, 13), *second]


def test_two_sets_in_one_upload_are_both_kept(project):
    second, pack = [(5, 15), (6, 16)], PACKINGS["a zip for each side"]
    upload(project, pack(files_of(second), " (1)") | pack(files_of(FIRST), ""))
    assert trained_on(project) == FIRST + second


def test_a_set_that_repeats_one_pair_and_keeps_no_side_of_another_replaces_nothing(project):
    upload(project, files_of(FIRST))
    second = [(1, 11), (5, 15)]
    upload(project, files_of(second))
    assert trained_on(project) == sorted(FIRST + second)


def test_photos_that_are_no_pairs_are_never_replaced():
    project, files = Project("dog"), {f"{number}.png": noise_png(number) for number in range(4)}
    for changed in ({}, {"0.png": noise_png(9)}):
        upload(project, {"original.zip": zipped(files | changed)})
    assert len(list(project.photos.rglob("*.png"))) == 8


@pytest.mark.parametrize("packing", PACKINGS)
@pytest.mark.parametrize("kind", ["subject", "style", "character", "captioned"])
def test_names_alone_make_no_pairs_and_replace_no_photo(packing, kind):
    project = Project("haircut")
    project.settings.take_arguments({"model": "practice", "kind": kind, "prompt": "a photo of sks dog"})
    upload(project, PACKINGS[packing](files_of(FIRST), ""))
    assert [question.code for question in project.questions()] == ["pairs_in_doubt"]
    assert (project.resolved.job.objective.takes_source, project.outlook()) == (False, None)

    upload(project, PACKINGS[packing](files_of([(1, 11), (2, 15)]), ""))
    project.settle("sources", "off")
    assert (project.problems(), project.resolved.job.method) == ({}, "lora")
    seeds = [1, 2, 3, 4, 11, 12, 13, 14, 15]
    assert {photo.digest for photo in project.resolved.data.photos} == {content_digest(noise_png(n)) for n in seeds}


@pytest.mark.parametrize("packing", PACKINGS)
@pytest.mark.parametrize("is_denied_first", [False, True])
def test_a_subject_that_turns_out_to_be_pairs_does_not_keep_its_prompt_as_the_instruction(packing, is_denied_first):
    project = Project("haircut")
    project.settings.take_arguments({"model": "practice"})
    upload(project, PACKINGS[packing](files_of(FIRST), ""))
    if is_denied_first:
        project.settle("sources", "off")
        project.answer("kind", "edit")
    else:
        project.settle("sources", "auto")
    assert (trained_on(project), project.settings.draft.kind, project.job().prompt) == (FIRST, "edit", None)
