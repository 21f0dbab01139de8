"""Folders and captions as other programs leave them."""

import json
import shutil
import struct
from pathlib import Path

import pytest
from nbtrain_widgets import JobForm
from PIL import Image
from support.helpers import codes, command, encoded, noise_png, refusal, write_files

import nbtrain
from nbtrain import Concept, Job, UserError
from nbtrain.data.captions.triggers import trigger_of

A, B, C = map(noise_png, range(3))
HALF = Image.new("L", (64, 64))
HALF.paste(255, (0, 0, 32, 64))
MASK = encoded(HALF)


def check(files, **settings):
    write_files(
        "photos", {name: json.dumps(one) if isinstance(one, dict | list) else one for name, one in files.items()}
    )
    return nbtrain.check(
        Job(**{"model": "practice", "images": "photos", "prompt": "sks dog", "output": "run"} | settings)
    )


@pytest.mark.parametrize(
    ("files", "captions"),
    [
        ({"a.txt": "sks\nblue sky\non bed\n"}, ["sks, blue sky, on bed"]),
        ({"a.txt": "sks, red\r\n\r\na sks dog on a lawn\r\n"}, ["sks, red", "a sks dog on a lawn"]),
        ({"a.txt": "sks\nsolo\nthe legend of zelda\nstanding"}, ["sks, solo, the legend of zelda, standing"]),
        ({"a.json": {"text": "A sks dog.\n\nOverall a nice photo."}}, ["A sks dog. Overall a nice photo."]),
        ({"a.json": {"caption": "<p>Follow me</p>", "tags": "sks solo smile"}}, ["sks, solo, smile"]),
        ({"reg/a.png": B, "meta_cap.json": {"a": {"caption": "sks, red"}}}, ["sks, red"]),
        (
            {
                "coco.json": {
                    "images": [{"id": 1, "file_name": "a.png"}],
                    "annotations": [{"image_id": 1, "caption": "sks"}],
                }
            },
            ["sks"],
        ),
        ({"a.txt": "sks dog\nsks puppy"}, ["sks dog", "sks puppy"]),
        ({"a.txt": "a photo of sks dog\non the beach"}, ["a photo of sks dog on the beach"]),
        ({"a.txt": "sks dog\non grass"}, ["sks dog on grass"]),
        ({"a.txt": "A sks dog sits.\nThe sky is blue."}, ["A sks dog sits. The sky is blue."]),
        ({"a.txt": "sks, red", "a.caption": "a sks dog"}, ["sks, red", "a sks dog"]),
        ({"a.tags": "[Trigger], red"}, ["sks, red"]),
        ({"captions/a.txt": "sks, red"}, ["sks, red"]),
        ({"a.json": {"caption": "sks dog", "tags": ["dog", "grass"]}}, ["sks dog, grass"]),
        ({"a.json": '{"caption": "sks dog,}\n# 1", "tags": ["red"]}'}, ["sks dog,} # 1, red"]),
        ({"a.png.json": {"id": 5, "tags": "sks long_ears"}}, ["sks, long_ears"]),
        ({"a.json": {"captions": ["a sks dog", "a sks puppy"]}}, ["a sks dog", "a sks puppy"]),
        (
            {"meta_cap_dd.json": {"C:\\data\\a.png": {"caption": "sks dog", "tags": "red, grass"}}},
            ["sks dog, red, grass"],
        ),
        ({"meta_lat.json": {"a": {"tags": "sks, red", "train_resolution": [512, 512]}}}, ["sks, red"]),
        ({"anything.json": {"a.png": "sks, red"}}, ["sks, red"]),
        ({"data.json": {"version": 1, "rows": [{"image": "a.png", "caption": "sks, red"}]}}, ["sks, red"]),
        ({"metadata.jsonl": {"file_name": "a.png", "text": ["sks", "red", "grass"]}}, ["sks, red, grass"]),
        ({"captions.txt": "image,caption\na.png,a sks dog\na.png,a sks puppy"}, ["a sks dog", "a sks puppy"]),
    ],
)
def test_captions_are_read_whole(files, captions):
    [photo] = check({"a.png": A} | files).photos
    assert list(photo.captions) == captions


@pytest.mark.parametrize(
    ("files", "code"),
    [
        ({"b.txt": "sks"}, "caption_unused"),
        ({"labels/a.txt": "0 0.5 0.5 0.2 0.3"}, "caption_unused"),
        ({"a.json": {"blip2": "sks dog"}}, "caption_unused"),
        ({"a.png.supplemental-metadata.json": {"title": "a.png", "description": "Rex"}}, "caption_unused"),
        ({"a.txt": "sks", "metadata.csv": "file_name,text\na.png,sks dog"}, "caption_outranked"),
        ({"scores.csv": "file,score\na.png,7"}, "caption_unused"),
    ],
)
def test_what_looks_like_a_caption_and_is_not_used_gets_one_warning(files, code):
    assert codes(check({"a.png": A} | files).findings) == [code]


@pytest.mark.parametrize(
    ("files", "code"),
    [
        ({"a.rtf": "{\\rtf1 sks}"}, "unreadable_text"),
        ({"a.json": "{oops"}, "unreadable_text"),
        ({"metadata.csv": "file_name,text,tags\na.png,sks,red"}, "caption_column_in_doubt"),
        ({"captions.txt": "a.png,sks dog"}, "unreadable_table"),
    ],
)
def test_a_caption_that_cannot_be_read_stops_the_job(files, code):
    assert codes(refusal(check, {"a.png": A} | files)) == [code]


def test_a_takeout_album_is_only_its_photos():
    notes = {"title": "a.png", "description": "", "photoTakenTime": {"timestamp": "1"}}
    album = {"title": "Rex", "description": "", "date": {"timestamp": "1"}}
    report = check({"a.png": A, "a.png.json": notes, "a.png.suppl(1).json": notes, "metadata.json": album})
    assert ([photo.caption for photo in report.photos], report.warnings) == (["sks dog"], [])


def test_a_kohya_project_is_used_for_what_each_part_is():
    files = {"img/1000_sks dog/a.png": A, "reg/1_dog/b.png": B, "reg/1_dog/c.png": C, "reg/1_dog/c.txt": "a poodle"}
    files |= {"model/sample/dog_e01.png": B, "model/sample/prompt.txt": "sks --w 512", "img/2024_trip/d.png": C}
    report = check(files)
    assert [(photo.file[-5:], photo.repeats) for photo in report.photos] == [("a.png", 1000), ("d.png", 1)]
    assert {"class_image_unused", "other_trainers_file", "kohya_folder"} <= set(codes(report.findings))
    [own] = check({}, class_prompt="a dog", generate_class_images=False).own_class_images.values()
    assert [photo.caption for photo in own] == ["a dog", "a poodle"]


@pytest.mark.parametrize(
    ("files", "masks"),
    [
        ({"a.jpg": A, "a-masklabel.png": MASK, "b.png": B}, {"a.jpg": "a-masklabel.png", "b.png": None}),
        ({"images/a.jpg": A, "masks/a.jpg.png": MASK}, {"images/a.jpg": "masks/a.jpg.png"}),
        ({"x/a.png": A, "y/a.png": B, "mask/y/a_mask.png": MASK}, {"x/a.png": None, "y/a.png": "mask/y/a_mask.png"}),
        ({"a.png": A, "a_mask.png": B, "masks/c.png": C}, dict.fromkeys(["a.png", "a_mask.png", "masks/c.png"])),
        ({"set/train/a.png": A, "set/test/b.png": B, "set/c.png": C}, {"set/train/a.png": None, "set/c.png": None}),
        ({"mask set/img/a.jpg": A, "mask set/masks/a.png": MASK}, {"mask set/img/a.jpg": "mask set/masks/a.png"}),
        ({"b.jpg": A, "b_mask.png": MASK, "a mask.jpg": B}, {"a mask.jpg": None, "b.jpg": "b_mask.png"}),
        ({"a.png": A, "red_mask.png": MASK}, {"a.png": None, "red_mask.png": None}),
        ({"log/img/1_a/a.png": A, "log/sample/b.png": B, "log/reg_dog/1_dog/c.png": C}, {"log/img/1_a/a.png": None}),
    ],
)
def test_masks_and_other_splits_are_no_photos_but_photos_of_masks_are(files, masks):
    assert {photo.file: photo.mask and photo.mask.file for photo in check(files).photos} == masks


def test_a_split_keeps_to_its_own_captions_and_has_to_exist():
    files = {"Train/a.png": A, "val/a.png": B, "val.csv": "file,text\na.png,sks val"}
    report = check(files | {"metadata.csv": "file,text\nval/a.png,sks val\nTrain/a.png,sks train"})
    assert ([photo.captions for photo in report.photos], report.warnings) == ([("sks train",)], [])
    assert [photo.file for photo in check({}, split="Validation").photos] == ["val/a.png"]
    [finding] = refusal(check, {}, split="tset")
    assert (finding.code, finding.setting) == ("unknown_name", "split")


def test_later_uploads_of_the_same_names_keep_their_meaning():
    form = JobForm("project", model="practice")
    for number, (first, second, third) in enumerate([(0, 1, 2), (3, 4, 5)]):
        shutil.make_archive("reg", "zip", write_files("zipped", {"a.png": noise_png(first)}))
        form.receive({"reg.zip": Path("reg.zip").read_bytes()})
        form.receive({"b.png": noise_png(second)} | ({"b_mask.png": MASK} if number else {}))
        form.receive({"c.png": noise_png(third), "my.json": json.dumps({"c": f"sks {number}"}).encode()})
    assert [(photo.file, photo.caption, bool(photo.mask)) for photo in nbtrain.check(form.job).photos] == [
        ("b-2.png", "a photo of sks", True),
        ("b.png", "a photo of sks", False),
        ("c.png", "sks 0", False),
        ("upload-2/c.png", "sks 1", False),
    ]


def coded(colour, primaries, transfer):
    data = encoded(Image.new("RGB", (64, 64), colour), "AVIF", quality=100, subsampling="4:4:4")
    at = data.index(b"nclx") + 4
    return data[:at] + struct.pack(">HH", primaries, transfer) + data[at + 4 :]


@pytest.mark.parametrize(
    ("colour", "nclx", "expected"),
    [
        ((170, 110, 60), (9, 13), (199, 100, 46)),
        ((148,) * 3, (9, 16), (231,) * 3),  # paper white
        ((97,) * 3, (9, 16), (101,) * 3),  # a grey card, at 26 nits
        ((191,) * 3, (9, 18), (231,) * 3),
        ((255,) * 3, (9, 16), (255,) * 3),
    ],
)
def test_coded_colour_is_brought_to_srgb(colour, nclx, expected):
    report = check({"a.avif": coded(colour, *nclx)})
    assert report.crop(report.photos[0]).getpixel((32, 32)) == pytest.approx(expected, abs=4)
    assert ("hdr" in codes(report.findings)) == (nclx[1] != 13)


def test_a_deep_psd_is_refused_with_its_cause():
    with pytest.raises(UserError, match=r"a\.psd.*16-bit.*PNG"):
        check({"a.psd": b"8BPS" + struct.pack(">H6xHIIHH", 1, 3, 64, 64, 16, 3) + bytes(99)})


@pytest.mark.parametrize(
    ("prompt", "trigger"),
    [
        ("score_9, score_8_up, source_anime, zwx, 1girl", "zwx"),
        ("masterpiece, best quality, very aesthetic, absurdres, 1girl, solo, rex", "rex"),
        ("RAW photo of sks dog, 8k", "sks"),
        ("masterpiece", None),
        ("a photo of [trigger] dog", None),
    ],
)
def test_praise_is_never_the_trigger(prompt, trigger):
    assert trigger_of(Concept(images="a", prompt=prompt)) == trigger


def test_the_trigger_is_added_where_it_is_missing_and_never_made_up():
    files = {"a.png": A, "a.txt": "red, zwx", "b.png": B, "b.txt": "red", "c.png": C, "c.txt": "[trigger] asleep"}
    report = check(files, prompt=None, trigger="zwx", add_trigger=True)
    assert ([photo.caption for photo in report.photos], report.warnings) == (["red, zwx", "zwx, red", "zwx asleep"], [])
    [finding] = refusal(check, {}, prompt=None)
    assert (finding.code, finding.file) == ("no_trigger", "c.png")


def test_one_remark_stands_for_many_files(capsys):
    files = {f"{seed:02}.png": noise_png(seed, (40 + seed, 40)) for seed in range(20)}
    report = check(files | {name.replace("png", "txt"): "a ball" for name in files} | {"19.txt": "sks"})
    assert report.remarks() == [
        "00.png: 40x40 is smaller than the resolution, 64; it is scaled up and will look soft (and 19 more like it)",
        '00.png, 01.png and 17 more: its caption lacks the trigger word "sks"',
    ]
    Path("job.toml").write_text('model = "practice"\nimages = "photos"\nprompt = "sks dog"\noutput = "run"')
    _, result, said = command(capsys, "check", "job.toml")
    assert (len(said.splitlines()), len(result["warnings"])) == (2, 39)
