"""The `nbtrain` command: its arguments, its output and its exit codes."""

from __future__ import annotations

import argparse
import json
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from typing import TypeAlias

import nbtrain
from nbtrain import commands
from nbtrain.commands import FAILED, MISTAKE, STOPPED, Result
from nbtrain.core import hosts
from nbtrain.core.full_disk import explaining_full_disk
from nbtrain.settings.samplers import SAMPLERS
from nbtrain.sharing.tutorials import TUTORIALS

_Subcommands: TypeAlias = "argparse._SubParsersAction[argparse.ArgumentParser]"

_STEP_HELP = "the step of a kept checkpoint (default: the latest)"
_SEED_HELP = "the first image's seed; each further image takes the next one (default: %(default)s)"


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the `nbtrain` command with `arguments`, or else with `sys.argv`, and return its exit code."""
    options = _parse(arguments)
    try:
        # Standard output is kept for the result, so that a program can read it.
        with redirect_stdout(sys.stderr), explaining_full_disk():
            result: Result = options.command(options)
    except (nbtrain.NbtrainError, OSError) as error:
        print(f"nbtrain: {error}", file=sys.stderr)
        if os.environ.get("NBTRAIN_DEBUG"):
            print(getattr(error, "details", ""), file=sys.stderr)
        if isinstance(error, nbtrain.TrainingError):
            return FAILED
        return MISTAKE
    except KeyboardInterrupt:
        print("nbtrain: stopped.", file=sys.stderr)
        return STOPPED

    if not hosts.is_main_process():
        return result.code
    if options.json:
        text = json.dumps(result.data)
    else:
        # A caption or a file name may have characters that the terminal's encoding lacks.
        encoding = sys.stdout.encoding or "utf-8"
        text = result.text.encode(encoding, "replace").decode(encoding)
    try:
        print(text, flush=True)
    except BrokenPipeError:  # the reader has gone, as after `| head`
        _discard_standard_output()
    except OSError as error:  # the output is redirected to a file on a full disk
        print(f"nbtrain: The result could not be written to standard output: {error.strerror}.", file=sys.stderr)
        _discard_standard_output()
        return MISTAKE
    return result.code


def _discard_standard_output() -> None:
    """Send standard output to the null device, or Python would try the failed write again as it exits."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = _parser()
    options, leftovers = parser.parse_known_args(arguments)
    if leftovers:
        # argparse ends a list at the first flag, so `train a.toml --json b.toml` leaves b.toml over.
        takes_more_jobs = hasattr(options, "more")
        has_unknown_flag = any(word.startswith("-") for word in leftovers)
        if has_unknown_flag or not takes_more_jobs:
            parser.error(f"unrecognized arguments: {' '.join(leftovers)}")
        options.more += leftovers
    return options


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="nbtrain", description=nbtrain.__doc__, epilog="Run `nbtrain COMMAND --help` for a command's options."
    )
    parser.add_argument("--version", action="version", version=nbtrain.__version__)
    parser.add_argument("--json", action="store_true", help="print the result as one JSON object")
    subcommands = parser.add_subparsers(required=True, metavar="COMMAND")
    _add_demo(subcommands)
    _add_check(subcommands)
    _add_audit(subcommands)
    _add_caption(subcommands)
    _add_plan(subcommands)
    _add_train(subcommands)
    _add_import(subcommands)
    _add_sample(subcommands)
    _add_score(subcommands)
    _add_compare(subcommands)
    _add_lora(subcommands)
    _add_export(subcommands)
    _add_push(subcommands)
    _add_clean(subcommands)
    _add_notebook(subcommands)
    _add_doctor(subcommands)
    return parser


def _add_command(
    subcommands: _Subcommands, name: str, function: Callable[[argparse.Namespace], Result], purpose: str
) -> argparse.ArgumentParser:
    """Add the subcommand `name`, which runs `function`, and return its parser."""
    parser = subcommands.add_parser(name, help=purpose, description=purpose)
    parser.set_defaults(command=function)
    # Without SUPPRESS, this flag's default would undo a --json that came before the subcommand.
    parser.add_argument(
        "--json", action="store_true", default=argparse.SUPPRESS, help="print the result as one JSON object"
    )
    return parser


def _add_job_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("job", metavar="JOB.toml", help="the job file")
    parser.add_argument(
        "--set", action="append", metavar="NAME=VALUE", help="override a setting, as in rank=16; can be repeated"
    )


def _add_run_arguments(parser: argparse.ArgumentParser, run_help: str = "the job's output folder") -> None:
    parser.add_argument("run", metavar="RUN", help=run_help)
    parser.add_argument("--model", help="where the base model is, if it has moved")
    parser.add_argument("--device", choices=["cuda", "mps", "cpu"], help="the device to run the model on")
    parser.add_argument(
        "--memory-limit", metavar="GIB", help="the most memory that tensors may take, or auto (default: the job's)"
    )


def _add_demo(subcommands: _Subcommands) -> None:
    parser = _add_command(subcommands, "demo", commands.demo, "teach the practice model a subject, on any CPU")
    parser.add_argument(
        "--output", default="nbtrain-demo", metavar="DIR", help="the folder to write to (default: %(default)s)"
    )


def _add_check(subcommands: _Subcommands) -> None:
    purpose = "read the photos and captions, and show what the model will see"
    parser = _add_command(subcommands, "check", commands.check, purpose)
    _add_job_arguments(parser)
    parser.add_argument("--save", metavar="DIR", help="write the cropped photos and a contact sheet to this folder")


def _add_audit(subcommands: _Subcommands) -> None:
    purpose = "find blurry, dark, repeated or unrelated photos, and say what to do about each"
    _add_job_arguments(_add_command(subcommands, "audit", commands.audit, purpose))


def _add_caption(subcommands: _Subcommands) -> None:
    purpose = "have a model caption the photos that have no caption of their own"
    parser = _add_command(subcommands, "caption", commands.caption, purpose)
    _add_job_arguments(parser)


def _add_plan(subcommands: _Subcommands) -> None:
    parser = _add_command(subcommands, "plan", commands.plan, "show the fastest settings that fit a GPU")
    _add_job_arguments(parser)
    parser.add_argument(
        "--gpu",
        metavar="NAME_OR_GIB",
        help="a card's name, such as T4, or its memory in GiB (default: this machine's GPU, or a T4 if it has none)",
    )


def _add_train(subcommands: _Subcommands) -> None:
    parser = _add_command(subcommands, "train", commands.train, "train a job, or several in turn, or continue them")
    _add_job_arguments(parser)
    parser.add_argument("more", nargs="*", metavar="JOB.toml", help="further job files, to train after the first")
    parser.add_argument(
        "--from-step", type=int, metavar="STEP", help="continue from this earlier checkpoint; later ones are set aside"
    )


def _add_import(subcommands: _Subcommands) -> None:
    purpose = "turn another trainer's command, config or LoRA into a job"
    parser = _add_command(subcommands, "import", commands.import_, purpose)
    parser.add_argument("source", nargs="+", metavar="SOURCE", help="a file, the text itself, or - for standard input")
    parser.add_argument("--output", metavar="JOB.toml", help="the job file to write (default: only print the report)")


def _add_sample(subcommands: _Subcommands) -> None:
    parser = _add_command(subcommands, "sample", commands.sample, "generate images from a run, or from a LoRA file")
    _add_run_arguments(parser, run_help="the job's output folder, or a LoRA file")
    parser.add_argument("--prompt", help="what to generate; required, except with --source, which has the job's")
    parser.add_argument("--negative-prompt", help="what the images should not show")
    parser.add_argument("--count", type=int, default=4, help="the number of images (default: %(default)s)")
    parser.add_argument("--seed", type=int, default=0, help=_SEED_HELP)
    parser.add_argument(
        "--size", metavar="WIDTHxHEIGHT", help="in pixels, as in 512x768 or 512 (default: the training resolution)"
    )
    parser.add_argument("--steps", type=int, help="the number of denoising steps (default: the job's sample_steps)")
    parser.add_argument("--guidance", type=float, help="how closely to follow the prompt (default: the job's)")
    parser.add_argument("--sampler", help=f"one of {', '.join(SAMPLERS)} (default: the job's)")
    parser.add_argument("--image", metavar="PICTURE", help="a picture to redraw, for picture to picture")
    parser.add_argument("--hires", type=float, metavar="FACTOR", help="enlarge by this factor in a second pass")
    parser.add_argument("--denoise", type=float, help="how much --image and --hires redraw, up to 1 (default: 0.5)")
    parser.add_argument("--step", type=int, help=_STEP_HELP)
    parser.add_argument("--strength", type=float, default=1.0, help="scale the LoRA's effect (default: %(default)s)")
    parser.add_argument(
        "--lora", action="append", metavar="FILE[:STRENGTH]", help="also apply this LoRA; can be repeated"
    )
    parser.add_argument("--base", action="store_true", help="use the model as it was before training")
    parser.add_argument("--turbo", action="store_true", help="use the family's distilled model, which needs few steps")
    parser.add_argument(
        "--source", action="append", metavar="PICTURE", help="the picture to edit or restore; repeat it for several"
    )
    parser.add_argument(
        "--source-guidance", type=float, help="how closely to follow --source, for SD1.x (default: the job's)"
    )


def _add_score(subcommands: _Subcommands) -> None:
    purpose = "score the kept checkpoints, show their samples, and say how the run went and what to do next"
    parser = _add_command(subcommands, "score", commands.score, purpose)
    _add_run_arguments(parser)
    parser.add_argument(
        "--thorough", action="store_true", help="score every kept step, even if that takes over a fifth of the training"
    )
    parser.add_argument(
        "--strengths", type=float, nargs="+", metavar="S", help="save a grid of the steps by these LoRA strengths"
    )


def _add_compare(subcommands: _Subcommands) -> None:
    purpose = "sample several runs from the same seeds, and score them"
    parser = _add_command(subcommands, "compare", commands.compare, purpose)
    parser.add_argument(
        "runs", nargs="+", metavar="RUN", help="a job's output folder, or a project's folder for all of its attempts"
    )
    parser.add_argument(
        "--prompt", action="append", help="what to generate; can be repeated (default: the first run's prompts)"
    )
    parser.add_argument(
        "--count", type=int, default=2, help="the number of images for each run and prompt (default: %(default)s)"
    )
    parser.add_argument("--seed", type=int, default=0, help=_SEED_HELP)
    parser.add_argument("--no-score", action="store_true", help="only make the grid, which is quicker")
    parser.add_argument(
        "--output", default="compare.png", metavar="FILE", help="where to save the grid (default: %(default)s)"
    )


def _add_lora(subcommands: _Subcommands) -> None:
    purpose = "describe a LoRA file, or write a resized, merged or converted copy"
    parser = _add_command(subcommands, "lora", commands.lora, purpose)
    parser.add_argument("file", metavar="FILE", help="a LoRA's .safetensors file, or its peft folder")
    change = parser.add_mutually_exclusive_group()
    change.add_argument("--resize", type=int, metavar="RANK", help="write a copy of at most this rank")
    change.add_argument(
        "--merge", action="append", metavar="FILE[:STRENGTH]", help="merge this LoRA into a copy; can be repeated"
    )
    change.add_argument("--layout", choices=["kohya", "diffusers", "peft"], help="write a copy in this layout")
    parser.add_argument(
        "--strength", type=float, default=1.0, help="the strength of FILE in a merge (default: %(default)s)"
    )
    parser.add_argument("--model", help="the LoRA's base model (default: the preset of its family)")
    parser.add_argument("--output", metavar="FILE", help="where to write the copy (default: beside the original)")


def _add_export(subcommands: _Subcommands) -> None:
    purpose = "write a step's weights, or merge a LoRA into its base model"
    parser = _add_command(subcommands, "export", commands.export, purpose)
    _add_run_arguments(parser)
    parser.add_argument(
        "--layout",
        choices=["lora", "folder", "single_file"],
        help="a LoRA file, or a whole model as a diffusers folder or as one file "
        "(default: lora, or folder for a full fine-tune)",
    )
    parser.add_argument("--step", type=int, help=_STEP_HELP)
    parser.add_argument("--civitai", action="store_true", help="write a folder and a zip to upload to Civitai")
    kit = parser.add_argument_group("with --civitai", "These words are remembered for the next export.")
    kit.add_argument("--title", help="the LoRA's title, which also names its file (default: the run's name)")
    kit.add_argument("--author", help="your name, as others should see it")
    kit.add_argument("--description", help="your own words, which come before the trigger word and the settings")
    kit.add_argument("--licence", "--license", help="the LoRA's licence (default: the base model's)")
    parser.add_argument("--gallery", nargs="*", metavar="PICTURE", help="with --civitai, the samples to take")


def _add_clean(subcommands: _Subcommands) -> None:
    purpose = "show what a run and the caches take on the disk, and free what can be made again"
    parser = _add_command(subcommands, "clean", commands.clean, purpose)
    parser.add_argument(
        "run", metavar="RUN", nargs="?", help="a run's or a project's folder (default: only the caches)"
    )
    parser.add_argument("--dry-run", action="store_true", help="show the sizes, and delete nothing")


def _add_push(subcommands: _Subcommands) -> None:
    parser = _add_command(subcommands, "push", commands.push, "upload a run to the Hugging Face Hub, privately")
    _add_run_arguments(parser)
    parser.add_argument(
        "repo_id", metavar="REPO_ID", nargs="?", help="the repo, as owner/name (default: the job's hub_repo)"
    )
    parser.add_argument("--public", action="store_true", help="make the repo public, with its whole history")
    parser.add_argument("--overwrite", action="store_true", help="also replace files that nbtrain did not write")
    parser.add_argument("--dry-run", action="store_true", help="list the files, and upload nothing")
    parser.add_argument("--step", type=int, help=_STEP_HELP)


def _add_notebook(subcommands: _Subcommands) -> None:
    purpose = "write a tutorial notebook that installs nbtrain by itself"
    parser = _add_command(subcommands, "notebook", commands.notebook, purpose)
    parser.add_argument("name", metavar="NAME", help=f"the tutorial: one of {', '.join(TUTORIALS)}")
    parser.add_argument("--job", metavar="JOB.toml", help="the settings that the notebook's form starts with")
    parser.add_argument("--output", metavar="FILE", help="the notebook to write (default: NAME.ipynb)")


def _add_doctor(subcommands: _Subcommands) -> None:
    parser = _add_command(subcommands, "doctor", commands.doctor, "check this installation")
    parser.add_argument(
        "--full", action="store_true", help="also train, resume and time real jobs, and write a report; takes minutes"
    )
