"""An imported job has the photos, captions and repeats that the recipe's trainer would use."""

import json
from pathlib import Path

import pytest
from support.helpers import noise_png, refused, write_files

import nbtrain
from nbtrain.projects.project import Project
from nbtrain.recipes.importing import import_recipe

KOHYA = "train_network.py --network_module=networks.lora"


def write(*pictures, **texts):
    write_files(".", {name: noise_png(seed) for seed, name in enumerate(pictures)} | texts)


def trained(*sources):
    """Return the caption and the repeats of each photo that the imported job trains on."""
    job = import_recipe(*sources).job
    job = job.without("timestep_shift", "conv_rank", "conv_alpha").replace(model="practice", resolution=64)
    return {photo.file: (" | ".join(photo.captions), photo.repeats) for photo in nbtrain.check(job).photos}


def subset(**options):
    return "[[datasets.subsets]]\n" + "".join(f"{name} = {json.dumps(value)}\n" for name, value in options.items())


def test_kohya_reads_only_what_lies_directly_in_a_counted_folder():
    write("img/3_sks dog/a.png", "img/3_sks dog/old/b.png", "img/unused/c.png", "img/0_off/d.png", "img/e.png")
    assert trained(f"{KOHYA} --train_data_dir=img") == {"3_sks dog/a.png": ("sks dog", 3)}


@pytest.mark.parametrize(
    ("flags", "caption"),
    [
        ("", "from caption"),
        ("--caption_extension=.txt", "first line"),
        ("--caption_extension=wd14", "from wd14"),
        ("--caption_extension=.none", "sks dog"),
        ("--caption_extension=.txt --enable_wildcard", "first line | second line"),
        ("--caption_prefix='best quality,' --caption_suffix=outdoors", "best quality, from caption outdoors"),
    ],
)
def test_kohya_reads_one_kind_of_caption_file(flags, caption):
    texts = {"txt": "first line\nsecond line", "caption": "from caption", "wd14": "from wd14"}
    write("img/2_sks dog/a.png", **{f"img/2_sks dog/a.{extension}": text for extension, text in texts.items()})
    assert trained(f"{KOHYA} --train_data_dir=img {flags}") == {"2_sks dog/a.png": (caption, 2)}


def test_each_subset_has_its_own_repeats_and_prefix():
    write("10_sks dog/a.png", "10_sks dog/more/b.png", "2_kite/a.png", "off/a.png", **{"2_kite/a.txt": "a kite"})
    data_set = (
        "[general]\ncaption_extension = '.txt'\n[[datasets]]\n"
        + subset(image_dir="10_sks dog", class_tokens="sks dog", num_repeats=3)
        + subset(image_dir="2_kite", caption_prefix="zwx,")
        + subset(image_dir="off", num_repeats=0)
    )
    job = import_recipe(f"{KOHYA} --dataset_repeats=5", data_set).job
    photos = nbtrain.check(job.replace(model="practice", resolution=64)).photos
    assert [(photo.caption, photo.repeats) for photo in photos] == [("sks dog", 3), ("zwx, a kite", 5)]


def test_a_folder_at_several_resolutions_is_one_concept():
    write("dog/a.png")
    one = subset(image_dir="dog", class_tokens="sks dog", num_repeats=2)
    imported = import_recipe(KOHYA, f"[[datasets]]\nresolution = 768\n{one}[[datasets]]\nresolution = 512\n{one}")
    assert (imported.job.repeats, imported.job.resolution) == (4, 768)
    assert "resolution of the other data sets" in imported.recipe.dropped


@pytest.mark.parametrize("key", ["a", "a.png", "C:\\pics\\dog\\a.png"])
@pytest.mark.parametrize("way", ["--train_data_dir=dog --in_json=metadata.json", "--dataset_config=data.toml"])
def test_a_metadata_file_names_the_photos_and_their_captions(key, way):
    texts = {
        "metadata.json": json.dumps({key: {"caption": "sks dog", "tags": "grass, sun"}}),
        "data.toml": "[[datasets]]\n" + subset(image_dir="dog", metadata_file="metadata.json"),
        "dog/a.txt": "not read",
    }
    write("dog/a.png", "dog/unlisted.png", **texts)
    assert trained(f"{KOHYA} {way}") == {"a.png": ("sks dog, grass, sun", 1)}


def test_a_metadata_file_of_another_shape_is_refused():
    write("dog/a.png", **{"list.json": '["a.png"]'})
    with refused("invalid_recipe_layout", "list.json"):
        import_recipe(f"{KOHYA} --train_data_dir=dog --in_json=list.json")


def test_a_prefix_for_photos_that_are_not_here_is_reported():
    imported = import_recipe(f"{KOHYA} --train_data_dir=gone --caption_prefix=zwx")
    assert "caption_prefix" in imported.recipe.dropped
    assert any(line.startswith("captions: ") for line in imported.to_check)


def test_musubi_leaves_out_photos_without_a_caption_file():
    write("dog/a.png", "dog/b.png", "dog/more/c.png", **{"dog/a.txt": "sks dog\non grass", "dog/more/c.txt": "c"})
    data_set = "[[datasets]]\nimage_directory = 'dog'\ncaption_extension = '.txt'\nnum_repeats = 4"
    assert trained("zimage_train_network.py --dit gone", data_set) == {"a.png": ("sks dog on grass", 4)}


def test_musubis_table_of_photos():
    rows = [{"image_path": "pics/x/a.png", "caption": "sks dog"}, {"image_path": "pics/y/b.png", "caption": "sks pup"}]
    write("pics/x/a.png", "pics/y/b.png", "pics/c.png", **{"rows.jsonl": "\n".join(map(json.dumps, rows))})
    photos = trained("krea2_train_network.py --dit gone", "[[datasets]]\nimage_jsonl_file = 'rows.jsonl'")
    assert photos == {"x/a.png": ("sks dog", 1), "y/b.png": ("sks pup", 1)}


def test_ai_toolkit_reads_subfolders_and_adds_its_trigger():
    write("dog/a.png", "dog/9_sks cat/b.png", **{"dog/a.txt": "[trigger] on grass", "dog/a.caption": "not read"})
    data_set = {"folder_path": "dog", "default_caption": "a dog", "num_repeats": 2}
    process = {"type": "sd_trainer", "trigger_word": "zwx", "network": {"linear": 4}, "datasets": [data_set]}
    photos = trained(json.dumps({"job": "extension", "config": {"process": [process]}}))
    assert photos == {"a.png": ("zwx on grass", 2), "9_sks cat/b.png": ("zwx, a dog", 2)}


@pytest.mark.parametrize(
    ("text", "caption"),
    [
        ({}, "sks dog | sks pup"),
        ({"prompt_source": "filename"}, "my sks dog"),
        ({"prompt_source": "concept", "prompt_path": "all.txt"}, "one sks | two sks"),
    ],
)
def test_onetrainers_sources_of_captions(text, caption):
    texts = {"dog/my sks dog.txt": "sks dog\nsks pup", "all.txt": "one sks\ntwo sks"}
    write("dog/my sks dog.png", "dog/more/b.png", **texts)
    concepts = [{"path": "dog", "balancing": 3.0, "text": text}, {"path": "off", "enabled": False}]
    assert trained('{"training_method": "LORA"}', json.dumps(concepts)) == {"my sks dog.png": (caption, 3)}


README = """train_dreambooth_lora.py --pretrained_model_name_or_path=practice --instance_data_dir=dog --rank=2
--instance_prompt="a photo of sks dog" --with_prior_preservation --class_prompt="a photo of dog" --class_data_dir=dogs
--validation_prompt="A photo of sks dog in a bucket"
"""


def project_after(recipe, **answers):
    project = Project(Path("project"))
    project.settings.apply(answers | {"model": "practice"})
    project.take_recipe(recipe)
    return project


@pytest.mark.parametrize("category", ["teapot", ""])
def test_a_project_that_keeps_its_photos_keeps_its_name_and_class(category):
    write("project/photos/a.png", "project/dogs/a.png")
    project = project_after(README, name="zwx", category=category)
    subject = f"zwx {category}".strip()
    assert project.settings.draft.answers() == {"kind": "subject", "name": "zwx", "category": category}
    job = project.settings.job
    assert (job.prompt, job.class_images, job.rank) == (f"a photo of {subject}", None, 2)
    assert job.preview_prompts == (f"A photo of {subject} in a bucket",)


def test_a_projects_name_becomes_the_embeddings_word():
    write("project/photos/a.png")
    recipe = "textual_inversion.py --placeholder_token='<mug>' --train_data_dir=gone"
    job = project_after(recipe, name="zwx").settings.job
    assert (job.method, job.trigger, job.prompt) == ("embedding", "zwx", "a photo of zwx")


@pytest.mark.parametrize("pictures", [[], ["project/photos/a.png", "project/dog/a.png"]])
def test_a_project_without_photos_of_its_own_takes_the_recipes_subject(pictures):
    write(*pictures)
    job = project_after(README, name="zwx", category="teapot").settings.job
    assert (job.prompt, job.class_prompt) == ("a photo of sks dog", "a photo of dog")
