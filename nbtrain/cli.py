"""The `nbtrain` command: its arguments, its output and its exit codes."""

from __future__ import annotations

import argparse
import json
import os
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from importlib.metadata import version
from typing import Any

import nbtrain
from nbtrain import commands
from nbtrain.commands import FAILED, MISTAKE, STOPPED, Result
from nbtrain.core import hosts
from nbtrain.core.full_disk import explaining_full_disk
from nbtrain.sharing.tutorials import TUTORIALS


def main(arguments: Sequence[str] | None = None) -> int:
    options, rest = _parser().parse_known_args(arguments)
    if rest and (not hasattr(options, "more") or any(word.startswith("-") for word in rest)):
        _parser().error(f"unrecognized arguments: {' '.join(rest)}")
    elif rest:  # argparse ends a list of job files at the first flag
        options.more += rest
    try:
        with redirect_stdout(sys.stderr), explaining_full_disk():
            result: Result = options.command(options)
    except (nbtrain.NbtrainError, OSError) as error:
        print(f"nbtrain: {error}", file=sys.stderr)
        if os.environ.get("NBTRAIN_DEBUG"):
            print(getattr(error, "details", ""), file=sys.stderr)
        return FAILED if isinstance(error, nbtrain.TrainingError) else MISTAKE
    except KeyboardInterrupt:
        print("nbtrain: stopped.", file=sys.stderr)
        return STOPPED
    if hosts.is_main_process():
        encoding = sys.stdout.encoding or "utf-8"
        text = json.dumps(result.data) if options.json else result.text.encode(encoding, "replace").decode(encoding)
        try:
            print(text, flush=True)
        except BrokenPipeError:  # as after `| head`; Python would try again as it ends
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        except OSError as error:  # it is redirected to a file on a full disk
            print(f"nbtrain: The result could not be written to standard output: {error.strerror}.", file=sys.stderr)
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return MISTAKE
    return result.code


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="nbtrain", description=nbtrain.__doc__)
    parser.add_argument("--version", action="version", version=version("nbtrain"))
    parser.add_argument("--json", action="store_true", help="print one JSON object, and progress on standard error")
    choices = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(function: Any, purpose: str, takes: str = "") -> argparse.ArgumentParser:
        sub = choices.add_parser(function.__name__.rstrip("_"), help=purpose, description=purpose)
        sub.set_defaults(command=function)
        sub.add_argument("--json", action="store_true", default=argparse.SUPPRESS, help="print one JSON object")
        if takes == "job":
            sub.add_argument("job", metavar="JOB.toml")
            sub.add_argument("--set", action="append", metavar="NAME=VALUE", help="overrule a setting; can be repeated")
        elif takes == "run":
            sub.add_argument("run", metavar="RUN", help="the job's output folder")
            sub.add_argument("--model", help="where the base model is, if it has moved")
            sub.add_argument("--device", choices=["cuda", "mps", "cpu"])
            sub.add_argument("--memory-limit", metavar="GIB", help="or auto; default: the job's")
        return sub

    command(commands.demo, "teach the practice model a subject, on any CPU").add_argument(
        "--output", default="nbtrain-demo", metavar="DIR"
    )
    command(commands.check, "decode the photos and captions, and show what the model will see", "job").add_argument(
        "--save", metavar="DIR"
    )
    command(commands.caption, "have a model caption the photos that have no caption of their own", "job")
    command(commands.plan, "choose the fastest settings that fit", "job").add_argument("--gpu", metavar="NAME_OR_GIB")
    train = command(commands.train, "train a job, or several in turn, or continue them", "job")
    train.add_argument("more", nargs="*", metavar="JOB.toml")
    train.add_argument(
        "--from-step", type=int, metavar="STEP", help="go on from this earlier checkpoint; later ones are set aside"
    )
    recipe = command(commands.import_, "turn another trainer's command, config or LoRA into a job")
    recipe.add_argument("source", nargs="+", metavar="SOURCE", help="a file, the text itself, or - for standard input")
    recipe.add_argument("--output", metavar="JOB.toml")
    sample = command(commands.sample, "draw pictures from a run, or from a LoRA file", "run")
    sample.add_argument("--lora", action="append", metavar="FILE[:STRENGTH]", help="stack another; can be repeated")
    sample.add_argument("--prompt", help="with --source, the default is the job's")
    sample.add_argument("--source", metavar="PICTURE", help="the picture to edit or restore, for a run with pairs")
    sample.add_argument("--source-guidance", type=float)
    sample.add_argument("--count", type=int, default=4)
    sample.add_argument("--seed", type=int, default=0)
    sample.add_argument("--base", action="store_true", help="use the model as it was before training")
    sample.add_argument("--turbo", action="store_true", help="draw on the family's distilled model, in a few steps")
    sample.add_argument("--negative-prompt")
    sample.add_argument("--size", metavar="WIDTHxHEIGHT")
    sample.add_argument("--steps", type=int, help="denoising steps")
    sample.add_argument("--guidance", type=float)
    sample.add_argument("--strength", type=float, default=1.0, help="scales a LoRA")
    command(commands.score, "rate the kept checkpoints, draw them side by side, and recommend one", "run")
    compare = command(commands.compare, "draw several runs from the same seeds, and score them")
    compare.add_argument("runs", nargs="+", metavar="RUN", help="or a project's folder, for all of its attempts")
    compare.add_argument("--prompt", action="append", help="can be repeated; default: the first run's")
    compare.add_argument("--count", type=int, default=2)
    compare.add_argument("--seed", type=int, default=0)
    compare.add_argument("--no-score", action="store_true")
    compare.add_argument("--output", default="compare.png", metavar="FILE")
    lora = command(commands.lora, "describe a LoRA file, or write a resized, merged or converted one")
    lora.add_argument("file", metavar="FILE")
    change = lora.add_mutually_exclusive_group()
    change.add_argument("--resize", type=int, metavar="RANK")
    change.add_argument("--merge", action="append", metavar="FILE[:STRENGTH]", help="can be repeated")
    change.add_argument("--layout", choices=["kohya", "diffusers", "peft"])
    lora.add_argument("--strength", type=float, default=1.0, help="of FILE, in a merge")
    lora.add_argument("--model", help="its base; default: its family's preset")
    lora.add_argument("--output", metavar="FILE", help="default: beside FILE")
    export = command(commands.export, "write a step's weights, or merge a LoRA into its base", "run")
    export.add_argument("--layout", choices=["lora", "folder", "single_file"])
    push = command(commands.push, "upload a run to the Hub, privately", "run")
    push.add_argument("repo_id", metavar="REPO_ID", nargs="?", help="owner/name; default: the job's hub_repo")
    push.add_argument("--public", action="store_true")
    push.add_argument("--overwrite", action="store_true", help="also replace files that nbtrain did not write")
    push.add_argument("--dry-run", action="store_true", help="list the files, and send nothing")
    for sub in (sample, export, push):
        sub.add_argument("--step", type=int, help="a kept checkpoint; default: the latest")
    notebook = command(commands.notebook, "write a tutorial that is ready to share: it installs nbtrain by itself")
    notebook.add_argument("name", metavar="NAME", help=", ".join(TUTORIALS))
    notebook.add_argument("--job", metavar="JOB.toml", help="the settings that its form starts with")
    notebook.add_argument("--output", metavar="FILE", help="default: NAME.ipynb")
    command(commands.doctor, "check this installation").add_argument(
        "--full", action="store_true", help="also train, resume and time real jobs, and write a report; takes minutes"
    )
    return parser
