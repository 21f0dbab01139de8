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
_KOHYA_SCRIPT = re.compile(r"(\w+_)?(train_network|train_db|fine_tune)\.py|(sdxl|flux|sd3|lumina)_train\.py")
_ONLY_KOHYAS = ("network_module", "network_dim", "dataset_config", "config_file", "optimizer_type", "max_train_epochs")
_KINDS = (
    "Give a command for diffusers' train_dreambooth, train_text_to_image or train_instruct_pix2pix scripts; a kohya"
    " command, config or GUI file; or a LoRA file."
)
# After such a word, a long run of letters and digits is a key. A short one may be a trigger, as in instance_token.
_SECRET_VALUE = re.compile(
    r"(?i)((?:token|key|secret|password|login)[^\w/\\\n]{1,8}+)(?=[\w-]{0,80}\d)[\w-]{20,}+(?![/\\.])"
    r"""|((?:hub_token|huggingface_token|api_key)["']?[ \t]*+[ =:][ \t]*+["']?)\w[\w-]*+(?![\w.(\[])"""
)
_CONFIG_LINE = re.compile(r"""\s*+(?:\[|\]|#|["']|[\w-]++\s*+=|$)""")
_SECTION = re.compile(r"(?m)^[ \t]*+\[\[?[\w.]++\]\]?[ \t]*+(?:#.*)?$")


def import_recipe(source: Source, *more: Source, folder: Path | None = None) -> Imported:
    """`folder` is where a text's relative paths start, if not at the working directory."""
    here = folder or Path.cwd()
    sources = [_file_or_text(one, here) for one in (source, *more)]
    folders = list(dict.fromkeys([*(one.parent for one in sources if isinstance(one, Path)), here, Path.cwd()]))
    commands: list[Command] = []
    options: dict[str, Any] = {}
    for one in sources:
        if isinstance(one, Path) and _is_safetensors(one):
            return Imported.of(metadata.translate(read_header(one).metadata, one, folders), "a LoRA's metadata")
        text, label = (documents.read_text(one), str(one)) if isinstance(one, Path) else (one, "The text")
        found, config = _understood(re.sub(r"\x1b\[[\d;]*m", "", text), label)  # a log's colours
        commands, options = commands + found, options | config
    if commands:
        return _of_command(commands, options, folders)
    if any(name.startswith("ss_") for name in options):
        return Imported.of(metadata.translate(options, None, folders), "a LoRA's metadata")
    if "model" in options and "output" in options:
        raise UserError("This is a job file of nbtrain's already. Use it as it is: `nbtrain train`, or Job.load.")
    if options.keys().isdisjoint(OTHER_NAMES):
        raise UserError(f"This holds no settings of a trainer that nbtrain knows. {_KINDS}")
    script, kind = "", "a kohya config"
    if kohya_gui.is_of_the_gui(options):
        (script, options), kind = kohya_gui.as_script(options), "a file of kohya's GUI"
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
    """For a box that keeps what is pasted. A key that has no shape of its own is known by its name."""
    return str(without_tokens(_SECRET_VALUE.sub(r"\1\2...", text)))


def _file_or_text(source: Source, folder: Path) -> Path | str:
    if not isinstance(source, str | os.PathLike):
        raise UserError(f"Expected a recipe's text or file, not a {type(source).__name__}. {_KINDS}")
    text = os.fspath(source)
    if len(text) > documents.MOST_BYTES:
        raise UserError(
            f"The text is over the limit of {documents.MOST_BYTES >> 20} MiB for a recipe. Paste only that."
        )
    if text.strip() and "\n" not in text.strip() and "\0" not in text and len(text) < 4096:
        for path in (start / clean_location(text) for start in (folder, Path.cwd())):
            if os.path.exists(path):
                return Path(os.path.abspath(path))
        if not isinstance(source, str) or not re.search(r"--|=|\{", text):
            raise UserError(f"There is no file {without_tokens(text.strip())}, and it is no recipe itself. {_KINDS}")
    return decode_text(text.encode(errors="replace"), "The recipe")


def _is_safetensors(file: Path) -> bool:
    return file.suffix.lower() in (".safetensors", ".ckpt", ".pt") and file.is_file()


def _understood(text: str, label: str) -> tuple[list[Command], dict[str, Any]]:
    """Its commands, or else its settings."""
    if documents.is_json(text):
        options = documents.parse_config(text, label)
        if not isinstance(cells := options.get("cells"), list):
            return [], options
        text = "\n".join(
            "".join(map(str, cell.get("source", "")))
            for cell in cells
            if isinstance(cell, dict) and cell.get("cell_type") == "code"
        )
        return find_commands(text), {}
    if commands := find_commands(text):
        return commands, _config_beside(text, any("config_file" in one.flags for one in commands))
    return [], documents.parse_config(text, label) if re.search(r"(?m)^[ \t]*+(\[|\w++[ \t]*+=)", text) else {}


def _config_beside(text: str, may_be_flat: bool) -> dict[str, Any]:
    """The TOML that was pasted before or after a command. A data set file is known by its sections."""
    config: dict[str, Any] = {}
    for is_config, lines in itertools.groupby(text.split("\n"), lambda line: bool(_CONFIG_LINE.match(line))):
        block = "\n".join(lines)
        section = _SECTION.search(block)
        if is_config and (may_be_flat or section):
            with suppress(UserError):  # it is Python, or shell
                found = documents.parse_config(block[section.start() :] if section and not may_be_flat else block, "")
                config |= {} if found.keys().isdisjoint(OTHER_NAMES) else found
    return config


def _of_command(commands: list[Command], config: dict[str, Any], folders: list[Path]) -> Imported:
    command = commands[0]
    entered = [folder / clean_location(command.folder) for folder in folders] if command.folder else []
    script, recipe = command.script, Translation({}, [*filter(os.path.isdir, entered), *folders])
    flags = dict(command.flags)
    if typed := flags.pop("config_file", None):
        file = recipe.find(str(typed), also_by_name=True) or recipe.find(f"{typed}.toml", also_by_name=True)
        if not file and config.keys() <= {"general", "datasets"}:
            raise UserError(
                f"The command takes its settings from {without_tokens(str(typed))}, which is not here. Import that"
                " file, alone or together with the command."
            )
        config = (documents.parse_config(documents.read_text(file), str(file)) if file else {}) | config
    launcher = {name: value for name, value in command.launcher.items() if name in OTHER_NAMES}
    recipe.add(launcher | _launched(command.launcher, recipe) | config | flags)
    if others := [one.script for one in commands if one is not command and one.script]:
        recipe.to_check.append(f"The text has further commands, which are left out: {', '.join(others[:5])}.")
    for name in command.unknown:
        recipe.to_check.append(f"The command holds {name}, which may stand for further flags.")
    is_kohyas = bool(_KOHYA_SCRIPT.fullmatch(script))
    if not is_kohyas and not re.match("train_(dreambooth|text_to_image|instruct_pix2pix)", script):
        is_kohyas = not command.flags.keys().isdisjoint(_ONLY_KOHYAS)
        common.family_named(script)  # refuses one for another kind of model
        recipe.to_check.append(f"method: {script or 'the script'} is not known, so it is guessed from the flags.")
        script = "" if is_kohyas else script
    (kohya if is_kohyas else diffusers_scripts).translate(recipe, script, _processes(recipe))
    owner = "kohya's" if is_kohyas else "diffusers'"
    return Imported.of(recipe, f"a command for {owner} {command.script or 'scripts'}")


def _launched(launcher: dict[str, Any], recipe: Translation) -> dict[str, Any]:
    """The number of processes, however the launcher was told."""
    cards = re.fullmatch(r"\d+(,\d+)*", str(launcher.get("gpu_ids")))
    count = launcher.get("num_processes") or launcher.get("nproc_per_node") or (cards and cards[0].count(",") + 1)
    if count in (None, "auto", "gpu") and (count or "multi_gpu" in launcher):
        recipe.to_check.append("batch_size: it is that of one GPU. Multiply it by as many as the recipe was made for.")
    return {} if count in (None, "auto", "gpu") else {"num_processes": count}


def _processes(recipe: Translation) -> int:
    return max(1, int(recipe.number("num_processes", 1)))
