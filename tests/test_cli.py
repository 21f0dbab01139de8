import argparse
import re
from importlib import metadata
from pathlib import Path

import pytest
from PIL import Image
from support.helpers import command, train, write_files

import nbtrain
from nbtrain import cli

JOB = 'model = "practice"\nimages = "photos"\nprompt = "a photo of sks ball"\noutput = "out/run"\n'


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (JOB.replace('"photos"', '"empty"'), "no photos"),
        (JOB + "stpes = 3", 'Did you mean "steps"'),
        (JOB.replace("practice", "models/gone.safetensors"), "does not exist"),
        (JOB.replace("practice", "sd1.5"), 'Did you mean "sd15"'),
        (JOB.replace("practice", "sd15"), 'no GPU was found.*device = "cpu"'),
        (JOB + 'device = "cuda"', "no such GPU"),
        (JOB + 'init_lora = "gone.safetensors"', "init_lora"),
        (JOB.replace("out/run", "job.toml/run"), "not a writable folder"),
        (JOB.replace("out/run", "photos"), "among your own pictures"),
        ("model: practice", "not valid TOML"),
    ],
)
def test_a_mistake_gets_one_message_and_nothing_is_written(job, capsys, tmp_path, text, message):
    write_files(".", {"job.toml": text, "empty/.keep": ""})
    before = set(tmp_path.rglob("*"))
    code, result, errors = command(capsys, "train", "job.toml")
    assert (code, result, len(errors.strip().splitlines())) == (2, None, 1)
    assert re.search(message, errors)
    assert set(tmp_path.rglob("*")) == before


def test_sample_and_export(job, inline, capsys):
    train(job, checkpoint_every=2)
    arguments = ["sample", "run", "--prompt", "sks ../ball", "--count", 2, "--seed", 7, "--size", "48x32", "--step", 2]
    code, result, _ = command(capsys, *arguments)
    images = [Image.open(path) for path in result["images"]]
    assert (code, [image.size for image in images]) == (0, [(48, 32)] * 2)
    assert [(image.info["prompt"], image.info["seed"], image.info["step"]) for image in images] == [
        ("sks ../ball", seed, "2") for seed in "78"
    ]
    assert command(capsys, *arguments)[1] == result
    assert Path(command(capsys, "export", "run", "--layout", "folder")[1]["weights"], "model_index.json").is_file()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["photos"], "not a run"),
        (["run", "--count", 0], "count"),
        (["run", "--size", 50], "multiple of 8"),
        (["run", "--step", 3], "Choose one of [4]"),
    ],
)
def test_sampling_mistakes(job, inline, capsys, arguments, message):
    train(job)
    code, _, errors = command(capsys, "sample", *arguments, "--prompt", "a ball")
    assert (code, message in errors) == (2, True)


def test_every_command_and_flag_has_help():
    main = cli._parser()
    [subcommands] = [action for action in main._actions if isinstance(action, argparse._SubParsersAction)]
    for parser in [main, *subcommands.choices.values()]:
        without_help = [action.dest for action in parser._actions if not action.help and action is not subcommands]
        assert without_help == [], parser.prog
        assert parser.description, parser.prog
        assert parser.format_help()  # a stray % in a help text raises only here


def test_the_package_and_the_command_give_the_installed_version(capsys):
    with pytest.raises(SystemExit):
        cli.main(["--version"])
    assert capsys.readouterr().out.strip() == nbtrain.__version__ == metadata.version("nbtrain")
