import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from support.helpers import Log, command, pixel_gap, quadrants, refused, train

import nbtrain
from nbtrain.kernel import local
from nbtrain.kernel.judges import budget, subject
from nbtrain.kernel.sampling.sampler import Sampler
from nbtrain.models.describe import describe
from nbtrain.planning import hardware
from nbtrain.scoring import closeness
from nbtrain.scoring.closeness import Closeness
from nbtrain.scoring.likeness import Looks
from nbtrain.scoring.metrics import Drawn, least_learned, rate
from nbtrain.scoring.rows import Row
from nbtrain.scoring.scores import PairScores, Scores
from nbtrain.scoring.verdicts import Training
from nbtrain.settings.job import ModelJob

PLACES = np.random.default_rng(0).random((6, 1, 1, 3)).repeat(16, 1).repeat(16, 2)


def looks(subject, places=range(6), variety=0.5):
    """Pictures whose embeddings are part subject and part their own."""
    rng, places = np.random.default_rng(1), np.repeat(list(places), 2)
    vectors = np.hstack([np.full((len(places), 1), subject), variety * rng.normal(size=(len(places), 256)) / 16])
    return Looks(vectors / np.linalg.norm(vectors, axis=1, keepdims=True), PLACES[places])


PHOTOS = Looks(looks(1).embeddings[:, [0, *range(256, 0, -1)]], PLACES.repeat(2, 0))
UNTRAINED = (looks(0.1), looks(0.1))


def scores_of(*steps):
    return rate(PHOTOS, {100 * number: Drawn(*one, places=6) for number, one in enumerate([UNTRAINED, *steps])})


@pytest.mark.parametrize(
    ("last", "step", "verdict", "action"),
    [
        ((looks(1), looks(0.1)), 200, "good", "use_it"),
        ((looks(1, [0] * 6), looks(0.1)), 100, "overtrained", "go_back"),
        ((looks(1), looks(1)), 100, "overtrained", "go_back"),
        ((PHOTOS, looks(0.1)), 100, "overtrained", "go_back"),
        ((looks(0.3), looks(0.1)), 100, "overtrained", "go_back"),
    ],
)
def test_a_last_step_that_has_got_worse_is_overtrained(last, step, verdict, action):
    scores = scores_of((looks(0.8), looks(0.1)), last)
    assert (scores.best, scores.verdict, scores.next_step.action) == (step, verdict, action)
    assert Scores.from_json(json.loads(json.dumps(scores.to_json()))) == scores


@pytest.mark.parametrize(
    ("last", "planned", "verdict", "settings"),
    [
        (UNTRAINED, 800, "learned_nothing", {"steps": 800}),
        (UNTRAINED, 100, "learned_nothing", {"learning_rate": 3e-4}),
        ((looks(0.25), looks(0.1)), 100, "undertrained", {"steps": 150}),
        ((PHOTOS, looks(0.1)), 100, "overtrained", {"steps": 50}),
    ],
)
def test_without_a_step_to_go_back_to_the_advice_is_a_setting(last, planned, verdict, settings):
    scores = replace(scores_of(last), training=Training(planned, 1e-4))
    assert (scores.verdict, scores.next_step.settings) == (verdict, settings)
    assert (scores.best is None) == (verdict != "undertrained")


def test_a_lead_within_the_error_is_no_recommendation():
    rows = [Row(0, 0, 0, 1, 0, 0, 0.02, 0.02), Row(2, 0, 0.1, 1, 0, 0, 0.04, 0.02)]
    result = Scores(rows, "a test").to_json()
    assert (result["best"], result["verdict"]) == (None, "learned_nothing")


@pytest.mark.parametrize(
    ("gains", "best", "verdict"),
    [
        ([-12, -9], None, "learned_nothing"),
        ([1, 3], 2, "undertrained"),
        ([3, 3.1], 2, "good"),
        ([3, 1], 1, "overtrained"),
    ],
)
def test_pairs_have_to_beat_their_source(gains, best, verdict):
    rows = [Closeness(step, 20 + gain, gain, 0.3 * bool(step)) for step, gain in enumerate([0, *gains])]
    scores = PairScores(rows, "a test")
    assert (scores.best, scores.verdict) == (best, verdict)


def test_one_pair_gives_no_error_bar_and_no_recommendation():
    truth = quadrants()
    source = truth.resize((8, 8)).resize(truth.size)
    rows = [closeness.rate(step, [result], [source], [truth]) for step, result in enumerate([source, truth])]
    scores = PairScores(rows, "a test")
    assert (rows[1].error, scores.best, "±" in repr(scores)) == (None, None, False)


def test_the_photo_that_the_samples_do_not_approach_is_the_least_learned():
    embeddings = PHOTOS.embeddings.copy()
    embeddings[7] = looks(-0.1).embeddings[0, [0, *range(256, 0, -1)]]
    base, trained = (Drawn(looks(share), looks(0.1), places=6) for share in (0.1, 1))
    assert least_learned(Looks(embeddings, PHOTOS.thumbnails), base, trained)[0] == 7


@pytest.mark.parametrize("recipe", ["classic", "fast"])
@pytest.mark.parametrize("model", ["sd15", "sdxl", "flux2-klein", "z-image", "anima"])
def test_scoring_is_planned_to_take_a_fifth_of_the_training_at_most(model, recipe, monkeypatch):
    job = ModelJob(
        model=model, recipe=recipe, images="photos", prompt="a photo of sks dog", class_prompt="a photo of dog"
    )
    monkeypatch.setattr(local, "this_machine", lambda *arguments: hardware.T4)
    sampler = Sampler(job, describe(job).resolution)
    sampler.base = describe(job)
    steps = list(range(100, job.steps + 1, 100))
    scored, orders = subject._what_to_score(sampler, steps, 12, False, log := Log())
    pictures = sum(order.count for order in orders) * (1 + len(scored))
    seconds = pictures * budget.Budget.of(sampler, job.steps, orders[0].steps).picture_seconds
    times = sampler.plan().times
    assert seconds <= max(30, 60 * (times["encoding"] + times["class images"] + times["training"]) / 5)
    assert (scored[-1], f"{pictures} pictures" in log.text_of("scoring_time")) == (job.steps, True)
    assert subject._what_to_score(sampler, steps, 12, True, Log())[0] == steps


def cells(grid, rows):
    pixels = np.asarray(grid)
    return [[pixels[40 + 168 * row : 168 * (row + 1), left : left + 128] for left in (8, 144)] for row in range(rows)]


def test_compare_draws_the_base_and_each_step_from_the_same_seeds(job, inline):
    run = train(job, checkpoint_every=2, learning_rate=0.02)
    first = run.sample("a ball", 1, step=2, on_event=Log())[0]
    rows = [row[0] for row in cells(run.compare(["a ball", "a box"], count=1, on_event=Log()), 3)]
    assert pixel_gap(rows[1], first.resize((128, 128), 1)) == 0
    assert min(pixel_gap(rows[0], rows[1]), pixel_gap(rows[1], rows[2])) > 0
    assert pixel_gap(first, run.sample("a ball", 1, step=2, on_event=Log())[0]) == 0


def test_the_grid_of_strengths_has_each_step_at_each(job, inline):
    run = train(job, checkpoint_every=2, learning_rate=0.02)
    grid = cells(run.compare("a ball", 1, strengths=[0.5, 1], on_event=Log()), 2)
    for row, step in zip(grid, (2, 4), strict=True):
        for cell, strength in zip(row, (0.5, 1), strict=True):
            [sample] = run.sample("a ball", 1, step=step, strength=strength, on_event=Log())
            assert pixel_gap(cell, sample.resize((128, 128), 1)) == 0
    with refused("invalid_strengths"):
        run.compare(strengths="0.5", on_event=Log())


def test_training_never_needs_the_scoring_model(job, inline, hub):
    run = train(job)
    assert hub.downloads == []
    with pytest.raises(nbtrain.UserError, match="dinov2-small"):
        run.score(on_event=Log())


@pytest.mark.slow
def test_scoring_with_dinov2_prefers_a_learned_subject_to_an_unlearned_one(inline, dino, capsys):
    job = nbtrain.practice_job(".").replace(
        steps=160, checkpoint_every=0, class_prompt=None, preview_every=0, lr_schedule="constant"
    )
    train(job, steps=2)
    run = train(job)
    idle = train(job, output="idle", learning_rate=1e-5, steps=2)

    _, result, errors = command(capsys, "score", "run")
    assert "36 pictures" in errors
    _, unlearned, learned = result["rows"]
    assert learned["likeness"] > unlearned["likeness"] + 0.3
    assert (result["verdict"] != "learned_nothing", Path(result["grid"]).is_file()) == (True, True)
    assert set(result["least_learned"]) < {file.name for file in Path("photos").iterdir()}
    assert run.export(run.best) == run.export(160)
    _, result, _ = command(capsys, "score", "idle")
    assert (result["verdict"], result["best"], idle.best) == ("learned_nothing", None, None)

    _, comparison, _ = command(capsys, "compare", "idle", "run")
    untaught, taught = (one["scores"] for one in comparison["runs"])
    assert Path(comparison["best"]).name == "run" and taught["likeness"] > untaught["likeness"] + 0.3
