import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support.helpers import Log, pixel_gap, train

import nbtrain
from nbtrain.scoring.likeness import Looks
from nbtrain.scoring.metrics import Drawn, rate
from nbtrain.scoring.scores import Row, Scores

PLACES = np.random.default_rng(0).random((6, 1, 1, 3)).repeat(8, 1).repeat(8, 2)


def looks(subject, places=range(6), variety=0.5):
    """Pictures whose embeddings are part subject and part their own."""
    rng, places = np.random.default_rng(1), np.repeat(list(places), 2)
    vectors = np.hstack([np.full((len(places), 1), subject), variety * rng.normal(size=(len(places), 256)) / 16])
    return Looks(vectors / np.linalg.norm(vectors, axis=1, keepdims=True), PLACES[places])


def scores_with_last(last):
    photos = Looks(looks(1).embeddings[:, [0, *range(256, 0, -1)]], PLACES.repeat(2, 0))
    steps = {
        0: (looks(0.1), looks(0.1)),
        100: (looks(0.3), looks(0.1)),
        200: (looks(0.8), looks(0.1)),
        300: last(photos),
    }
    return rate(photos, {step: Drawn(*pictures, places=6) for step, pictures in steps.items()})


@pytest.mark.parametrize(
    ("last", "step", "reason"),
    [
        (lambda photos: (looks(1), looks(0.1)), 300, "more steps may be better"),
        (lambda photos: (looks(1, [0] * 6), looks(0.1)), 200, "follows the prompt less"),
        (lambda photos: (looks(1), looks(1)), 200, "pulls the class toward the subject"),
        (lambda photos: (photos, looks(0.1)), 200, "copies the photos"),
        (lambda photos: (looks(0.3), looks(0.1)), 200, "looks less like the subject"),
    ],
)
def test_the_recommendation_names_what_went_wrong_later(last, step, reason):
    scores = scores_with_last(last)
    assert (scores.best, scores.measure) == (step, "DINOv2")
    assert reason in scores.best.reason
    assert "±" in scores.best.reason
    assert Scores.from_json(json.loads(json.dumps(scores.to_json()))) == scores


def test_compare_draws_the_base_and_each_step_from_the_same_seeds(job, inline):
    run = train(job, checkpoint_every=2, learning_rate=0.02)
    first = run.sample("a ball", 1, step=2, on_event=Log())[0]
    grid = np.asarray(run.compare(["a ball", "a box"], count=1, on_event=Log()))
    rows = [grid[40 + 168 * row : 168 * (row + 1), 8:136] for row in range(3)]
    assert pixel_gap(rows[1], first.resize((128, 128), 1)) == 0
    assert min(pixel_gap(rows[0], rows[1]), pixel_gap(rows[1], rows[2])) > 0
    assert pixel_gap(first, run.sample("a ball", 1, step=2, on_event=Log())[0]) == 0


def test_training_never_needs_the_scoring_model(job, inline, hub):
    run = train(job)
    assert hub.downloads == []
    with pytest.raises(nbtrain.UserError, match="dinov2-small"):
        run.score(on_event=Log())


@pytest.mark.slow
def test_scoring_with_dinov2_prefers_a_learned_subject_to_an_unlearned_one(inline, outside_environment):
    job = nbtrain.practice_job(".").replace(
        steps=160, checkpoint_every=0, class_prompt=None, preview_every=0, lr_schedule="constant"
    )
    train(job, steps=2)
    train(job)
    train(job, output="idle", learning_rate=1e-5, steps=2)

    def with_the_real_hub(*arguments):
        line = [sys.executable, "-m", "nbtrain", *arguments, "--json"]
        done = subprocess.run(line, env=outside_environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done

    done = with_the_real_hub("score", "run")
    assert "36 pictures" in done.stderr
    _, unlearned, learned = json.loads(done.stdout)["rows"]
    assert learned["likeness"] > unlearned["likeness"] + 0.3
    run = nbtrain.Run("run")
    assert run.export(run.best) == run.export(160)

    comparison = json.loads(with_the_real_hub("compare", "idle", "run").stdout)
    idle, taught = (one["scores"] for one in comparison["runs"])
    assert Path(comparison["best"]).name == "run" and taught["likeness"] > idle["likeness"] + 0.3


def test_scores_that_read_the_same_are_not_explained_apart():
    rows = [
        Row(step, 0, likeness, 1, 0, 0, score, 0)
        for step, likeness, score in ((0, 0, 0), (1, 1, 0.703), (2, 0.9, 0.701))
    ]
    assert Scores(rows, "a test").best.reason.endswith("The last step is about as good.")
