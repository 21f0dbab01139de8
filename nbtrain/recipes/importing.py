"""Tell what kind of recipe a source is, and report what becomes of it."""

from __future__ import annotations

import itertools
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from nbtrain.core.errors import UserError
from nbtrain.core.secrets import without_tokens
from nbtrain.core.text import clean_location, decode_text
from nbtrain.models.header import read_header
from nbtrain.recipes import documents, refusals
from nbtrain.recipes.commands import CONFIG_RUNNERS, Command, find_commands
from nbtrain.recipes.imported import Imported
from nbtrain.recipes.refusals import SOURCES
from nbtrain.recipes.trainers import ai_toolkit, diffusers_scripts, kohya, kohya_gui, metadata, musubi, onetrainer
from nbtrain.recipes.translation import Translation
from nbtrain.settings.other_names import OTHER_NAMES

Source = str | os.PathLike[str]
_WEIGHTS_SUFFIXES = (".safetensors", ".ckpt", ".pt")
# Trainers whose recipes are refused, each with keys that only it has.
_OTHER_TRAINERS = {
    "diffusion-pipe": {"micro_batch_size_per_gpu", "pipeline_stages", "directory", "enable_ar_bucket", "frame_buckets"},
    "SimpleTuner": {"model_family", "--model_family", "data_backend_config", "--data_backend_config"},
}
_OF_DIFFUSERS = {"instance_prompt", "placeholder_token", "dataset_name"}
# The launcher's flags that say on how many GPUs a recipe trains.
_OF_THE_GPUS = ("num_processes", "multi_gpu", "gpu_ids", "use_fsdp")
_SECRET_VALUE = re.compile(
    # A long run of letters and digits after a word such as "key". A short one may be a trigger, as in instance_token.
    r"(?i)((?:token|key|secret|password|login)[^\w/\\\n]{1,8}+)(?=[\w-]{0,80}\d)[\w-]{20,}+(?![/\\.])"
    # Any literal value of a setting that only holds secrets, as in "--hub_token=abc".
    r"""|((?:hub_token|huggingface_token|api_key)["']?[ \t]*+[ =:][ \t]*+["']?)\w[\w-]*+(?![\w.(\[])"""
)
# A terminal's colour code in a pasted log, such as "\x1b[31m".
_COLOUR_CODE = re.compile(r"\x1b\[[\d;]*m")
# A line that only TOML would have, such as "[general]" or "network_dim = 4".
_TOML_LINE = re.compile(r"(?m)^[ \t]*+(\[|\w++[ \t]*+=)")
# A line that could be part of TOML, which includes comments, blank lines and the items of a list.
_CONFIG_LINE = re.compile(r"""\s*+(?:\[|\]|#|["']|[\w-]++\s*+=|$)""")
# A section's heading, such as "[[datasets.subsets]]".
_SECTION = re.compile(r"(?m)^[ \t]*+\[\[?[\w.]++\]\]?[ \t]*+(?:#.*)?$")


def import_recipe(source: Source, *more: Source, folder: Path | None = None) -> Imported:
    """Translate one or more sources, each a file or the text itself, into a job with a report.

    Relative paths start at the source files, at `folder`, or at the working directory, whichever has them first.
    """
    here = folder or Path.cwd()
    sources = [_file_or_text(one, here) for one in (source, *more)]
    beside_files = [one.parent for one in sources if isinstance(one, Path)]
    folders = list(dict.fromkeys([*beside_files, here, Path.cwd()]))
    commands: list[Command] = []
    trees = []
    for one in sources:
        if isinstance(one, str):
            found, tree = _parse(one, "The text")
        elif one.suffix.lower() in _WEIGHTS_SUFFIXES and one.is_file():
            return Imported.of(metadata.translate(read_header(one).metadata, one, folders), "a LoRA's metadata")
        else:
            found, tree = _parse(documents.read_text(one), str(one))
        commands += found
        trees.append(tree)
    if commands:
        return _of_command(commands, trees, folders)
    return _of_configs(trees, folders)


def _of_configs(trees: list[dict[str, Any]], folders: list[Path]) -> Imported:
    """Import config files that came without a script. Raises `UserError` unless their trainer is known."""
    merged: dict[str, Any] = {}
    for tree in trees:
        merged |= {name: value for name, value in tree.items() if value is not None}
    _refuse_other_trainers(merged)
    if ai_toolkit.is_its_own(merged):
        recipe = Translation(ai_toolkit.options_of(merged), folders)
        ai_toolkit.translate(recipe)
        return Imported.of(recipe, "a config of ai-toolkit")
    if onetrainer.is_its_own(merged):
        recipe = Translation(onetrainer.options_of(merged), folders)
        onetrainer.translate(recipe)
        return Imported.of(recipe, "a config of OneTrainer")

    options = _without_sections(trees)
    if any(name.startswith("ss_") for name in options):
        return Imported.of(metadata.translate(options, None, folders), "a LoRA's metadata")
    if "model" in options and "output" in options:
        raise UserError(
            "This is a job file of nbtrain's already. Use it as it is: `nbtrain train`, or Job.load.",
            code="already_a_job",
        )
    if kohya_gui.is_of_its_defaults(options):
        raise UserError(
            "These are the defaults of kohya's GUI, for all of its tabs. Import the JSON file that one tab saves.",
            code="not_a_recipe",
        )
    if kohya_gui.is_of_the_gui(options):
        script, options = kohya_gui.as_script(options)
        recipe = Translation(options, folders)
        kohya.translate(recipe, script)
        return Imported.of(recipe, "a file of kohya's GUI")
    recipe = Translation(options, folders)
    if "datasets" in options and options.keys() <= {"general", "datasets"} and not musubi.is_its_own("", options):
        recipe.add({"network_module": "networks.lora", "learning_rate": 1e-4})
        recipe.to_check.append("This is only a data set file. Import it together with its config or command.")
    return Imported.of(recipe, f"a config of {_translate(recipe, '')}")


def _translate(recipe: Translation, script: str) -> str:
    """Fill in `recipe` by the trainer that has this `script`, or without one these options. Return that trainer."""
    _refuse_other_trainers(recipe.options)
    if diffusers_scripts.SCRIPT.fullmatch(script) or (not script and recipe.said & _OF_DIFFUSERS):
        diffusers_scripts.translate(recipe, script)
        return "diffusers"
    if musubi.is_its_own(script, recipe.options):
        musubi.translate(recipe, script)
        return "musubi-tuner"
    if script or recipe.said & kohya.MARKS:
        kohya.translate(recipe, script)
        return "kohya's sd-scripts"
    raise UserError(f"This holds no settings of a trainer that nbtrain knows. {SOURCES}", code="not_a_recipe")


def _refuse_other_trainers(options: dict[str, Any]) -> None:
    for trainer, keys in _OTHER_TRAINERS.items():
        if not keys.isdisjoint(options):
            raise refusals.other_trainer(trainer)


def _without_sections(trees: list[dict[str, Any]]) -> dict[str, Any]:
    options: dict[str, Any] = {}
    for tree in trees:
        options |= documents.without_sections(tree)
    return options


def without_secrets(text: str) -> str:
    """Return pasted text without its tokens and keys. A key with no known shape is found by the name before it."""
    return str(without_tokens(_SECRET_VALUE.sub(r"\1\2...", text)))


def _file_or_text(source: Source, folder: Path) -> Path | str:
    """Return the path of the file that `source` names, or else `source` itself as the recipe's text."""
    if not isinstance(source, str | os.PathLike):
        raise UserError(f"Expected a recipe's text or file, not a {type(source).__name__}. {SOURCES}")
    text = os.fspath(source)
    if len(text) > documents.MOST_BYTES:
        raise UserError(
            f"The text is over the limit of {documents.MOST_BYTES >> 20} MiB for a recipe. Paste only that.",
            code="over_the_limit",
        )
    could_be_path = text.strip() and "\n" not in text.strip() and "\0" not in text and len(text) < 4096
    if could_be_path:
        for path in (start / clean_location(text) for start in (folder, Path.cwd())):
            if os.path.exists(path):
                return Path(os.path.abspath(path))
        could_be_recipe = isinstance(source, str) and any(mark in text for mark in ("--", "=", "{", ".py "))
        if not could_be_recipe:
            raise UserError(
                f"There is no file {without_tokens(text.strip())}, and it is no recipe itself. {SOURCES}",
                code="recipe_not_found",
            )
    return decode_text(text.encode(errors="replace"), "The recipe")


def _parse(text: str, label: str) -> tuple[list[Command], dict[str, Any]]:
    """Return the training commands and the config's tables that `text` holds. Either may be empty."""
    text = _COLOUR_CODE.sub("", text)
    if documents.is_json(text) or documents.is_yaml(text):
        tree = documents.parse_document(text, label)
        cells = tree.get("cells")
        if not isinstance(cells, list):
            return [], tree
        code = []  # it is an .ipynb
        for cell in cells:
            if isinstance(cell, dict) and cell.get("cell_type") == "code":
                code.append("".join(map(str, cell.get("source", ""))))
        return find_commands("\n".join(code)), {}
    if commands := find_commands(text):
        names_a_config = any("config_file" in command.flags for command in commands)
        return commands, _config_beside(text, may_be_flat=names_a_config)
    if _TOML_LINE.search(text):
        return [], documents.parse_document(text, label)
    return [], {}


def _config_beside(text: str, may_be_flat: bool) -> dict[str, Any]:
    """Return the TOML that was pasted before or after a command. Unless it `may_be_flat`, it starts at a section."""
    config: dict[str, Any] = {}
    for is_config, lines in itertools.groupby(text.split("\n"), lambda line: bool(_CONFIG_LINE.match(line))):
        if not is_config:
            continue
        block = "\n".join(lines)
        if not may_be_flat:
            section = _SECTION.search(block)
            if not section:
                continue
            block = block[section.start() :]
        with suppress(UserError):  # it is Python, or shell
            found = documents.without_sections(documents.parse_document(block, ""))
            if not found.keys().isdisjoint(OTHER_NAMES):
                config |= found
    return config


def _of_command(commands: list[Command], trees: list[dict[str, Any]], folders: list[Path]) -> Imported:
    """Import the first of the `commands`. Its flags overrule the configs that came with it, as `trees`."""
    command = commands[0]
    if command.folder:
        entered = [folder / clean_location(command.folder) for folder in folders]
        folders = [*filter(os.path.isdir, entered), *folders]
    recipe = Translation({}, folders)
    flags = dict(command.flags)
    if "deepspeed" in flags and command.script in CONFIG_RUNNERS:
        raise refusals.other_trainer("diffusion-pipe")
    if typed := str(flags.pop("config_file", "")):
        file = recipe.find(typed, also_by_name=True) or recipe.find(f"{typed}.toml", also_by_name=True)
        if file:
            trees = [documents.read_document(file), *trees]
        elif _without_sections(trees).keys() <= {"general", "datasets"}:
            raise UserError(
                f"The command takes its settings from {without_tokens(typed)}, which is not here. Import that file,"
                " alone or together with the command.",
                code="config_file_not_found",
            )
        if command.script in CONFIG_RUNNERS and not flags:
            return _of_configs(trees, folders)

    recipe.add(_launcher_options(command.launcher, recipe) | _without_sections(trees) | flags)
    others = [other.script for other in commands[1:] if other.script]
    if others:
        recipe.to_check.append(f"The text has further commands, which are left out: {', '.join(others[:5])}.")
    for name in command.unknown:
        recipe.to_check.append(f"The command holds {name}, which may stand for further flags.")
    trainer = _translate(recipe, command.script)
    return Imported.of(recipe, f"a command for {command.script or 'a script'} of {trainer}")


def _launcher_options(launcher: dict[str, Any], recipe: Translation) -> dict[str, Any]:
    """Return the flags of `accelerate launch` or `torchrun` that matter to a job, and drop the others."""
    options = {}
    for name, value in launcher.items():
        if name == "nproc_per_node":
            options["multi_gpu"] = True
            if value not in ("auto", "gpu"):
                options["num_processes"] = value
        elif name in OTHER_NAMES or name in _OF_THE_GPUS:
            options[name] = value
        else:
            recipe.drop(f"the launcher's {name}", "nbtrain starts its own processes")
    return options
