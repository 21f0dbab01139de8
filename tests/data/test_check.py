import json
import struct
import unicodedata
import zipfile
import zlib
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from support.helpers import COLOURS, command, corner_colours, encoded, noise_png, quadrants, refusal, write_files

import nbtrain
from nbtrain import Job, UserError
from nbtrain.data.images import buckets
from nbtrain.data.layouts import trees

PNG = noise_png()
CAPTION = "sks dog at the café, it’s sunny"


def check(files, images="photos", **settings):
    write_files("photos", files)
    return nbtrain.check(
        Job(**{"model": "practice", "images": images, "prompt": "a photo of sks dog", "output": "run"} | settings)
    )


def captions(report):
    return {photo.file: photo.caption for photo in report.photos}


def zipped(files, legacy_encoding=None):
    """With `legacy_encoding`, the names are stored in it without the UTF-8 flag."""
    raw = {name: name.encode(legacy_encoding or "utf-8") for name in files}
    stand_ins = {
        name: chr(65 + index) * len(raw[name]) if legacy_encoding else name for index, name in enumerate(files)
    }
    with zipfile.ZipFile("photos.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(stand_ins[name], content)
    data = Path("photos.zip").read_bytes()
    for name in files:
        data = data.replace(stand_ins[name].encode(), raw[name])
    Path("photos.zip").write_bytes(data)
    return "photos.zip"


def test_pictures_are_found_by_content_at_any_depth_and_litter_is_not():
    pictures = {
        "IMG_1.JPG": encoded(quadrants(), "HEIF"),
        "My Dog/犬.png": PNG,
        "a/b/download": noise_png(1),
        "b.jpg_large": noise_png(2),
    }
    litter = {
        ".ipynb_checkpoints/a.png": PNG,
        ".DS_Store": b"x",
        "Thumbs.db": b"x",
        "__MACOSX/._a.jpg": b"x",
        "._b.jpg": b"x",
    }
    report = check(pictures | litter | {"clip.MOV": b"x", "raw.dng": encoded(quadrants(), "TIFF"), "notes.md": "BMW"})
    assert set(captions(report)) == set(pictures)
    assert dict(report.skipped) == {
        "clip.MOV": "a video",
        "notes.md": "not a picture",
        "raw.dng": "camera RAW or JPEG XL; export it as JPEG",
    }


def test_all_problems_are_listed_together_by_file():
    jpeg = encoded(quadrants(), "JPEG")
    files = {
        "good.jpg": jpeg,
        "half.jpg": jpeg[:-200],
        "empty.png": b"",
        "page.webp": "<html>",
        "metadata.jsonl": '{"file_name": "good.jpg"}\n{oops',
    }
    with pytest.raises(UserError, match=r"(?s)\b4 .*empty.png.*half.jpg.*metadata.jsonl: line 2.*page.webp"):
        check(files)


@pytest.mark.parametrize(
    ("files", "images", "message"),
    [
        ({"photos.rar": b"Rar!"}, "photos", "photos.rar: an archive that is not a zip"),
        ({".DS_Store": b""}, "photos", "It is empty"),
        ({"a.png": PNG}, "fotos", 'does not exist. Did you mean "photos"'),
        ({"a.zip": b"PK\3\4"}, "photos/a.zip", "damaged or cut off"),
    ],
)
def test_no_photos_says_where_it_looked_and_what_it_saw(files, images, message):
    with pytest.raises(UserError, match=message):
        check(files, images)


@pytest.mark.parametrize(
    "files",
    [
        {"a.txt": CAPTION},
        {"a.caption": CAPTION},
        {"A.TXT": CAPTION},
        {"a.png.txt": CAPTION},
        {"a.txt": "", "a.caption": CAPTION},
        {"a.txt": (CAPTION + "\r\n").encode("utf-8-sig")},
        {"a.txt": CAPTION.replace(", ", ",\n")},
        {"a.txt": unicodedata.normalize("NFD", CAPTION)},
        {"a.txt": CAPTION.encode("utf-16")},
        {"a.txt": f"\ufeff{CAPTION}".encode("utf-16-be")},
        {"a.txt": CAPTION, "metadata.csv": "file_name,text\na.png,overruled"},
        {"metadata.jsonl": json.dumps({"file_name": "a.png", "text": CAPTION}) + "\n\n"},
        {
            "metadata.jsonl": json.dumps(
                [{"image": ".\\A.PNG", "id": 1, "caption": [CAPTION, "other"]}], indent=2
            ).encode("utf-16")
        },
        {"metadata.jsonl": f'```json\n{{"file_name": "a.png", "text": "{CAPTION}\\u0000"}}\n```\n'},
        {"metadata.csv": f'file_name,text\na.png,"{CAPTION}"'},
        {"metadata.csv": f"file_name, text\na.png, {CAPTION}\n"},
        {"Metadata.CSV": f"File_Name;Text\r\na.png;{CAPTION}\r\n;\r\n".encode("utf-8-sig")},
        {"metadata.csv": f"My captions\n\nPrompt\tFile name\t\n{CAPTION}\tC:\\photos\\a.png\t\n".encode("utf-16")},
        {"metadata.csv": f"sep=;\nfile;what it shows\na;{CAPTION}"},
    ],
)
def test_captions_as_people_save_them(files):
    assert captions(check({"a.png": PNG} | files)) == {"a.png": CAPTION}


@pytest.mark.parametrize("file", ["a.txt", "a.json", "metadata.csv"])
@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("sks 公園で遊んでいる犬の写真です", "cp932"),
        ("sks собака играет в парке летом", "cp1251"),
        (CAPTION, "cp1252"),
        (CAPTION, "mac-roman"),
        ("sks dog", "utf-16-le"),
        ("sks dog", "utf-16-be"),
        ("sks dog", "utf-32"),
    ],
)
def test_any_other_encoding_is_refused_by_the_files_name(file, text, encoding):
    content = {"a.txt": text, "a.json": f'{{"caption": "{text}"}}', "metadata.csv": f'file_name,text\na.png,"{text}"'}
    [finding] = refusal(check, {"a.png": PNG, file: content[file].encode(encoding)})
    assert (finding.code, finding.file) == ("unreadable_text", file)
    assert "UTF-8" in finding.message


def test_names_match_across_unicode_forms_and_case():
    decomposed = unicodedata.normalize("NFD", "Café 한글.png")
    report = check(
        {
            decomposed: PNG,
            "CAFÉ 한글.txt": "sks one",
            "ПЁС.png": noise_png(1),
            "metadata.csv": "file_name,text\nпёс.PNG,sks two",
        }
    )
    assert sorted(captions(report).values()) == ["sks one", "sks two"]


@pytest.mark.parametrize(
    ("table", "settings", "message"),
    [
        ("a.png,a dog\n", {}, "no header"),
        ("file_name,english,french\na.png,dog,chien", {}, "Set caption_column"),
        ("file_name,text\na.png,dog", {"caption_column": "french"}, "no column french"),
        ('file_name,text\na.png,"dog\nb.png,cat\n', {}, "never closed"),
    ],
)
def test_an_unclear_table_is_refused(table, settings, message):
    with pytest.raises(UserError, match=message):
        check({"a.png": PNG, "metadata.csv": table}, **settings)


@pytest.mark.parametrize(
    ("file", "text", "code", "line"),
    [
        ("a.json", '{"caption": "sks dog", "tags": ["red",]}', "unreadable_text", 1),
        ("a.json", '// my notes\n{"caption": "sks dog"}', "unreadable_text", 1),
        ("metadata.jsonl", '```json\n{"file_name": "a.png", "text": "sks dog",}\n```\n', "unreadable_table", 2),
        ("metadata.jsonl", '# my notes\n{"file_name": "a.png", "text": "sks dog"}', "unreadable_table", 1),
        ("metadata.jsonl", '\n{"file_name": "a.png"\n{"file_name": "b.png"}', "unreadable_table", 2),
        ("metadata.json", '[\n{"file_name": "a.png", "text": "sks dog"}', "unreadable_table", 2),
        ("mine.json", '{"a.png": "sks dog",}', "unreadable_table", 1),
        ("pairs.json", '[{"source": "b.png", "target": "a.png"},]', "unreadable_table", 1),
    ],
)
def test_invalid_json_about_the_pictures_stops_the_job_with_its_line(file, text, code, line):
    [finding] = refusal(check, {"a.png": PNG, file: text})
    assert (finding.code, finding.file) == (code, file)
    assert f"line {line} " in finding.message.replace(")", " ")


def test_invalid_json_about_something_else_is_skipped():
    report = check({"a.png": PNG, "settings.json": '// my editor\n{"theme": "dark",}'})
    assert [(finding.file, finding.code) for finding in report.findings] == [("settings.json", "not_a_picture")]


def test_without_a_prompt_every_photo_needs_a_caption():
    [finding] = refusal(check, {"a.png": PNG, "b.png": PNG}, prompt=None)
    assert (finding.code, finding.setting) == ("no_prompt", "prompt")
    [finding] = refusal(check, {"a.txt": "a dog"}, prompt=None)
    assert (finding.code, finding.file) == ("no_caption", "b.png")


def test_warnings():
    files = {name: noise_png(seed) for seed, name in enumerate(["fine.png", "long.png", "plain.png", "bare.png"])}
    files |= {
        "small.png": noise_png(9, (32, 32)),
        "resaved.jpg": encoded(
            Image.open(write_files("photos", files) / "fine.png").resize((200, 200)), "JPEG", quality=90
        ),
    }
    texts = {
        "fine.txt": "SKS ball " * 18,
        "long.txt": "red ball " * 40 + "sks",
        "plain.txt": "asks a ball",
        "small.txt": "sks",
        "resaved.txt": "sks",
    }
    report = check(files | texts | {"metadata.csv": "file_name,text\ngone.png,sks\nbare.png,"}, caption_tokens=75)
    assert sorted((finding.file, finding.code) for finding in report.findings) == [
        ("bare.png", "prompt_as_caption"),
        ("long.png", "caption_cut_off"),
        ("metadata.csv", "caption_unused"),
        ("metadata.csv", "row_without_picture"),
        ("plain.png", "caption_lacks_trigger"),
        ("resaved.jpg", "duplicate"),
        ("small.png", "low_resolution"),
    ]
    assert '"ball red ball red ball sks"' in dict(report.warnings)["long.png"]


def test_a_preset_is_checked_without_its_download(hub):
    report = check({"a.png": noise_png(0, (600, 600)), "a.txt": "sks, " * 150}, model="sd15")
    assert report.photos[0].bucket == (512, 512)
    assert "cut off" in report.warnings[0][1]
    assert hub.downloads == []


def test_concepts_bring_their_own_prompt_class_and_repeats():
    cat = {"images": "photos/cat", "prompt": "zwx cat", "class_prompt": "a cat", "repeats": 3}
    report = check({"dog.png": PNG, "cat/a.png": noise_png(1)}, class_prompt="a dog", concepts=[cat])
    assert [(photo.caption, photo.class_prompt, photo.repeats) for photo in report.photos] == [
        ("a photo of sks dog", "a dog", 1),
        ("zwx cat", "a cat", 3),
    ]


def test_runs_class_images_and_other_splits_inside_the_folder_are_not_photos():
    files = {
        "train/a.png": PNG,
        "test/b.png": PNG,
        "old/run.json": '{"format": 2}',
        "old/previews/c.png": PNG,
        "others/d.png": PNG,
    }
    assert list(captions(check(files, class_prompt="a dog", class_images="photos/others"))) == ["train/a.png"]


@pytest.mark.parametrize("encoding", [None, "utf-8", "cp932"])
def test_zips_from_any_system(encoding):
    files = {
        "写真\\犬の写真.png": PNG,
        "写真\\metadata.csv": "file_name,text\n犬の写真.png,sks dog",
        "__MACOSX/写真/._a.png": b"x",
    }
    assert list(captions(check({}, zipped(files, encoding))).values()) == ["sks dog"]


def test_a_zip_packed_with_deflate64():
    from inflate64 import Deflater

    deflater = Deflater()
    packed = deflater.deflate(PNG) + deflater.flush()
    with zipfile.ZipFile("photos.zip", "w") as archive:
        archive.writestr("a.png", packed)
    data = bytearray(Path("photos.zip").read_bytes())
    for method in (8, data.rindex(b"PK\1\2") + 10):
        struct.pack_into("<H", data, method, 9)
        struct.pack_into("<III", data, method + 6, zlib.crc32(PNG), len(packed), len(PNG))
    Path("photos.zip").write_bytes(data)
    assert check({}, "photos.zip").photos[0].size == (64, 64)


def test_a_zip_writes_nothing_anywhere(tmp_path):
    report = check({}, zipped({"../up.png": PNG, f"{tmp_path}/absolute.png": noise_png(1)}))
    saved = report.save("out")
    assert {file for file in tmp_path.rglob("*") if file.is_file()} == {tmp_path / "photos.zip", *saved}
    assert [file.parent for file in saved] == [tmp_path / "out"] * 2
    assert not (tmp_path.parent / "up.png").exists()


@pytest.mark.parametrize(
    ("limit", "message"),
    [("MAX_FILES", "limit of 2 files"), ("MAX_UNPACKED_BYTES", "unpacks to more"), ("MAX_FILE_BYTES", "for one file")],
)
def test_limits(limit, message, monkeypatch):
    monkeypatch.setattr(trees, limit, 2)
    with pytest.raises(UserError, match=message):
        check({}, zipped({f"{index}.png": PNG for index in range(3)}))


@given(width=st.integers(1, 9000), height=st.integers(1, 9000), resolution=st.integers(2, 256).map(lambda n: n * 8))
def test_a_bucket_is_never_larger_than_the_square_and_keeps_the_orientation(width, height, resolution):
    across, down = buckets.nearest_bucket((width, height), resolution)
    assert across % 8 == down % 8 == 0
    assert 0.6 * resolution**2 <= across * down <= resolution**2
    assert (across - down) * (width - height) >= 0


def test_the_command_saves_what_the_model_will_see(capsys):
    write_files("photos", {"wide.png": encoded(quadrants(size=(300, 150))), "wide.txt": "sks <b>", "a.pdf": b"%PDF"})
    Job(model="practice", images="photos", output="run").save("job.toml")
    code, result, _ = command(capsys, "check", "job.toml", "--save", "seen")
    [image] = result["images"]
    assert (code, image["file"], image["caption"], result["skipped"]) == (
        0,
        "wide.png",
        "sks <b>",
        [{"file": "a.pdf", "reason": "not a picture"}],
    )
    seen = Image.open(image["saved"])
    assert seen.size == (80, 48)
    assert np.array_equal(corner_colours(seen), COLOURS)
    assert Path(result["sheet"]).is_file()
    assert not Path("run").exists()
    assert check({}, buckets=False).photos[0].bucket == (64, 64)


def test_markup_in_a_caption_or_name_shows_as_text():
    page = check({"a&b.png": PNG, "a&b.txt": "sks <script>alert(1)</script>"})._repr_html_()
    assert "<script>" not in page
    assert "&lt;script&gt;" in page
    assert "a&amp;b.png" in page
