"""What the grid does with uploads, names, searches and masks."""

import base64
import io
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support.drive import contents
from support.helpers import Log, encoded, noise_png, refused, write_files
from support.uploading import upload, zipped

import nbtrain
from nbtrain.data.images import decode
from nbtrain.projects.pages import PAGE, Pages
from nbtrain.projects.project import Project

PHOTOS = Path("my corgi/photos")


def files(pages):
    return [tile["file"] for tile in pages.view()["tiles"]]


def checked(project):
    return {photo.file: photo for photo in nbtrain.check(project.job()).photos}


def half_mask(size=(64, 64)):
    mask = Image.new("L", size)
    mask.paste(255, (0, 0, size[0] // 2, size[1]))
    return mask


@pytest.mark.parametrize("name", ["a.txt", "A.txt", "a.png.txt", "a-masklabel.png"])
def test_a_file_goes_to_the_tile_of_its_name_and_the_report_says_where(project, name):
    assert "a-2.png" in upload(project, {"a.png": noise_png(7)})
    said = upload(project, {name: encoded(half_mask()) if "mask" in name else "sks dog, mine"})
    assert f"{name} to a.png" in said
    changed = [file for file, photo in checked(project).items() if photo.mask or photo.caption == "sks dog, mine"]
    assert changed == ["a.png"]


def test_a_caption_that_two_folders_could_own_is_refused(project):
    upload(project, {"x/1.png": noise_png(3), "y/1.png": noise_png(4)})
    before = contents(PHOTOS)
    with refused("ambiguous_upload", "x/1", "y/1"):
        upload(project, {"1.txt": "sks dog"})
    assert contents(PHOTOS) == before


@pytest.mark.parametrize(
    ("first", "second", "place"),
    [
        ({"c.png": b"cut"}, {"c.png": noise_png(3)}, "c.png"),
        ({"c.jpg": b""}, {"c.png": noise_png(3)}, "c.png"),
        ({"s.zip": zipped({"c.png": b"cut"})}, {"c.png": noise_png(3)}, "s/c.png"),
        ({"s.zip": zipped({"c.png": b"cut"})}, {"s.zip": zipped({"c.png": noise_png(3)})}, "s/c.png"),
    ],
)
def test_a_good_file_replaces_a_damaged_one(project, first, second, place):
    upload(project, first)
    assert project.problems()
    upload(project, second)
    assert (project.problems(), checked(project).keys()) == ({}, {"a.png", "b.png", place})


def test_an_upload_counts_only_what_was_added(project):
    assert upload(project, {"a.png": noise_png(1), "c.png": noise_png(3), "c.txt": "sks"}).startswith(
        "Added 1 picture, 1 caption. 1 file"
    )
    assert upload(project, {"c.png": noise_png(3)}).startswith("Nothing was added")


def test_a_new_name_changes_only_the_triggers_own_place_and_can_be_undone(project):
    project.answer("name", "snow")
    write_files(PHOTOS, {"a.txt": "snow dog lying in the snow", "b.txt": "a dog in deep snow"})
    project.look()
    pages = Pages(project)
    pages.rename("zwx")
    assert [item.caption for item in project.items] == ["zwx dog lying in the snow", "a dog in deep snow"]
    assert "1 caption." in pages.message
    pages.undo()
    project.look()
    assert [item.caption for item in project.items] == ["snow dog lying in the snow", "a dog in deep snow"]
    assert project.job().prompt == "a photo of snow dog"


def test_search_counts_ignores_accents_and_order_and_bounds_replace_all(project):
    project.edit_captions({"a.png": "sks dog outside a Café"})
    pages = Pages(project)
    for search in ("cafe dog", "CAFÉ", "outside  sks"):
        pages.show(search=search)
        assert (files(pages), pages.view()["matches"]) == (["a.png"], "1 found")
    pages.replace("dog", "cat")
    assert project.job().captions == {"a.png": "sks cat outside a Café"}


def test_numbers_sort_as_numbers(project):
    write_files(PHOTOS, {f"{number}.png": noise_png(number) for number in (79, 8, 100)})
    project.look()
    assert files(Pages(project))[:3] == ["8.png", "79.png", "100.png"]


def test_only_the_page_in_sight_is_decoded_at_first_and_the_rest_gives_the_same_job(monkeypatch):
    write_files(PHOTOS, {f"{number}.png": noise_png(number % 39) for number in range(40)})
    decoded, real = [], decode.decode
    monkeypatch.setattr(decode, "decode", lambda *given, **named: decoded.append(1) or real(*given, **named))
    project = Project("my corgi")
    project.update(model="practice")
    project.look(seconds=0)
    pages = Pages(project)
    assert all(tile["picture"] for tile in pages.view()["tiles"])
    assert (len(decoded), project.pending, project.outlook()) == (PAGE, 40 - PAGE, None)
    pages.edit("30.png", "sks, not yet read")
    pages.remove("31.png")
    project.read_on()
    assert (len(decoded), project.pending) == (40, 0)
    report = nbtrain.check("my corgi/job.toml")
    assert (project.resolved.data.photos, len(report.photos)) == (report.photos, 39)
    assert [finding.file for finding in project.resolved.data.findings if finding.code == "duplicate"] == ["39.png"]


def as_canvas(mask):
    canvas = Image.new("RGBA", mask.size)
    canvas.putalpha(mask.point(lambda weight: 255 - weight))
    return "data:image/png;base64," + base64.b64encode(encoded(canvas)).decode()


def cover_of(view):
    return np.array(Image.open(io.BytesIO(base64.b64decode(view["cover"].partition(",")[2]))).getchannel("A"))


def test_a_mask_is_painted_dropped_and_reset_and_the_users_files_stay(project, inline):
    def open_large():
        project.look()
        return Pages(project).close_up("a.png")

    write_files(PHOTOS, {"a-masklabel.png": encoded(half_mask())})
    before = contents(PHOTOS)
    own = cover_of(open_large().view())
    assert (own[0, 0], own[0, -1]) == (0, 255)

    open_large().paint(as_canvas(half_mask((768, 768)).rotate(180)))
    painted = cover_of(open_large().view())
    assert (painted[0, 0], painted[0, -1]) == (255, 0)
    assert "painted-masks" in checked(project)["a.png"].mask.source
    project.update(steps=1, class_prompt="none", preview_every=0, mirror=True)
    assert nbtrain.train(project.begin(), Log()).finished

    with refused("empty_mask"):
        open_large().paint(as_canvas(Image.new("L", (768, 768))))
    open_large().drop()
    assert (open_large().view()["cover"], checked(project)["a.png"].mask) == ("", None)
    assert Path(project.job().output).name == "run-2"
    open_large().reset()
    assert (cover_of(open_large().view()) == own).all()
    assert contents(PHOTOS) == before


def test_the_large_view_shows_all_of_a_photo_and_the_crop_that_training_takes(project):
    write_files(PHOTOS, {"wide.png": noise_png(3, (1000, 100))})
    project.look()
    view = Pages(project).close_up("wide.png").view()
    left, top, right, bottom = view["crop"]
    width, height = checked(project)["wide.png"].bucket
    assert view["size"] == (768, 77)
    assert (right - left) * 1000 / ((bottom - top) * 100) == pytest.approx(width / height, rel=0.02)
    assert left == pytest.approx(1 - right)
