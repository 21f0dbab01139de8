"""What each of the `nbtrain` command's words does: a thin shell over the package's functions."""

from __future__ import annotations

import argparse
import os
import re
import signal
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import nbtrain
from nbtrain.core import hosts, pictures
from nbtrain.core.families.catalog import turbo_of
from nbtrain.core.findings import Level, at_level, summarise
from nbtrain.core.text import clean_location, decode_text
from nbtrain.data.layouts.own_files import MADE_FOR
from nbtrain.recipes.documents import MOST_BYTES
from nbtrain.recipes.importing import import_recipe
from nbtrain.settings import jobfile
from nbtrain.sharing.notebook import write_notebook

FAILED, MISTAKE, STOPPED = 1, 2, 130


@dataclass(frozen=True)
class Result:
    text: str
    data: dict[str, Any]
    code: int = 0


def demo(options: argparse.Namespace) -> Result:
    run, sheet = nbtrain.demo(options.output)
    return Result(f"{run}\nLook at {sheet}", run.to_json() | {"sheet": str(sheet)})


def train(options: argparse.Namespace) -> Result:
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
    code = 0
    if is_cut_short:
        code = STOPPED
    elif runs.failures:
        are_mistakes = all(isinstance(error, nbtrain.UserError) for error in runs.failures.values())
        code = MISTAKE if are_mistakes else FAILED
    return Result(repr(runs), {"runs": runs.to_json()}, code)


def import_(options: argparse.Namespace) -> Result:
    sources = [_standard_input() if one == "-" else one for one in options.source]
    imported = import_recipe(*sources)
    lines, file = [imported.report()], options.output and Path(clean_location(options.output)).absolute()
    if file and any(file == Path(one).absolute() for one in options.source if len(one) < 4096):
        raise nbtrain.UserError(f"{file} is the recipe itself. Give another file as --output, such as job.toml.")
    if file and (kept := imported.save(file)):
        lines.append(f"What was in {file.name} is now in {kept.name}.")
    lines.append(f"Wrote {file}." if file else "Add --output JOB.toml to save it.")
    if options.json:
        print("\n".join(lines))
    return Result("\n".join(lines), imported.to_json() | {"output": file and str(file)})


def check(options: argparse.Namespace) -> Result:
    report = nbtrain.check(_job(options))
    saved = report.save(options.save) if options.save else [None] * len(report.photos)
    has_sources = options.save and report.reader.job.has_pairs
    sources = report.save(options.save, sources=True) if has_sources else [None] * len(report.photos)
    sheet = None
    if options.save:
        sheet = pictures.save_new(
            report.sheet(), Path(options.save).absolute() / "contact-sheet.png", {MADE_FOR: "check"}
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
            "source": photo.source_picture and photo.source_picture.file,
            "saved_source": source and str(source),
            "held_out": photo in report.held_out,
        }
        for photo, path, source in zip(report.photos, saved, sources, strict=True)
    ]
    data = {
        "images": images,
        "trigger": report.trigger,
        "findings": [finding.to_json() for finding in report.findings],
        "skipped": [{"file": file, "reason": reason} for file, reason in report.skipped],
        "warnings": [f"{file}: {remark}" for file, remark in report.warnings],
        "remarks": report.remarks(),
        "sheet": sheet and str(sheet),
    }
    for line in summarise(at_level(report.findings, Level.WARNING)) if options.json else []:
        print(line)
    return Result(f"{report!r}\n" + (f"Look at {sheet}" if sheet else "Add --save FOLDER to see the crops."), data)


def caption(options: argparse.Namespace) -> Result:
    captions = nbtrain.caption(_job(options))
    return Result(repr(captions), {"captions": captions})


def plan(options: argparse.Namespace) -> Result:
    plan = nbtrain.plan(_job(options), options.gpu)
    return Result(repr(plan), plan.to_json())


def sample(options: argparse.Namespace) -> Result:
    if options.prompt is None and not options.source:
        raise nbtrain.UserError("Say what to draw with --prompt, or for a run with pairs, give a --source.")
    names = ("base", "strength", "negative_prompt", "size", "steps", "guidance", "source", "source_guidance")
    given = {name: getattr(options, name) for name in names}
    given["loras"] = list(map(_with_strength, options.lora or []))
    drawn: nbtrain.Run | nbtrain.Lora
    if os.path.isfile(clean_location(options.run)) or options.run.endswith(".safetensors"):
        model = turbo_of(nbtrain.Lora(options.run, options.model).family) if options.turbo else options.model
        drawn = nbtrain.Lora(options.run, model, options.device, options.memory_limit)
    else:
        drawn, given["step"], given["turbo"] = _open(options), options.step, options.turbo
    paths = [str(path) for path in drawn.sample(options.prompt, options.count, options.seed, **given).paths]
    return Result("\n".join(paths), {"images": paths})


def compare(options: argparse.Namespace) -> Result:
    comparison = nbtrain.compare(options.runs, options.prompt, options.count, options.seed, score=not options.no_score)
    grid = pictures.save_new(comparison, Path(clean_location(options.output)).absolute(), {MADE_FOR: "compare"})
    return Result(f"{comparison!r}\nLook at {grid}", comparison.to_json() | {"grid": str(grid)})


def lora(options: argparse.Namespace) -> Result:
    lora = nbtrain.Lora(options.file, options.model)
    if options.merge:
        lora = lora.merge(list(map(_with_strength, options.merge)), options.output, strength=options.strength)
    elif options.resize is not None:
        lora = lora.resize(options.resize, options.output)
    elif options.layout:
        lora = lora.convert(options.layout, options.output)
    return Result(repr(lora), lora.to_json())


def export(options: argparse.Namespace) -> Result:
    path = str(_open(options).export(options.step, options.layout))
    return Result(path, {"weights": path})


def score(options: argparse.Namespace) -> Result:
    run = _open(options)
    scores = run.score()
    grid = pictures.save_new(run.compare(), run.path / "samples" / "compare.png", {MADE_FOR: "compare"})
    return Result(f"{scores!r}\nLook at {grid}", scores.to_json() | {"grid": str(grid)})


def push(options: argparse.Namespace) -> Result:
    pushed = _open(options).push(
        options.repo_id, options.public, step=options.step, dry_run=options.dry_run, overwrite=options.overwrite
    )
    return Result(pushed.describe(), {"url": pushed.url, "files": list(pushed.files)})


def notebook(options: argparse.Namespace) -> Result:
    shared = write_notebook(options.name, options.job, options.output)
    return Result(
        shared.describe(), {"notebook": str(shared.path), "git_url": shared.git_url, "left_out": list(shared.left_out)}
    )


def doctor(options: argparse.Namespace) -> Result:
    checkup = nbtrain.doctor(options.full)
    return Result(repr(checkup), checkup.to_json(), 0 if checkup.ok else FAILED)


def _standard_input() -> str:
    return decode_text(sys.stdin.buffer.read(MOST_BYTES + 1), "The standard input")


def _job(options: argparse.Namespace) -> nbtrain.Job:
    return nbtrain.Job.load(options.job, **_changes(options))


def _changes(options: argparse.Namespace) -> dict[str, Any]:
    return dict(map(jobfile.assignment, options.set or []))


def _with_strength(typed: str) -> tuple[str, float]:
    found = re.fullmatch(r"(.+):(-?\d*\.?\d+)", typed)
    return (found[1], float(found[2])) if found else (typed, 1.0)


def _open(options: argparse.Namespace) -> nbtrain.Run:
    return nbtrain.Run(options.run, options.model, options.device, options.memory_limit)
