import sys
from pathlib import Path

import datasets
import pytest
from support.helpers import (
    COLOURS,
    corner_colours,
    encoded,
    identical,
    noise_png,
    quadrants,
    refusal,
    refused,
    train,
    write_files,
)

import nbtrain
from nbtrain import Job, UserError

CAPTIONS = ["a red ball", "a blue box", "a green cone"]


def rows(picture="image", caption="text", **more):
    pictures = [{"bytes": noise_png(seed), "path": None} for seed in range(3)]
    return datasets.Dataset.from_dict({picture: pictures, caption: CAPTIONS, **more}).cast_column(
        picture, datasets.Image()
    )


def captions(images, **settings):
    return [
        photo.caption for photo in nbtrain.check(Job(model="practice", images=images, output="run", **settings)).photos
    ]


def test_parquet_as_a_file_a_folder_or_a_pattern():
    Path("set/data").mkdir(parents=True)
    rows().to_parquet("set/data/train-0.parquet")
    rows().select([0]).to_parquet("set/data/test-0.parquet")
    assert captions("set/data/train-0.parquet") == captions("set") == captions("set/data/train-*.parquet") == CAPTIONS
    assert captions("set", split="test") == CAPTIONS[:1]


def test_a_data_set_saved_to_disk():
    datasets.DatasetDict({"train": rows(), "test": rows().select([1])}).save_to_disk("saved")
    assert captions("saved") == CAPTIONS
    with refused("unknown_name", "['train', 'test']", setting="split"):
        captions("saved", split="dev")


def test_an_image_folder_with_a_parquet_table():
    write_files("folder", {f"{seed}.png": noise_png(seed) for seed in range(3)})
    datasets.Dataset.from_dict({"file_name": [f"{seed}.png" for seed in range(3)], "text": CAPTIONS}).to_parquet(
        "folder/metadata.parquet"
    )
    assert captions("folder") == CAPTIONS


def test_a_column_without_a_captions_name_is_asked_about():
    rows("pic", "en_text", id=[1, 2, 3]).to_parquet("odd.parquet")
    assert [finding.answers for finding in refusal(captions, "odd.parquet")] == [("en_text", "off")]
    assert captions("odd.parquet", caption_column="en_text") == CAPTIONS
    rows("pic", "en_text", fr_text=["a", "b", "c"]).to_parquet("two.parquet")
    assert [finding.answers for finding in refusal(captions, "two.parquet")] == [("en_text", "fr_text", "off")]
    assert captions("two.parquet", caption_column="fr_text", image_column="pic") == ["a", "b", "c"]
    with refused("invalid_setting", "nope", setting="image_column"):
        captions("two.parquet", image_column="nope")


def test_rows_go_through_the_same_decoder_and_bad_ones_are_named():
    cut_out = encoded(quadrants([(*colour, 255) for colour in COLOURS[:3]] + [(0, 0, 255, 0)]))
    datasets.Dataset.from_dict({"image": [cut_out], "text": ["x"]}).to_parquet("one.parquet")
    report = nbtrain.check(Job(model="practice", images="one.parquet", output="run"))
    assert corner_colours(report.crop(report.photos[0]))[3].tolist() == [255, 255, 255]
    datasets.Dataset.from_dict({"image": [cut_out, cut_out[:60], None], "text": ["x"] * 3}).to_parquet("bad.parquet")
    with pytest.raises(UserError, match=r"(?s)row 1: .*row 2: "):
        captions("bad.parquet")
    with pytest.raises(UserError, match="cannot be read"):
        captions(write_files(".", {"cut.parquet": b"PAR1"}) / "cut.parquet")


def test_a_hub_data_set_trains_like_the_same_pictures_in_a_folder(hub, inline, job):
    Path("set/data").mkdir(parents=True)
    rows().to_parquet("set/data/train-00000-of-00001.parquet")
    hub.publish("me/toys", Path("set"))
    write_files(
        "same",
        {f"{seed}.png": noise_png(seed) for seed in range(3)}
        | {f"{seed}.txt": text for seed, text in enumerate(CAPTIONS)},
    )
    settings = {"prompt": None, "ema": True, "min_snr_gamma": 5, "noise_offset": 0.1, "lr_schedule": "cosine"}
    assert identical(
        train(job, images="me/toys", output="a", **settings), train(job, images="same", output="b", **settings)
    )
    with pytest.raises(UserError, match="me/nothing"):
        captions("me/nothing")


def test_without_the_extra_the_message_says_what_to_install(monkeypatch):
    rows().to_parquet("a.parquet")
    monkeypatch.setitem(sys.modules, "datasets", None)
    with pytest.raises(UserError, match="pip install datasets"):
        captions("a.parquet")
