"""Judge a run that learned a subject by how much its samples look like the photos, to DINOv2."""

from __future__ import annotations

import functools
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image

from nbtrain import events
from nbtrain.core import pictures
from nbtrain.core.errors import UserError
from nbtrain.core.files import digest
from nbtrain.core.remedies import Remedy
from nbtrain.data.captions.subject_prompts import subject_prompt
from nbtrain.events import Stage
from nbtrain.kernel.judges.budget import Budget, spread
from nbtrain.kernel.judges.judge import (
    SCORED_PICTURES,
    Candidate,
    JudgedRun,
    Judgement,
    Prompts,
    step_labels,
    tile_side,
)
from nbtrain.kernel.judges.references import references
from nbtrain.kernel.progress import with_progress, without_progress
from nbtrain.kernel.sampling.run_sampler import RunSampler
from nbtrain.models.helpers import fetch_dino
from nbtrain.scoring.likeness import Looks
from nbtrain.scoring.metrics import Drawn, least_learned, rate, rate_each
from nbtrain.scoring.rows import Row
from nbtrain.scoring.scores import Scores
from nbtrain.settings.job import Job
from nbtrain.settings.preview_prompts import split_options
from nbtrain.tasks import Embed, SampleOrder

PLACES = ("on the beach", "in the snow", "in the forest", "at night", "on the moon", "in the desert")
_QUICK_SAMPLE_STEPS = 12
_STEPS_WORTH_SCORING = 4
_SCORED_TILE = 128


class SubjectJudge:
    """Measures likeness, drift and copying, each against the base model's samples."""

    def needs_base(self, job: Job) -> bool:
        """Return True, since the base model's samples are the zero of every score."""
        return True

    def score(self, run: JudgedRun, steps: list[int], count: int, thorough: bool, listener: events.Listener) -> Scores:
        """Score the base model, as step 0, and the steps' weights on the same prompts and seeds."""
        sampler = run._sampler
        scored, orders = _what_to_score(sampler, steps, count, thorough, listener)
        stored = references(sampler.run, sampler.record)
        dino = fetch_dino()
        samples = {}
        for step in with_progress([0, *scored], Stage.SCORING, listener):
            if step == 0:  # the photos need to be embedded only once
                samples[step], photos = embed(sampler, None, orders, stored.subject, dino, listener)
            else:
                weights = run.export(step, on_event=without_progress(listener))
                samples[step], _ = embed(sampler, weights, orders, [], dino, listener)

        scores = rate(photos, samples)
        least = []
        if scores.best:
            least = least_learned(photos, samples[0], samples[scores.best])
        labels = {0: "Base model"} | step_labels(scored, scores)
        rows = [(label, samples[step].shown) for step, label in labels.items()]
        return replace(
            scores,
            least_learned=[stored.subject_files[index] for index in least],
            least_learned_photos=[stored.subject[index] for index in least],
            sheet=pictures.labelled_rows(rows, _SCORED_TILE, [order.prompt for order in orders]),
        )

    def compare_steps(
        self, run: JudgedRun, labels: dict[int, str], prompts: Prompts, count: int, seed: int, listener: events.Listener
    ) -> Image.Image:
        """Return the base model's samples, and below them each step's."""
        texts = prompts_to_compare(run.job, prompts)
        labels = {0: "Base model"} | labels
        rows = []
        for step, label in with_progress(labels.items(), Stage.COMPARING, listener):
            images: list[Image.Image] = []
            for text in texts:
                images += run.sample(text, count, seed, base=step == 0, step=step, on_event=without_progress(listener))
            rows.append((label, images))
        return pictures.labelled_rows(rows, tile_side(run.record.resolution), texts)

    def compare_runs(
        self,
        candidates: list[Candidate],
        prompts: Prompts,
        count: int,
        seed: int,
        score: bool,
        listener: events.Listener,
    ) -> Judgement:
        """Compare the candidates on the first one's prompts, with a further row for each base model."""
        first = candidates[0].run
        texts = prompts_to_compare(first.job, prompts)

        def sample(candidate: Candidate, is_base: bool) -> list[Image.Image]:
            like = _settings_source(candidate.run, first)
            images: list[Image.Image] = []
            for text in texts:
                if not prompts:
                    text = _with_own_subject(text, first, candidate.run)
                images += candidate.run.sample(
                    text,
                    count,
                    seed,
                    base=is_base,
                    step=candidate.step,
                    size=like.record.resolution,
                    steps=like.job.sample_steps,
                    guidance=like.job.guidance,
                    on_event=without_progress(listener),
                )
            return images

        rows = _grid_rows(candidates)
        samples = []
        for index, is_base in with_progress(rows, Stage.COMPARING, listener):
            samples.append(sample(candidates[index], is_base))

        def make_grid(headings: list[str]) -> Image.Image:
            has_several_bases = len(rows) - len(candidates) > 1
            labelled = []
            for (index, is_base), images in zip(rows, samples, strict=True):
                if not is_base:
                    heading = headings[index]
                elif has_several_bases:
                    heading = f"Base model of {candidates[index].name}"
                else:
                    heading = "Base model"
                labelled.append((heading, images))
            return pictures.labelled_rows(labelled, tile_side(first.record.resolution), texts)

        if not score:
            return Judgement([], "", make_grid)
        scores, note = _score_runs(candidates, listener)
        return Judgement(scores, note, make_grid)


def _what_to_score(
    sampler: RunSampler, steps: list[int], count: int, thorough: bool, listener: events.Listener
) -> tuple[list[int], list[SampleOrder]]:
    """Return the steps to score and the pictures to draw for each, and say how long that will take."""
    concept = sampler.job.all_concepts[0]
    subject = subject_prompt(sampler.job, concept)
    sample_steps = sampler.job.sample_steps
    if not thorough:
        sample_steps = min(sample_steps, _QUICK_SAMPLE_STEPS)
    budget = Budget.of(sampler, steps[-1], sample_steps)

    scored = steps
    orders = orders_for(subject, concept.class_prompt, sampler, count, sample_steps)
    if not thorough:
        # One row is the base model's. Fewer pictures come before too few steps, and the class goes last of all.
        if budget.rows_of(_total(orders)) - 1 < min(len(steps), _STEPS_WORTH_SCORING):
            orders = orders_for(subject, concept.class_prompt, sampler, len(PLACES), sample_steps)
        if budget.rows_of(_total(orders)) < 2:
            orders = orders[: len(PLACES)]
        scored = spread(steps, budget.rows_of(_total(orders)) - 1)
    listener(budget.notice(_total(orders) * (1 + len(scored)), scored, steps))
    return scored, orders


def _total(orders: list[SampleOrder]) -> int:
    return sum(order.count for order in orders)


def embed(
    sampler: RunSampler,
    weights: Path | None,
    orders: list[SampleOrder],
    photos: list[Image.Image],
    dino: Path,
    listener: events.Listener,
) -> tuple[Drawn, Looks]:
    """Generate the pictures of `orders_for`, and return their embeddings and those of the photos."""
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch, "looks.npz")
        make_request = functools.partial(Embed, orders=orders, photos=photos, dino=dino, file=file)
        sampler.generate(make_request, orders, weights, without_progress(listener))
        with np.load(file) as arrays:
            looks = Looks(arrays["embeddings"], arrays["thumbnails"] / np.float32(255))
            firsts = [_total(orders[:number]) for number in range(len(orders))]
            shown = [Image.fromarray(pixels) for pixels in arrays["shown"][firsts]]
    # The file has the subject's pictures, then those of its class, then the photos.
    subject_end = _total(orders[: len(PLACES)])
    class_end = _total(orders)
    return Drawn(looks[:subject_end], looks[subject_end:class_end], len(PLACES), shown), looks[class_end:]


def orders_for(
    subject: str | None, class_prompt: str | None, sampler: RunSampler, count: int, steps: int | None = None
) -> list[SampleOrder]:
    """Return orders for the subject in each of `PLACES`, and then for its class, with the sampler's settings."""
    per_place = max(1, count // len(PLACES))
    if not subject:
        raise UserError(f"Scoring rates a subject, and this job has no prompt that names one. {Remedy.COMPARE_INSTEAD}")
    wanted = [(f"{subject} {place}", per_place) for place in PLACES]
    if class_prompt:
        wanted.append((class_prompt, per_place * len(PLACES) // 2))
    return [
        sampler.order(prompt, amount, seed=1000 * number, steps=steps)
        for number, (prompt, amount) in enumerate(wanted, 1)
    ]


def prompts_to_compare(job: Job, prompts: Prompts) -> list[str]:
    """Return `prompts` as a list. Without any, return the job's preview prompts, or its subject and class prompts."""
    if isinstance(prompts, str):
        return [prompts]
    own_prompts = []
    for concept in job.all_concepts:
        for text in (subject_prompt(job, concept), concept.class_prompt):
            if text and text not in own_prompts:
                own_prompts.append(text)
    previews = [split_options(line)[0] for line in job.preview_prompts]
    chosen = list(prompts or previews or own_prompts)
    if not chosen:
        raise UserError(f"This job has captions but no prompt. {Remedy.GIVE_PROMPTS}")
    return chosen


def _grid_rows(candidates: list[Candidate]) -> list[tuple[int, bool]]:
    """Return each row's candidate, by index, and whether the row shows its base model."""
    # Runs of one base model come together, after a row for that model, so that it is loaded once.
    by_base: dict[str, list[int]] = {}
    for index, candidate in enumerate(candidates):
        by_base.setdefault(candidate.run.record.base.identity, []).append(index)
    rows = []
    for group in by_base.values():
        rows.append((group[0], True))
        rows += [(index, False) for index in group]
    return rows


def _settings_source(run: JudgedRun, first: JudgedRun) -> JudgedRun:
    """Return the run whose size, steps and guidance `run` is sampled with."""
    # A seed gives the same noise only at the same size, but another family needs its own settings.
    if run.record.base.family == first.record.base.family:
        return first
    return run


def _subject_of(run: JudgedRun) -> str | None:
    return subject_prompt(run.job, run.job.all_concepts[0])


def _with_own_subject(text: str, first: JudgedRun, run: JudgedRun) -> str:
    """Return a prompt of the first run's with this run's name for the subject, which may be another."""
    first_subject = _subject_of(first)
    own_subject = _subject_of(run)
    if first_subject and own_subject:
        return text.replace(first_subject, own_subject)
    return text


def _score_runs(candidates: list[Candidate], listener: events.Listener) -> tuple[Sequence[Row], str]:
    """Return the scores against the first run's photos, and how they were measured or why there are none."""
    runs = [candidate.run for candidate in candidates]
    first = runs[0]
    if any(run.record.photo_hashes.isdisjoint(first.record.photo_hashes) for run in runs):
        return [], "There are no scores, since these runs learned from different photos."
    if not all(_subject_of(run) for run in runs):
        return [], "There are no scores, since they rate a subject, and not every run has a prompt that names one."
    try:
        photos = references(first.path, first.record).subject
        dino = fetch_dino()
    except UserError as error:
        return [], f"There are no scores. {error}"
    # Drift counts for all or for none: a run without prior preservation drifts most.
    class_prompts = [run.job.all_concepts[0].class_prompt for run in runs]
    class_prompt = next((prompt for prompt in class_prompts if prompt), None)

    base_samples: dict[str, Drawn] = {}
    to_rate = []
    for candidate in with_progress(candidates, Stage.SCORING, listener):
        run = candidate.run
        like = _settings_source(run, first)
        orders = orders_for(_subject_of(run), class_prompt, like._sampler, SCORED_PICTURES)
        key = digest(run.record.base.identity, orders)
        if not base_samples:  # the photos need to be embedded only once
            base_samples[key], photo_embeddings = embed(run._sampler, None, orders, photos, dino, listener)
        elif key not in base_samples:
            base_samples[key], _ = embed(run._sampler, None, orders, [], dino, listener)
        weights = run.export(candidate.step, on_event=without_progress(listener))
        samples, _ = embed(run._sampler, weights, orders, [], dino, listener)
        to_rate.append((candidate.step, samples, base_samples[key]))

    scores, measure = rate_each(photo_embeddings, to_rate)
    return scores, f"Likeness and drift are measured by {measure}."
