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
from nbtrain.recipes import common, diffusers_scripts, documents, kohya, kohya_gui, metadata
from nbtrain.recipes.commands import Command, find_commands
from nbtrain.recipes.imported import Imported
from nbtrain.recipes.translation import Translation
from nbtrain.settings.other_names import OTHER_NAMES

Source = str | os.PathLike[str]
# Such as "sdxl_train_network.py" or "flux_train.py".
_KOHYA_SCRIPT = re.compile(r"(\w+_)?(train_network|train_db|fine_tune)\.py|(sdxl|flux|sd3|lumina)_train\.py")
_DIFFUSERS_SCRIPTS = ("train_dreambooth", "train_text_to_image", "train_instruct_pix2pix")
_WEIGHTS_SUFFIXES = (".safetensors", ".ckpt", ".pt")
_ONLY_KOHYAS = ("network_module", "network_dim", "dataset_config", "config_file", "optimizer_type", "max_train_epochs")
_KINDS = (
    "Give a command for diffusers' train_dreambooth, train_text_to_image or train_instruct_pix2pix scripts; a kohya"
    " command, config or GUI file; or a LoRA file."
)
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
    options: dict[str, Any] = {}
    for one in sources:
        if isinstance(one, str):
            found, config = _parse(one, "The text")
        elif one.suffix.lower() in _WEIGHTS_SUFFIXES and one.is_file():
            return Imported.of(metadata.translate(read_header(one).metadata, one, folders), "a LoRA's metadata")
        else:
            found, config = _parse(documents.read_text(one), str(one))
        commands += found
        options |= config
    if commands:
        return _of_command(commands, options, folders)
    if any(name.startswith("ss_") for name in options):
        return Imported.of(metadata.translate(options, None, folders), "a LoRA's metadata")
    if "model" in options and "output" in options:
        raise UserError(
            "This is a job file of nbtrain's already. Use it as it is: `nbtrain train`, or Job.load.",
            code="already_a_job",
        )
    if options.keys().isdisjoint(OTHER_NAMES):
        raise UserError(f"This holds no settings of a trainer that nbtrain knows. {_KINDS}", code="not_a_recipe")
    script = ""
    kind = "a kohya config"
    if kohya_gui.is_of_the_gui(options):
        script, options = kohya_gui.as_script(options)
        kind = "a file of kohya's GUI"
    recipe = Translation(options, folders)
    if "instance_prompt" in options:
        diffusers_scripts.translate(recipe, "", 1)
        return Imported.of(recipe, "the arguments of diffusers' DreamBooth script")
    if options.keys() <= {"general", "datasets"}:
        recipe.add({"network_module": "networks.lora", "learning_rate": 1e-4})
        recipe.to_check.append("This is only a data set file. Import it together with its config or command.")
    kohya.translate(recipe, script, _processes(recipe))
    return Imported.of(recipe, kind)


def without_secrets(text: str) -> str:
    """Return pasted text without its tokens and keys. A key with no known shape is found by the name before it."""
    return str(without_tokens(_SECRET_VALUE.sub(r"\1\2...", text)))


def _file_or_text(source: Source, folder: Path) -> Path | str:
    """Return the path of the file that `source` names, or else `source` itself as the recipe's text."""
    if not isinstance(source, str | os.PathLike):
        raise UserError(f"Expected a recipe's text or file, not a {type(source).__name__}. {_KINDS}")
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
        could_be_recipe = isinstance(source, str) and any(mark in text for mark in ("--", "=", "{"))
        if not could_be_recipe:
            raise UserError(
                f"There is no file {without_tokens(text.strip())}, and it is no recipe itself. {_KINDS}",
                code="recipe_not_found",
            )
    return decode_text(text.encode(errors="replace"), "The recipe")


def _parse(text: str, label: str) -> tuple[list[Command], dict[str, Any]]:
    """Return the training commands and the config's settings that `text` holds. Either may be empty."""
    text = _COLOUR_CODE.sub("", text)
    if documents.is_json(text):
        options = documents.parse_config(text, label)
        cells = options.get("cells")
        if not isinstance(cells, list):
            return [], options
        code = []  # it is an .ipynb
        for cell in cells:
            if isinstance(cell, dict) and cell.get("cell_type") == "code":
                code.append("".join(map(str, cell.get("source", ""))))
        return find_commands("\n".join(code)), {}
    if commands := find_commands(text):
        names_a_config = any("config_file" in command.flags for command in commands)
        return commands, _config_beside(text, may_be_flat=names_a_config)
    if _TOML_LINE.search(text):
        return [], documents.parse_config(text, label)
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
            found = documents.parse_config(block, "")
            if not found.keys().isdisjoint(OTHER_NAMES):
                config |= found
    return config


def _of_command(commands: list[Command], config: dict[str, Any], folders: list[Path]) -> Imported:
    """Import the first of the `commands`. Its flags overrule the `config` that came with it."""
    command = commands[0]
    if command.folder:
        entered = [folder / clean_location(command.folder) for folder in folders]
        folders = [*filter(os.path.isdir, entered), *folders]
    recipe = Translation({}, folders)
    flags = dict(command.flags)
    if typed := flags.pop("config_file", None):
        file = recipe.find(str(typed), also_by_name=True) or recipe.find(f"{typed}.toml", also_by_name=True)
        if not file and config.keys() <= {"general", "datasets"}:
            raise UserError(
                f"The command takes its settings from {without_tokens(str(typed))}, which is not here. Import that"
                " file, alone or together with the command.",
                code="config_file_not_found",
            )
        if file:
            config = documents.parse_config(documents.read_text(file), str(file)) | config
    launcher = {name: value for name, value in command.launcher.items() if name in OTHER_NAMES}
    recipe.add(launcher | _launched(command.launcher, recipe) | config | flags)
    others = [other.script for other in commands[1:] if other.script]
    if others:
        recipe.to_check.append(f"The text has further commands, which are left out: {', '.join(others[:5])}.")
    for name in command.unknown:
        recipe.to_check.append(f"The command holds {name}, which may stand for further flags.")

    script = command.script
    is_kohyas = bool(_KOHYA_SCRIPT.fullmatch(script))
    if not is_kohyas and not script.startswith(_DIFFUSERS_SCRIPTS):
        common.family_named(script)  # refuses one for another kind of model
        recipe.to_check.append(f"method: {script or 'the script'} is not known, so it is guessed from the flags.")
        if not command.flags.keys().isdisjoint(_ONLY_KOHYAS):
            is_kohyas = True
            script = ""
    if is_kohyas:
        kohya.translate(recipe, script, _processes(recipe))
        owner = "kohya's"
    else:
        diffusers_scripts.translate(recipe, script, _processes(recipe))
        owner = "diffusers'"
    return Imported.of(recipe, f"a command for {owner} {command.script or 'scripts'}")


def _launched(launcher: dict[str, Any], recipe: Translation) -> dict[str, Any]:
    """Return the option `num_processes` from whichever of the launcher's flags gives it, or {}."""
    count = launcher.get("num_processes") or launcher.get("nproc_per_node") or None
    gpu_ids = str(launcher.get("gpu_ids")).split(",")
    if not count and all(gpu.isdecimal() for gpu in gpu_ids):
        count = len(gpu_ids)
    if count not in (None, "auto", "gpu"):
        return {"num_processes": count}
    if count or "multi_gpu" in launcher:
        recipe.to_check.append("batch_size: it is that of one GPU. Multiply it by as many as the recipe was made for.")
    return {}


def _processes(recipe: Translation) -> int:
    return max(1, int(recipe.number("num_processes", 1)))
