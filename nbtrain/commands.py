"""The subcommands of `nbtrain`. Each calls the package's public functions, and returns text, JSON and an exit code."""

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
from nbtrain.data.photos import Photo
from nbtrain.kernel.judges.strengths import require_strengths
from nbtrain.recipes.documents import MOST_BYTES
from nbtrain.recipes.importing import import_recipe
from nbtrain.settings import jobfile
from nbtrain.sharing.notebook import write_notebook

# Exit codes.
SUCCESS = 0
FAILED = 1
MISTAKE = 2
STOPPED = 130

_SAMPLE_SETTINGS = (
    *("base", "strength", "negative_prompt", "size", "steps", "guidance", "sampler"),
    *("source", "source_guidance", "image", "hires", "denoise"),
)
# A LoRA file and its strength, such as "style.safetensors:0.5".
_FILE_WITH_STRENGTH = re.compile(r"(?P<file>.+):(?P<strength>-?\d*\.?\d+)")
# An argument of `import` that is this long is a recipe's text, and cannot be a path.
_PATH_LENGTH_LIMIT = 4096


@dataclass(frozen=True)
class Result:
    """What a subcommand reports: `text` for people, `data` for `--json`, and the exit code."""

    text: str
    data: dict[str, Any]
    code: int = SUCCESS


def demo(options: argparse.Namespace) -> Result:
    """Train the demo, and report where its sheet of samples is."""
    run, sheet = nbtrain.demo(options.output)
    return Result(f"{run}\nLook at {sheet}", run.to_json() | {"sheet": str(sheet)})


def train(options: argparse.Namespace) -> Result:
    """Train one job file, or several in turn."""
    # A scheduler such as SLURM ends a job with SIGTERM. Treat that like Ctrl+C, which saves a checkpoint.
    earlier_handler = signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    try:
        if options.more:
            return _train_all(options)
        run = nbtrain.train(_load_job(options), from_step=options.from_step)
    finally:
        signal.signal(signal.SIGTERM, earlier_handler)
    code = SUCCESS
    if not run.finished and hosts.is_main_process():
        code = STOPPED
    return Result(repr(run), run.to_json(), code)


def _train_all(options: argparse.Namespace) -> Result:
    if options.from_step is not None:
        raise nbtrain.UserError("--from-step is for one job. Train that one alone.")
    runs = nbtrain.train_all([options.job, *options.more], **_overrides(options))
    if "stopped" in runs.states or "waiting" in runs.states:
        code = STOPPED
    elif not runs.failures:
        code = SUCCESS
    elif all(isinstance(error, nbtrain.UserError) for error in runs.failures.values()):
        code = MISTAKE
    else:
        code = FAILED
    return Result(repr(runs), {"runs": runs.to_json()}, code)


def import_(options: argparse.Namespace) -> Result:
    """Translate another trainer's recipe into a job, and save it if `--output` is given."""
    sources = []
    for source in options.source:
        if source == "-":
            source = decode_text(sys.stdin.buffer.read(MOST_BYTES + 1), "The standard input")
        sources.append(source)
    imported = import_recipe(*sources)

    lines = [imported.report()]
    output = options.output
    if output:
        file = Path(clean_location(output)).absolute()
        source_files = [Path(source).absolute() for source in options.source if len(source) < _PATH_LENGTH_LIMIT]
        if file in source_files:
            raise nbtrain.UserError(f"{file} is the recipe itself. Give another file as --output, such as job.toml.")
        backup = imported.save(file)
        if backup:
            lines.append(f"What was in {file.name} is now in {backup.name}.")
        lines.append(f"Wrote {file}.")
        output = str(file)
    else:
        lines.append("Add --output JOB.toml to save it.")

    text = "\n".join(lines)
    if options.json:
        print(text)  # `main` sends this to standard error
    return Result(text, imported.to_json() | {"output": output})


def check(options: argparse.Namespace) -> Result:
    """Check a job's photos and captions, and with `--save` write the crops and a contact sheet."""
    report = nbtrain.check(_load_job(options))
    images = [_describe_photo(photo, is_held_out=photo in report.held_out) for photo in report.photos]
    sheet = None
    hint = "Add --save FOLDER to see the crops."
    if options.save:
        for image, path in zip(images, report.save(options.save), strict=True):
            image["saved"] = str(path)
        if report.reader.job.objective.takes_source:
            for image, path in zip(images, report.save(options.save, sources=True), strict=True):
                image["saved_source"] = str(path)
        sheet_path = Path(options.save).absolute() / "contact-sheet.png"
        sheet = str(pictures.save_new(report.sheet(), sheet_path, {MADE_FOR: "check"}))
        hint = f"Look at {sheet}"

    data = {
        "images": images,
        "trigger": report.trigger,
        "findings": [finding.to_json() for finding in report.findings],
        "skipped": [{"file": file, "reason": reason} for file, reason in report.skipped],
        "warnings": [f"{file}: {warning}" for file, warning in report.warnings],
        "remarks": report.remarks(),
        "sheet": sheet,
    }
    if options.json:
        for line in summarise(at_level(report.findings, Level.WARNING)):
            print(line)  # `main` sends this to standard error
    return Result(f"{report!r}\n{hint}", data)


def _describe_photo(photo: Photo, is_held_out: bool) -> dict[str, Any]:
    """Return a photo's entry in the JSON of `check`, before any crop has been saved."""
    mask = None
    if photo.mask:
        mask = str(Path(photo.mask.source, photo.mask.file))
    source = None
    if photo.source_picture:
        source = photo.source_picture.file
    return {
        "file": photo.file,
        "caption": photo.caption,
        "saved": None,
        "size": photo.bucket,
        "repeats": photo.repeats,
        "other_captions": photo.other_captions,
        "written_by": photo.written_by,
        "mask": mask,
        "source": source,
        "references": [reference.picture.file for reference in photo.references],
        "saved_source": None,
        "held_out": is_held_out,
    }


def audit(options: argparse.Namespace) -> Result:
    """Audit a job's photos, and list the findings."""
    result = nbtrain.audit(_load_job(options))
    return Result(repr(result), result.to_json())


def caption(options: argparse.Namespace) -> Result:
    """Caption the photos that have no caption, and list the captions."""
    captions = nbtrain.caption(_load_job(options))
    return Result(repr(captions), {"captions": captions})


def plan(options: argparse.Namespace) -> Result:
    """Report whether a job fits a GPU, and with which settings."""
    plan = nbtrain.plan(_load_job(options), options.gpu)
    return Result(repr(plan), plan.to_json())


def sample(options: argparse.Namespace) -> Result:
    """Generate images from a run or a LoRA file, and list their paths."""
    if options.prompt is None and not options.source:
        raise nbtrain.UserError("Say what to draw with --prompt, or for a run with pairs, give a --source.")
    settings = {name: getattr(options, name) for name in _SAMPLE_SETTINGS}
    settings["loras"] = [_split_strength(argument) for argument in options.lora or []]

    is_lora_file = os.path.isfile(clean_location(options.run)) or options.run.endswith(".safetensors")
    if is_lora_file:
        model = options.model
        if options.turbo:
            model = turbo_of(nbtrain.Lora(options.run, options.model).family)
        lora = nbtrain.Lora(options.run, model, options.device, options.memory_limit)
        images = lora.sample(options.prompt, options.count, options.seed, **settings)
    else:
        run = _open_run(options)
        images = run.sample(
            options.prompt, options.count, options.seed, step=options.step, turbo=options.turbo, **settings
        )
    paths = [str(path) for path in images.paths]
    return Result("\n".join(paths), {"images": paths})


def compare(options: argparse.Namespace) -> Result:
    """Sample several runs from the same seeds, save the grid, and report their scores."""
    comparison = nbtrain.compare(options.runs, options.prompt, options.count, options.seed, score=not options.no_score)
    grid = pictures.save_new(comparison, Path(clean_location(options.output)).absolute(), {MADE_FOR: "compare"})
    return Result(f"{comparison!r}\nLook at {grid}", comparison.to_json() | {"grid": str(grid)})


def lora(options: argparse.Namespace) -> Result:
    """Describe a LoRA file, or write a merged, resized or converted copy and describe that."""
    lora = nbtrain.Lora(options.file, options.model)
    if options.merge:
        others = [_split_strength(argument) for argument in options.merge]
        lora = lora.merge(others, options.output, strength=options.strength)
    elif options.resize is not None:
        lora = lora.resize(options.resize, options.output)
    elif options.layout:
        lora = lora.convert(options.layout, options.output)
    return Result(repr(lora), lora.to_json())


def export(options: argparse.Namespace) -> Result:
    """Write a run's weights at one step, or its kit for Civitai, and report where they are."""
    about_the_kit = {name: getattr(options, name) for name in ("title", "author", "description", "licence", "gallery")}
    if options.civitai:
        if options.layout not in (None, "lora"):
            raise nbtrain.UserError("--civitai exports the LoRA itself. Leave --layout out.")
        kit = _open_run(options).export_civitai(options.step, **about_the_kit)
        return Result(repr(kit), kit.to_json())
    for name, value in about_the_kit.items():
        if value is not None:
            raise nbtrain.UserError(f"--{name} is for the Civitai kit. Add --civitai, or leave it out.")
    path = str(_open_run(options).export(options.step, options.layout))
    return Result(path, {"weights": path})


def clean(options: argparse.Namespace) -> Result:
    """Free what can be made again, and report what a run and the caches took."""
    use = nbtrain.clean(options.run, options.dry_run)
    return Result(repr(use), use.to_json())


def score(options: argparse.Namespace) -> Result:
    """Score a run's checkpoints, and save a grid of their samples."""
    run = _open_run(options)
    if options.strengths:
        require_strengths(run.job, options.strengths)
    scores = run.score(thorough=options.thorough)
    sheet = scores.sheet
    if options.strengths:
        sheet = run.compare(count=1, strengths=options.strengths)
    assert sheet
    grid = pictures.save_new(sheet, run.path / "samples" / "compare.png", {MADE_FOR: "compare"})
    return Result(f"{scores!r}\nLook at {grid}", scores.to_json() | {"grid": str(grid)})


def push(options: argparse.Namespace) -> Result:
    """Upload a run to the Hugging Face Hub, or with `--dry-run` list what would be uploaded."""
    pushed = _open_run(options).push(
        options.repo_id, options.public, step=options.step, dry_run=options.dry_run, overwrite=options.overwrite
    )
    return Result(pushed.describe(), {"url": pushed.url, "files": list(pushed.files)})


def notebook(options: argparse.Namespace) -> Result:
    """Write a tutorial notebook that installs nbtrain by itself."""
    shared = write_notebook(options.name, options.job, options.output)
    data = {"notebook": str(shared.path), "git_url": shared.git_url, "left_out": list(shared.left_out)}
    return Result(shared.describe(), data)


def doctor(options: argparse.Namespace) -> Result:
    """Check the installation, and exit with an error if any check fails."""
    checkup = nbtrain.doctor(options.full)
    code = SUCCESS if checkup.ok else FAILED
    return Result(repr(checkup), checkup.to_json(), code)


def _load_job(options: argparse.Namespace) -> nbtrain.Job:
    return nbtrain.Job.load(options.job, **_overrides(options))


def _open_run(options: argparse.Namespace) -> nbtrain.Run:
    return nbtrain.Run(options.run, options.model, options.device, options.memory_limit)


def _overrides(options: argparse.Namespace) -> dict[str, Any]:
    """Return the settings that were given as `--set name=value`."""
    return dict(jobfile.assignment(argument) for argument in options.set or [])


def _split_strength(argument: str) -> tuple[str, float]:
    """Split `FILE:STRENGTH` into its two parts. A file alone has a strength of 1."""
    match = _FILE_WITH_STRENGTH.fullmatch(argument)
    if match is None:
        return argument, 1.0
    return match["file"], float(match["strength"])
