"""`Supervisor`: run a job in a worker, and restart it with another plan if memory runs out or fp16 overflows."""

from __future__ import annotations

import statistics
from dataclasses import replace

from nbtrain import events
from nbtrain.core import hosts
from nbtrain.core.cache_lock import using_cache
from nbtrain.core.errors import TrainingError, UserError
from nbtrain.events import Stage
from nbtrain.kernel import local, process
from nbtrain.kernel.preflight import Launch
from nbtrain.kernel.run_writer import RunWriter
from nbtrain.planning.search import after_overflow, starting_setup
from nbtrain.settings.job import Job
from nbtrain.tasks import MakeClassImages, Train

MOST_LIBRARY_RETRIES = 2
TIMED_STEPS = 5
_INEXACT = " This resume is inexact: the mirror holds half-precision weights, and the optimizer starts afresh."


class Supervisor:
    """Sees one job through its workers. With a `writer` it trains; without one, it only makes the class images."""

    def __init__(self, launch: Launch, listener: events.Listener, writer: RunWriter | None = None) -> None:
        self.launch = launch
        self.listener = listener
        self.writer = writer
        self.stage = Stage.STARTING
        self.step = 0
        self.library_retries = 0
        self.has_started = False
        self.step_seconds: list[float] = []
        self.class_images = events.ClassImages(0, 0, [])

    def run(self) -> events.Finished:
        """Send the request to one worker after another, until it ends or no plan is left."""
        self._announce()
        while True:
            outcome = self._attempt()
            if isinstance(outcome, events.Finished):
                self._update(status="stopped" if outcome.stopped else "finished")
                return outcome
            if not self._recover(outcome):
                self._update(status="failed")
                self.handle(outcome)
                raise self._error(outcome)

    def handle(self, event: events.Event) -> None:
        """Note what an event says about the job, and pass it on to the writer and the listener."""
        match event:
            case events.Progress(stage):
                self.stage = stage
            case events.Step(step, seconds=seconds):
                self.stage = Stage.TRAINING
                self.step = step
                self.step_seconds.append(seconds)
                if len(self.step_seconds) == TIMED_STEPS:
                    self._update(plan=self._plan_json())
            case events.LengthFixed(steps, minutes):
                self._fix_length(steps, minutes)
            case events.ClassImages(generated, reused, paths):
                # What an earlier attempt made still counts as generated.
                generated += self.class_images.generated
                reused -= self.class_images.generated
                self.class_images = events.ClassImages(generated, reused, paths)
                self._update(class_images={"generated": generated, "reused": reused})
            case events.Started(step, processes, exact) if not self.has_started:
                self.has_started = True
                self._update(resumed_from=step, processes=processes)
                if step:
                    text = f"Continuing from step {step}."
                    if not exact:
                        text += _INEXACT
                    self.handle(events.Notice(text))
        if self.writer:
            self.writer.on_event(event)
        self.listener(event)

    def _fix_length(self, steps: int, minutes: float) -> None:
        """Give any later worker the length that this one has fixed, and tell the user."""
        launch = self.launch
        launch.resolved = launch.resolved.with_steps(steps)
        launch.deadline = None
        self.handle(events.Notice(f"At the measured pace, minutes = {minutes:g} is {steps} steps.", "length_fixed"))
        budget = launch.resolved.time_budget
        if budget and steps < budget.usable_steps:
            text = f"That is too few for a usable result: this job usually takes {budget.usual_steps}."
            self.handle(events.Notice(f"{text} Raise minutes afterwards, and the run trains on.", "too_few_steps"))

    def _forward_mirror_events(self) -> None:
        if self.writer and self.writer.mirror:
            for event in self.writer.mirror.take_events():
                self.handle(event)

    def _attempt(self) -> process.Outcome:
        launch = self.launch
        writer = self.writer
        setup = replace(launch.setup, processes=hosts.launched_processes() or launch.setup.processes)
        common = (setup, launch.job, launch.base, launch.report.photos, launch.report.own_class_images)
        request: Train | MakeClassImages = MakeClassImages(*common)
        if writer:
            request = Train(*common, writer.record, writer.folder, writer.copies, launch.deadline)
        with using_cache(), process.Worker(setup.device, setup.processes) as worker:
            return worker.run(request, self.handle, self._forward_mirror_events)

    def _recover(self, failure: events.Failed) -> bool:
        """Switch to a plan that avoids this failure, and return whether there was one."""
        # Under torchrun, each process has its own supervisor, and they could not agree on a new plan.
        if hosts.launched_processes():
            return False
        broken = self.launch.machine.broken
        mode, remedy = after_overflow(self.launch.setup)
        if failure.kind == "feature" and failure.package and failure.package not in broken:
            self._plan_without(failure.package, failure)
            cause = failure.message
        elif failure.kind == "overflow" and mode not in broken:
            self._plan_without(mode, failure)
            cause = f"{failure.message}, so {remedy}"
        elif failure.kind == "memory" and self._take_leaner_plan():
            cause = f"Memory ran out while {self.stage.activity}"
        elif failure.kind == "library" and self.library_retries < MOST_LIBRARY_RETRIES and self._take_leaner_plan():
            self.library_retries += 1
            cause = f"cuDNN or cuBLAS failed while {self.stage.activity}, perhaps for lack of memory"
        else:
            return False
        self.step_seconds.clear()
        self._update(plan=self._plan_json())
        self.handle(events.Recovered(f"{cause}; going on with a new plan. {self._summary()}.", code=failure.cause))
        return True

    def _take_leaner_plan(self) -> bool:
        """Switch to the next plan that needs less memory in the current stage, and return whether there was one."""
        if self.launch.plan is None:
            return False
        leaner = self.launch.plan.after_running_out(self.stage)
        if leaner is None:
            return False
        self.launch.plan = leaner
        return True

    def _plan_without(self, feature: str, failure: events.Failed) -> None:
        """Plan again without a package or a mode of fp16. Raise `UserError` if the job cannot do without it."""
        launch = self.launch
        launch.machine = replace(launch.machine, broken=launch.machine.broken | {feature})
        try:
            starting_setup(launch.job, launch.base, launch.machine)  # raises if the job's settings need the feature
            if launch.plan:
                planner = launch.plan.planner
                launch.plan = local.make_plan(
                    launch.job, launch.base, launch.machine, self.listener, planner.mixed_shapes, texts=planner.texts
                )
                if not launch.plan.fits:
                    raise UserError(launch.plan.advice)
        except UserError as error:
            self._update(status="failed")
            if feature == "fp16":
                raise UserError(f"{failure.message}. It cannot run in fp32 either: {error}") from None
            raise UserError(f"{failure.message}. Reinstall it, since the job cannot run without it: {error}") from None

    def _error(self, failure: events.Failed) -> Exception:
        doing = self.stage.activity
        match failure.kind:
            case "user":
                return UserError(failure.message, code=failure.code)
            case "memory":
                text = (
                    f"Memory ran out while {doing}, and no leaner plan is left ({failure.message}). Close other"
                    ' programs that use the GPU, set pinned memory switches back to "auto", or lower the resolution.'
                    " Saved steps are kept."
                )
            case "library":
                text = (
                    f"cuDNN or cuBLAS failed while {doing} ({failure.message}), and using less memory did not help."
                    " That points to the driver or the torch build: update the NVIDIA driver (for WSL, the Windows"
                    " one), and run `nbtrain doctor`."
                )
            case "overflow":
                text = f'{failure.message}. Set precision = "fp32", and run the job again.'
            case _:
                text = f"The job failed while {doing}. {failure.message}"
        return TrainingError(text, failure.details, code=failure.cause)

    def _announce(self) -> None:
        self._update(plan=self._plan_json())
        plan = self.launch.plan
        peak_gib = plan.peak_gib if plan else 0.0
        duration = ""
        if plan and self.writer:  # a plan's duration is that of training, not of the class images alone
            duration = plan.duration
        self.handle(events.Planned(self._summary(), peak_gib, duration))

    def _summary(self) -> str:
        if self.launch.plan:
            return self.launch.plan.summary
        return f"{self.launch.machine.name}: {self.launch.setup.precision}"

    def _plan_json(self) -> dict[str, object]:
        launch = self.launch
        step_seconds = None
        if len(self.step_seconds) >= TIMED_STEPS:
            step_seconds = _typical_step_seconds(self.step_seconds, launch.job)
        elif launch.plan:
            step_seconds = launch.plan.timed_seconds
        return {
            "hardware": launch.machine.name,
            **vars(launch.setup),
            "overflowed": "fp16" in launch.machine.broken,
            "step_seconds": step_seconds,
        }

    def _update(self, **changes: object) -> None:
        if self.writer:
            self.writer.update(**changes)


def _typical_step_seconds(seconds: list[float], job: Job) -> float:
    """Return the time of a step, without the warm-up that the first one includes."""
    if job.preserves_prior and job.prior_every > 1:
        return statistics.mean(seconds[1:])  # a median would pass over the few steps that have a class image
    return statistics.median(seconds)
