"""`CheckpointPanel`: judge a run, compare its steps, and follow the advice."""

from __future__ import annotations

import ipywidgets as widgets
from PIL import Image

import nbtrain
from nbtrain import Run, UserError
from nbtrain.core import pictures
from nbtrain.projects.attempts import name_of
from nbtrain.projects.next_job import next_job
from nbtrain.scoring.scores import Scores
from nbtrain_widgets import parts
from nbtrain_widgets.job_form.form import refresh_forms
from nbtrain_widgets.panels.panel import Panel


class CheckpointPanel(Panel):
    """Score the kept steps for a verdict with a button for the next step, or see them side by side."""

    def __init__(self, run: Run) -> None:
        self.scores: Scores | None = None
        self.advice_row = parts.row()
        super().__init__(run)
        self.prompts = widgets.Textarea(
            placeholder="Prompts, one on each line; default: the job's", layout={"width": "380px"}
        )
        self.strengths = widgets.Text(placeholder="such as 0.6, 0.8, 1")
        self.compare = self.action("Compare steps", self._draw_grid, primary=False)
        self.recommend = self.action("Score and recommend", self._recommend)
        self.compare_attempts = self.action("Compare attempts", self._draw_attempts, primary=False)
        self.follow_advice = parts.button("", self._follow_advice, self.status, primary=True)
        self.attempt_row.children += (self.compare_attempts,)
        self.lay_out(
            parts.row(self.recommend),
            parts.row(self.prompts, parts.labelled("Strengths", self.strengths, "140px"), self.compare),
            self.advice_row,
        )

    def clear(self) -> None:
        """Remove the last result, and the button for its advice."""
        super().clear()
        self.scores = None
        self.advice_row.children = ()

    def _typed_prompts(self) -> list[str]:
        return [line for line in self.prompts.value.splitlines() if line.strip()]

    def _typed_strengths(self) -> list[float]:
        words = [word.strip(",;") for word in self.strengths.value.split()]
        try:
            return [float(word) for word in words if word]
        except ValueError:
            raise UserError("Type the strengths with points and spaces, such as 0.6, 0.8, 1.") from None

    def _draw_grid(self) -> str:
        strengths = self._typed_strengths()
        grid: Image.Image
        if strengths:
            grid = self.run.compare(self._typed_prompts(), 1, on_event=self.listen, strengths=strengths)
        else:
            grid = self.run.compare(self._typed_prompts(), on_event=self.listen)
        return f'<img alt="checkpoints side by side" style="max-width:100%" src="{pictures.data_url(grid)}">'

    def _draw_attempts(self) -> str:
        comparison = nbtrain.compare(self.run, self._typed_prompts() or None, score=False, on_event=self.listen)
        return comparison._repr_html_()

    def _recommend(self) -> str:
        self.advice_row.children = ()
        self.scores = self.run.score(on_event=self.listen)
        label = _button_label(self.scores)
        if label:
            self.follow_advice.description = label
            self.advice_row.children = (self.follow_advice,)
        return self.scores._repr_html_()

    def _follow_advice(self) -> None:
        scores = self.scores
        if not scores:  # a second click, which waited while the first one's work was done
            return
        if scores.rows[-1].step != self.run.step:
            self.clear()
            raise UserError('The run has changed since it was scored. Click "Score and recommend" again.')
        if scores.next_step.action in ("go_back", "use_it"):
            assert scores.best
            self.choose_step_everywhere(scores.best.step)
            self.status.value = parts.text(f"The other panels now use step {scores.best.step}.", parts.GREEN)
            return
        job = next_job(self.run.job, scores.next_step)
        self.clear()
        self.remarks = []
        try:
            trained = nbtrain.train(job, self.listen)
        except KeyboardInterrupt:
            self.status.value = parts.text("Stopped.", parts.AMBER)
            return
        finally:
            refresh_forms()
        self.show_trained(trained)
        done = f'{name_of(trained.path).capitalize()} is at step {trained.step}. Click "Score and recommend" again.'
        self.status.value = parts.text(done, parts.GREEN)


def _button_label(scores: Scores) -> str:
    """Return what the button for the advice says, or an empty string if there is nothing to click."""
    next_step = scores.next_step
    if next_step.action == "train_on":
        return f"Train on to step {next_step.settings['steps']}"
    if next_step.action == "try_again":
        return "Try again with " + ", ".join(f"{name} = {value:g}" for name, value in next_step.settings.items())
    if not scores.best:
        return ""
    if next_step.action == "go_back":
        return f"Go back to step {scores.best.step}"
    return f"Use step {scores.best.step}"
