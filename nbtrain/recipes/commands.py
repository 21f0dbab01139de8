"""Find the training command in text from a notebook, a shell script, a batch file or PowerShell."""

from __future__ import annotations

import itertools
import posixpath
import re
from dataclasses import dataclass, field
from typing import Any

from nbtrain.recipes.shell import logical_lines, statements
from nbtrain.recipes.variables import Unknown, Variables
from nbtrain.settings.other_names import OTHER_NAMES

# Python's `os.environ["A"] = ...`, `a = ...` or `a=f"..."`. A shell's `a=b` does not match.
_PYTHON_ASSIGNMENT = re.compile(r"""(?:os\.environ\[["'](\w+)["']\]\s*+=|(\w+)\s++=|(\w+)=(?=\s|[fr]["']))(?!=)(.+)""")
# A batch file's `set A=b c` or a notebook's `%env A=b c`, whose value is the rest of the line.
_LINE_ASSIGNMENT = re.compile(r"""(?i)(?:set\s++"?(\w+)=|%(?:set_)?env\s++(\w+)[=\s])(.*)""")
# `$Env:A = "b"` or `$a = "b"`.
_POWERSHELL_ASSIGNMENT = re.compile(r"(?i)\$(?:env:)?(\w+)\s*+=(.*)")
# One word such as `A=b`.
_SHELL_ASSIGNMENT = re.compile(r"(?s)(\w+)=(.*)")
# The start of a call, such as `os.path.join(`.
_PYTHON_CALL = re.compile(r"[\w.]+\(")
# `--rank`, or `--rank=4`.
_FLAG = re.compile(r"(?s)--?(?P<name>[A-Za-z][\w-]*+)(?:=(?P<value>.*))?")
_TRAINING_FLAGS = {"learning_rate", "unet_lr", "max_train_steps", "max_train_epochs", "instance_prompt"}
_CONFIG_SUFFIXES = (".yaml", ".yml", ".json", ".toml")
CONFIG_RUNNERS = ("run.py", "train.py")
"""The scripts of ai-toolkit, OneTrainer and diffusion-pipe, which take nothing but a config."""


@dataclass
class Command:
    """A command that starts a training script, with its variables filled in."""

    script: str
    """The script's file name, or "" if the text has only flags."""
    flags: dict[str, Any]
    launcher: dict[str, Any] = field(default_factory=dict)
    """The flags of `accelerate launch`."""
    unknown: list[str] = field(default_factory=list)
    """Variables that stand for whole flags, and are not set."""
    folder: str = ""
    """Where `cd` has led before it."""


def find_commands(text: str) -> list[Command]:
    """Return the training commands in `text`, in order, using the variables that the text sets before each."""
    variables = Variables()
    commands = []
    for line in logical_lines(text):
        if match := _PYTHON_ASSIGNMENT.fullmatch(line):
            name = match[1] or match[2] or match[3]
            variables[name] = variables.of_python(match[4])
        elif match := _LINE_ASSIGNMENT.fullmatch(line):
            name = match[1] or match[2]
            variables[name] = variables.expand(match[3].strip().strip("\"'"), in_notebook=False)
        elif match := _POWERSHELL_ASSIGNMENT.fullmatch(line):
            words = next(statements(match[2], variables), [])
            if len(words) == 1:
                variables[match[1]] = words[0]
            else:
                variables[match[1]] = Unknown("PowerShell code")
        else:
            for words in statements(line, variables):
                _update_variables(words, variables)
                if command := _training_command(words, variables):
                    commands.append(command)
    return commands


def flags_of(words: list[str]) -> dict[str, Any]:
    """Return the flags among `words`, by name.

    A flag without a value is True, and one with several has a list. If a flag is repeated, the last one counts.
    """
    values: dict[str, list[str]] = {}
    current: list[str] = []
    for word in words:
        flag = _FLAG.fullmatch(word)
        if flag and (word.startswith("--") or flag["name"] in OTHER_NAMES):
            current = []
            values[_whole_name(flag["name"])] = current
            if flag["value"] is None:
                continue
            if isinstance(word, Unknown):
                current.append(Unknown(flag["value"]))
            else:
                current.append(flag["value"])
        elif not isinstance(word, Unknown) or not current:
            current.append(word)

    flags: dict[str, Any] = {}
    for name, given in values.items():
        if not given:
            flags[name] = True
        elif len(given) == 1:
            flags[name] = given[0]
        else:
            flags[name] = given
    return flags


def _stray_unknowns(words: list[str]) -> list[str]:
    """Return the unknown words that are neither a flag nor a flag's value, and so may stand for further flags."""
    stray: list[str] = []
    for before, word in itertools.pairwise(["", *words]):
        is_a_value = before.startswith("-") and "=" not in before
        if isinstance(word, Unknown) and not word.startswith("-") and not is_a_value:
            stray.append(word)
    return stray


def _update_variables(words: list[str], variables: Variables) -> None:
    """Apply the assignments at the start of a statement, and follow a `cd`."""
    if not words:
        return
    is_exported = words[0] == "export"
    assignments = words[1:] if is_exported else words
    for word in assignments:
        assignment = _SHELL_ASSIGNMENT.fullmatch(word)
        if not assignment:
            break
        name, value = assignment.groups()
        if isinstance(word, Unknown):
            variables[name] = Unknown(value)
        elif not is_exported and (value in variables or _PYTHON_CALL.match(value)):
            variables[name] = variables.of_python(value)  # Python that was written without spaces
        else:
            variables[name] = value
    if words[0] in ("cd", "%cd") and len(words) > 1 and not isinstance(words[-1], Unknown):
        variables["PWD"] = posixpath.join(str(variables["PWD"]), words[-1])[:4096]


def _training_command(words: list[str], variables: Variables) -> Command | None:
    """Return a statement as a command, or None if it does not look like training."""
    script = ""
    launcher: list[str] = []
    arguments = words
    for index, word in enumerate(words):
        if word.endswith(".py") and not word.endswith("=.py") and not word.startswith("-"):
            script = word.replace("\\", "/").rpartition("/")[2]
            launcher = words[:index]
            arguments = words[index + 1 :]
            break
    flags = flags_of(arguments)
    has_settings = not flags.keys().isdisjoint(OTHER_NAMES) or (script and flags.keys() & {"config_file", "dit"})
    is_training = "train" in script or "tune" in script or flags.keys() & _TRAINING_FLAGS
    configs = [word.rpartition("=")[2] for word in arguments if word.endswith(_CONFIG_SUFFIXES)]
    if script in CONFIG_RUNNERS and configs and not has_settings:
        flags = {"config_file": configs[0]}
    elif not (has_settings and (is_training or "inversion" in script)):
        return None
    command = Command(script, flags, flags_of(launcher), _stray_unknowns(arguments))
    if variables["PWD"] != ".":
        command.folder = str(variables["PWD"])
    return command


def _whole_name(typed: str) -> str:
    """Return a flag's full name. As in argparse, a long enough start stands for the one name that it begins."""
    name = typed.replace("-", "_")
    longer = [known for known in OTHER_NAMES if known.startswith(name)]
    if len(longer) == 1 and len(name) > 8:
        return longer[0]
    return name
