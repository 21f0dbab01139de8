"""The `nbtrain` command: a thin shell over the package's functions."""

from __future__ import annotations

import argparse
import json
import os
import re
import signal
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import nbtrain
from nbtrain.core import hosts, jobfile, pictures
from nbtrain.core.text import clean_location, decode_text
from nbtrain.data.remarks import summed_up
from nbtrain.recipes.documents import MOST_BYTES
from nbtrain.recipes.importing import import_recipe
from nbtrain.sharing.notebook import write_notebook
from nbtrain.sharing.tutorials import TUTORIALS

FAILED, MISTAKE, STOPPED = 1, 2, 130


@dataclass(frozen=True)
class Result:
    text: str
    data: dict[str, Any]
    code: int = 0


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    try:
        with redirect_stdout(sys.stderr):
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
        print(json.dumps(result.data) if options.json else result.text.encode(encoding, "replace").decode(encoding))
    return result.code


def _demo(options: argparse.Namespace) -> Result:
    run, sheet = nbtrain.demo(options.output)
    return Result(f"{run}\nLook at {sheet}", run.to_json() | {"sheet": str(sheet)})


def _train(options: argparse.Namespace) -> Result:
    # A scheduler's request to end is answered like the stop button: with a save.
    before = signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    try:
        if options.more:
            return _train_all(options)
        run = nbtrain.train(_job(options), from_step=options.from_step)
    finally:
        signal.signal(signal.SIGTERM, before)
    return Result(repr(run), run.to_json(), 0 if run.finished or not hosts.is_main_process() else STOPPED)


def _train_all(options: argparse.Namespace) -> Result:
    if options.from_step is not None:
        raise nbtrain.UserError("--from-step is for one job. Train that one alone.")
    runs = nbtrain.train_all([options.job, *options.more], **_changes(options))
    is_cut_short = not {"stopped", "waiting"}.isdisjoint(runs.states)
    return Result(repr(runs), {"runs": runs.to_json()}, STOPPED if is_cut_short else FAILED if runs.failures else 0)


def _import(options: argparse.Namespace) -> Result:
    sources = [decode_text(sys.stdin.buffer.read(MOST_BYTES + 1))[0] if one == "-" else one for one in options.source]
    imported = import_recipe(*sources)
    lines, file = [imported.report()], options.output and Path(clean_location(options.output)).absolute()
    if file and (kept := imported.save(file)):
        lines.append(f"What was in {file.name} is now in {kept.name}.")
    lines.append(f"Wrote {file}." if file else "Add --output JOB.toml to save it.")
    if options.json:
        print("\n".join(lines))
    return Result("\n".join(lines), imported.to_json() | {"output": file and str(file)})


def _check(options: argparse.Namespace) -> Result:
    report = nbtrain.check(_job(options))
    saved = report.save(options.save) if options.save else [None] * len(report.photos)
    sheet = (
        pictures.save_new(report.sheet(), Path(options.save).absolute() / "contact-sheet.png") if options.save else None
    )
    images = [
        {
            "file": photo.file,
            "caption": photo.caption,
            "saved": path and str(path),
            "size": photo.bucket,
            "repeats": photo.repeats,
            "other_captions": photo.other_captions,
            "written_by": photo.written_by,
            "mask": photo.mask and str(Path(photo.mask.source, photo.mask.file)),
        }
        for photo, path in zip(report.photos, saved, strict=True)
    ]
    data = {
        "images": images,
        "skipped": [{"file": file, "reason": reason} for file, reason in report.skipped],
        "warnings": [f"{file}: {remark}" for file, remark in report.warnings],
        "remarks": report.remarks(),
        "sheet": sheet and str(sheet),
    }
    for line in summed_up(report.warnings) if options.json else []:
        print(line)
    return Result(f"{report!r}\n" + (f"Look at {sheet}" if sheet else "Add --save FOLDER to see the crops."), data)


def _caption(options: argparse.Namespace) -> Result:
    captions = nbtrain.caption(_job(options))
    return Result(repr(captions), {"captions": captions})


def _plan(options: argparse.Namespace) -> Result:
    plan = nbtrain.plan(_job(options), options.gpu)
    return Result(repr(plan), plan.to_json())


def _sample(options: argparse.Namespace) -> Result:
    given = {
        name: getattr(options, name) for name in ("base", "strength", "negative_prompt", "size", "steps", "guidance")
    }
    given["loras"] = list(map(_with_strength, options.lora or []))
    drawn: nbtrain.Run | nbtrain.Lora
    if os.path.isfile(clean_location(options.run)) or options.run.endswith(".safetensors"):
        drawn = nbtrain.Lora(options.run, options.model, options.device, options.memory_limit)
    else:
        drawn, given["step"] = _open(options), options.step
    paths = [str(path) for path in drawn.sample(options.prompt, options.count, options.seed, **given).paths]
    return Result("\n".join(paths), {"images": paths})


def _compare(options: argparse.Namespace) -> Result:
    comparison = nbtrain.compare(options.runs, options.prompt, options.count, options.seed, score=not options.no_score)
    grid = pictures.save_new(comparison, Path(clean_location(options.output)).absolute())
    return Result(f"{comparison!r}\nLook at {grid}", comparison.to_json() | {"grid": str(grid)})


def _lora(options: argparse.Namespace) -> Result:
    lora = nbtrain.Lora(options.file, options.model)
    if options.merge:
        lora = lora.merge(list(map(_with_strength, options.merge)), options.output, strength=options.strength)
    elif options.resize is not None:
        lora = lora.resize(options.resize, options.output)
    elif options.layout:
        lora = lora.convert(options.layout, options.output)
    return Result(repr(lora), lora.to_json())


def _export(options: argparse.Namespace) -> Result:
    path = str(_open(options).export(options.step, options.layout))
    return Result(path, {"weights": path})


def _score(options: argparse.Namespace) -> Result:
    run = _open(options)
    scores, grid = run.score(), pictures.save_new(run.compare(), run.path / "samples" / "compare.png")
    return Result(f"{scores!r}\nLook at {grid}", scores.to_json() | {"grid": str(grid)})


def _push(options: argparse.Namespace) -> Result:
    pushed = _open(options).push(options.repo_id, options.public, step=options.step, dry_run=options.dry_run)
    return Result(pushed.describe(), {"url": pushed.url, "files": list(pushed.files)})


def _notebook(options: argparse.Namespace) -> Result:
    shared = write_notebook(options.name, options.job, options.output)
    return Result(
        shared.describe(), {"notebook": str(shared.path), "git_url": shared.git_url, "left_out": list(shared.left_out)}
    )


def _doctor(options: argparse.Namespace) -> Result:
    checkup = nbtrain.doctor(options.full)
    return Result(repr(checkup), checkup.to_json(), 0 if checkup.ok else FAILED)


def _job(options: argparse.Namespace) -> nbtrain.Job:
    return nbtrain.Job.load(options.job, **_changes(options))


def _changes(options: argparse.Namespace) -> dict[str, Any]:
    return dict(map(jobfile.assignment, options.set or []))


def _with_strength(typed: str) -> tuple[str, float]:
    found = re.fullmatch(r"(.+):(-?\d*\.?\d+)", typed)
    return (found[1], float(found[2])) if found else (typed, 1.0)


def _open(options: argparse.Namespace) -> nbtrain.Run:
    return nbtrain.Run(options.run, options.model, options.device, options.memory_limit)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="nbtrain", description=nbtrain.__doc__)
    parser.add_argument("--version", action="version", version=version("nbtrain"))
    parser.add_argument("--json", action="store_true", help="print one JSON object, and progress on standard error")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(function: Any, purpose: str, takes: str = "") -> argparse.ArgumentParser:
        sub = commands.add_parser(function.__name__.lstrip("_"), help=purpose, description=purpose)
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

    command(_demo, "teach the practice model a subject, on any CPU").add_argument(
        "--output", default="nbtrain-demo", metavar="DIR"
    )
    command(_check, "decode the photos and captions, and show what the model will see", "job").add_argument(
        "--save", metavar="DIR"
    )
    command(_caption, "have a model caption the photos that have no caption of their own", "job")
    command(_plan, "choose the fastest settings that fit", "job").add_argument("--gpu", metavar="NAME_OR_GIB")
    train = command(_train, "train a job, or several in turn, or continue them", "job")
    train.add_argument("more", nargs="*", metavar="JOB.toml")
    train.add_argument(
        "--from-step", type=int, metavar="STEP", help="go on from this earlier checkpoint; later ones are set aside"
    )
    recipe = command(_import, "turn another trainer's command, config or LoRA into a job")
    recipe.add_argument("source", nargs="+", metavar="SOURCE", help="a file, the text itself, or - for standard input")
    recipe.add_argument("--output", metavar="JOB.toml")
    sample = command(_sample, "draw pictures from a run, or from a LoRA file", "run")
    sample.add_argument("--lora", action="append", metavar="FILE[:STRENGTH]", help="stack another; can be repeated")
    sample.add_argument("--prompt", required=True)
    sample.add_argument("--count", type=int, default=4)
    sample.add_argument("--seed", type=int, default=0)
    sample.add_argument("--base", action="store_true", help="use the model as it was before training")
    sample.add_argument("--negative-prompt")
    sample.add_argument("--size", metavar="WIDTHxHEIGHT")
    sample.add_argument("--steps", type=int, help="denoising steps")
    sample.add_argument("--guidance", type=float)
    sample.add_argument("--strength", type=float, default=1.0, help="scales a LoRA")
    command(_score, "rate the kept checkpoints, draw them side by side, and recommend one", "run")
    compare = command(_compare, "draw several runs from the same seeds, and score them")
    compare.add_argument("runs", nargs="+", metavar="RUN", help="or a project's folder, for all of its attempts")
    compare.add_argument("--prompt", action="append", help="can be repeated; default: the first run's")
    compare.add_argument("--count", type=int, default=2)
    compare.add_argument("--seed", type=int, default=0)
    compare.add_argument("--no-score", action="store_true")
    compare.add_argument("--output", default="compare.png", metavar="FILE")
    lora = command(_lora, "describe a LoRA file, or write a resized, merged or converted one")
    lora.add_argument("file", metavar="FILE")
    change = lora.add_mutually_exclusive_group()
    change.add_argument("--resize", type=int, metavar="RANK")
    change.add_argument("--merge", action="append", metavar="FILE[:STRENGTH]", help="can be repeated")
    change.add_argument("--layout", choices=["kohya", "diffusers", "peft"])
    lora.add_argument("--strength", type=float, default=1.0, help="of FILE, in a merge")
    lora.add_argument("--model", help="its base; default: its family's preset")
    lora.add_argument("--output", metavar="FILE", help="default: beside FILE")
    export = command(_export, "write a step's weights, or merge a LoRA into its base", "run")
    export.add_argument("--layout", choices=["lora", "folder", "single_file"])
    push = command(_push, "upload a run to the Hub, privately", "run")
    push.add_argument("repo_id", metavar="REPO_ID", nargs="?", help="owner/name; default: the job's hub_repo")
    push.add_argument("--public", action="store_true")
    push.add_argument("--dry-run", action="store_true", help="list the files, and send nothing")
    for sub in (sample, export, push):
        sub.add_argument("--step", type=int, help="a kept checkpoint; default: the latest")
    notebook = command(_notebook, "write a tutorial that is ready to share: it installs nbtrain by itself")
    notebook.add_argument("name", metavar="NAME", help=", ".join(TUTORIALS))
    notebook.add_argument("--job", metavar="JOB.toml", help="the settings that its form starts with")
    notebook.add_argument("--output", metavar="FILE", help="default: NAME.ipynb")
    command(_doctor, "check this installation").add_argument(
        "--full", action="store_true", help="also train, resume and time real jobs, and write a report; takes minutes"
    )
    return parser
