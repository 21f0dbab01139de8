"""`nbtrain doctor --full`: test this machine's device with real jobs. Nothing is downloaded, and nothing is kept."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nbtrain import events
from nbtrain.core.errors import NbtrainError, summary
from nbtrain.events import Diagnosis
from nbtrain.kernel import local, process, training, warm_worker
from nbtrain.kernel.run import Run
from nbtrain.models.describe import describe
from nbtrain.planning.hardware import Hardware
from nbtrain.practice import judge, world
from nbtrain.practice.demo import practice_job
from nbtrain.settings.job import Job, ModelJob
from nbtrain.tasks import TimeStep

SAMPLES = 16
TIMED_MODEL = "sd15"
_LEAST_SHARE_LEARNED = 0.75
_SHORT_STEPS = 30
_SIDE_ON_A_CPU = 128


def check_device(listener: events.Listener) -> Iterator[Diagnosis]:
    """Run each check in a temporary folder, and yield the results as they come."""
    with tempfile.TemporaryDirectory(prefix="nbtrain-doctor-") as scratch, _isolated(Path(scratch)):
        job = practice_job(scratch).replace(preview_every=0)
        device = _DeviceChecks(job, local.this_machine(job, describe(job)), listener)
        checks: dict[str, Callable[[], Iterator[Diagnosis]]] = {
            "learning": device.learning,
            "8-bit and NF4": device.quantization,
            "offloading": device.offloading,
            "a full-size step": device.full_size_step,
        }
        for name, check in checks.items():
            listener(events.Notice(f"Checking {name}."))
            try:
                yield from check()
            except NbtrainError as error:
                yield Diagnosis(name, "failed", summary(error))
    if device.machine.device != "cuda":
        left_out = "Half precision, paging and pinned memory need an NVIDIA card."
        if device.machine.device == "cpu":
            left_out += f" So does the step at 512 px, about which the times at {_SIDE_ON_A_CPU} px say little."
        yield Diagnosis("left out", "skipped", left_out)


@dataclass
class _DeviceChecks:
    job: Job
    machine: Hardware
    listener: events.Listener

    def learning(self) -> Iterator[Diagnosis]:
        """Train the demo's job, with a stop and a resume halfway, and judge its samples from their pixels."""
        stopped, _ = self._train(self.job, stop_at=self.job.steps // 2)
        stopped_at = stopped.step
        run, log = self._train(self.job)
        resumed = stopped_at > 0 and run.resumed_from == stopped_at and run.record.exact
        detail = f"stopped at step {stopped_at}, and went on from {run.resumed_from}"
        yield _diagnosis("resuming", resumed, detail, log)

        before = self._samples_with_subject(run, base=True)
        after = self._samples_with_subject(run, base=False)
        learned = after >= _LEAST_SHARE_LEARNED * SAMPLES and after > before
        precision = run.record.plan["precision"]
        detail = f"in {precision}, the subject shows in {after} of {SAMPLES} samples; before, {before}"
        yield _diagnosis("learning", learned, detail, [])

    def quantization(self) -> Iterator[Diagnosis]:
        """Train with 8-bit optimizer state on an NF4 base, and with a paged optimizer where the card can page."""
        if "bitsandbytes" in self.machine.broken:
            yield Diagnosis("8-bit and NF4", "skipped", "They need bitsandbytes, which is not available here.")
            return
        # At this rank the adapters are large enough for 8-bit state.
        yield self._lowers_the_loss("8-bit and NF4", optimizer="adamw8bit", quantize="nf4", rank=64, learning_rate=3e-3)
        if self.machine.device == "cuda" and not self.machine.spills_to_ram:
            yield self._lowers_the_loss("paging", method="full", optimizer="paged_adamw8bit")

    def offloading(self) -> Iterator[Diagnosis]:
        """Train with the optimizer's state and the moving average in RAM."""
        yield self._lowers_the_loss("offloading", method="full", ema=True, offload_optimizer=True, offload_ema=True)

    def full_size_step(self) -> Iterator[Diagnosis]:
        """Time a step of a full-size architecture with random weights, and compare its peak memory with the plan."""
        side = _SIDE_ON_A_CPU if self.machine.device == "cpu" else None
        job = ModelJob(model=TIMED_MODEL, class_prompt="a dog", resolution=side)
        base = describe(job)
        plan = local.make_plan(job, base, local.this_machine(job, base), self.listener)
        if plan.peak_gib > plan.budget_gib:
            room = f"needs {plan.peak_gib:.1f} GiB, and there is room for {plan.budget_gib:.1f}"
            yield Diagnosis("peak memory", "skipped", f"A full-size step {room}.")
            return
        found: list[Diagnosis] = []

        def collect(event: events.Event) -> None:
            if isinstance(event, Diagnosis):
                found.append(event)
            self.listener(event)

        warm_worker.release()
        try:
            process.run_alone(TimeStep(plan.setup, job, base, plan.peak_gib), collect)
        except NbtrainError as error:
            found.append(Diagnosis("a full-size step", "failed", summary(error)))
        yield from found

    def _samples_with_subject(self, run: Run, base: bool) -> int:
        samples = run.sample(self.job.prompt, SAMPLES, base=base, on_event=self.listener)
        return sum(judge.shows(picture, world.SUBJECTS[0]) for picture in samples)

    def _lowers_the_loss(self, name: str, **settings: Any) -> Diagnosis:
        """Train a short job with these settings, and check that its loss on fixed noise goes down."""
        job = Job(
            model=self.job.model,
            images=self.job.images,
            prompt=self.job.prompt,
            output=Path(self.job.output).with_name(name),
            steps=_SHORT_STEPS,
            preview_every=_SHORT_STEPS // 6,
            sample_steps=2,
            **settings,
        )
        _, log = self._train(job)
        losses = [event.loss for event in log if isinstance(event, events.Validation)]
        if not losses:
            losses = [float("nan")]
        detail = f"the loss went from {losses[0]:.4f} to {losses[-1]:.4f} in {_SHORT_STEPS} steps"
        return _diagnosis(name, losses[-1] < losses[0], detail, log)

    def _train(self, job: Job, stop_at: int | None = None) -> tuple[Run, list[events.Event]]:
        log: list[events.Event] = []

        def watch(event: events.Event) -> None:
            log.append(event)
            # These speak of a run that is not kept.
            if not isinstance(event, events.Notice | events.Planned | events.Preview):
                self.listener(event)
            if isinstance(event, events.Step) and event.step == stop_at:
                raise KeyboardInterrupt  # the stop button

        run = training.train(job, watch)
        if run.step < (stop_at or job.steps):
            raise KeyboardInterrupt  # the user's own
        return run, log


def _diagnosis(name: str, passed: bool, detail: str, log: list[events.Event]) -> Diagnosis:
    """Return a check's result. It is only a warning if the job passed, but needed another plan or lost a preview."""
    troubles = [event.text for event in log if isinstance(event, events.Recovered)]
    troubles += [event.text for event in log if isinstance(event, events.Notice) and "fail" in event.text]
    detail = ". ".join([detail, *troubles[:2]])
    if not passed:
        return Diagnosis(name, "failed", detail)
    if troubles:
        return Diagnosis(name, "warning", detail)
    return Diagnosis(name, "ok", detail)


@contextmanager
def _isolated(scratch: Path) -> Iterator[None]:
    """Use an empty cache, so that every stage really runs, and stay off the Hub."""
    changes = {"NBTRAIN_CACHE": str(scratch / "cache"), "HF_HUB_OFFLINE": "1"}
    before = {name: os.environ[name] for name in changes if name in os.environ}
    warm_worker.release()
    os.environ.update(changes)
    try:
        yield
    finally:
        warm_worker.release()
        for name in changes:
            del os.environ[name]
        os.environ.update(before)
