"""Run a job in a worker, and take the next plan if memory runs out."""

from __future__ import annotations

import statistics
from dataclasses import replace

from nbtrain import events
from nbtrain.core import hosts
from nbtrain.core.errors import TrainingError, UserError
from nbtrain.events import Stage
from nbtrain.kernel import local, process
from nbtrain.kernel.keeper import Keeper
from nbtrain.kernel.preflight import Launch
from nbtrain.planning.search import after_overflow, starting_setup
from nbtrain.settings.job import Job
from nbtrain.tasks import MakeClassImages, Train

MOST_LIBRARY_RETRIES = 2
TIMED_STEPS = 5
_INEXACT = " This resume is inexact: the mirror holds half-precision weights, and the optimizer starts afresh."


class Supervisor:
    """With a `keeper` it trains. Without one, it only makes the class images."""

    def __init__(self, launch: Launch, listener: events.Listener, keeper: Keeper | None = None) -> None:
        self.launch, self.listener, self.keeper = launch, listener, keeper
        self.stage = Stage.STARTING
        self.step = self.library_retries = 0
        self.has_started = False
        self.step_seconds: list[float] = []
        self.class_images = events.ClassImages(0, 0, [])

    def run(self) -> events.Finished:
        """Send the request to one worker after another, until it ends or no plan is left."""
        self._announce()
        while True:
            outcome = self._attempt()
            if isinstance(outcome, events.Finished):
                self._set_status("stopped" if outcome.stopped else "finished")
                return outcome
            if not self._recover(outcome):
                self._set_status("failed")
                self.handle(outcome)
                raise self._error(outcome)

    def handle(self, event: events.Event) -> None:
        match event:
            case events.Progress(stage):
                self.stage = stage
            case events.Step(step, seconds=seconds):
                self.stage, self.step = Stage.TRAINING, step
                self.step_seconds.append(seconds)
                if len(self.step_seconds) == TIMED_STEPS:
                    self._update(plan=self._plan_json())
            case events.ClassImages(generated, reused, paths):
                # What an earlier attempt made still counts as generated.
                earlier = self.class_images.generated
                self.class_images = events.ClassImages(generated + earlier, reused - earlier, paths)
                self._update(class_images={"generated": generated + earlier, "reused": reused - earlier})
            case events.Started(step, processes, exact) if not self.has_started:
                self.has_started = True
                self._update(resumed_from=step, processes=processes)
                if step:
                    self.handle(events.Notice(f"Continuing from step {step}.{'' if exact else _INEXACT}"))
        if self.keeper:
            self.keeper.note(event)
        self.listener(event)

    def _pass_on_news(self) -> None:
        for event in self.keeper.mirror.take_news() if self.keeper and self.keeper.mirror else []:
            self.handle(event)

    def _attempt(self) -> process.Outcome:
        launch, keeper = self.launch, self.keeper
        setup = replace(launch.setup, processes=hosts.launched_processes() or launch.setup.processes)
        job = (setup, launch.job, launch.base, launch.report.photos, launch.report.own_class_images)
        request = Train(*job, keeper.record, keeper.folder, keeper.copies) if keeper else MakeClassImages(*job)
        with process.Worker(setup.device, setup.processes) as worker:
            return worker.run(request, self.handle, self._pass_on_news)

    def _recover(self, failure: events.Failed) -> bool:
        launch = self.launch
        # Under torchrun, each process has its own supervisor, and they could not agree on a new plan.
        if hosts.launched_processes():
            return False
        mode, remedy = after_overflow(launch.setup)
        lost = {"feature": failure.package, "overflow": mode}.get(failure.kind)
        if lost and lost not in launch.machine.broken:
            self._plan_without(lost, failure)
            cause = f"{failure.message}, so {remedy}" if lost == mode else failure.message
        elif failure.kind == "memory" or (failure.kind == "library" and self.library_retries < MOST_LIBRARY_RETRIES):
            following = launch.plan and launch.plan.after_running_out(self.stage)
            if following is None:
                return False
            launch.plan = following
            self.library_retries += failure.kind == "library"
            cause = (
                f"Memory ran out while {self.stage.activity}"
                if failure.kind == "memory"
                else f"cuDNN or cuBLAS failed while {self.stage.activity}, perhaps for lack of memory"
            )
        else:
            return False
        self.step_seconds.clear()
        self._update(plan=self._plan_json())
        self.handle(events.Recovered(f"{cause}; going on with a new plan. {self._summary()}."))
        return True

    def _plan_without(self, lost: str, failure: events.Failed) -> None:
        launch = self.launch
        launch.machine = machine = replace(launch.machine, broken=launch.machine.broken | {lost})
        try:
            starting_setup(launch.job, launch.base, machine)
            if launch.plan:
                mixed, texts = launch.plan.planner.mixed_shapes, launch.plan.planner.texts
                launch.plan = local.make_plan(launch.job, launch.base, machine, self.listener, mixed, texts=texts)
                if not launch.plan.fits:
                    raise UserError(launch.plan.advice)
        except UserError as error:
            self._set_status("failed")
            without = "In fp32" if lost == "fp16" else "Reinstall it, for without it"
            raise UserError(f"{failure.message}. {without}: {error}") from None

    def _error(self, failure: events.Failed) -> Exception:
        doing = self.stage.activity
        match failure.kind:
            case "user":
                return UserError(failure.message)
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
        return TrainingError(text, failure.details)

    def _announce(self) -> None:
        self._update(plan=self._plan_json())
        plan = self.launch.plan
        duration = plan.duration if plan and self.keeper else ""  # it is the training's
        self.handle(events.Planned(self._summary(), plan.peak_gib if plan else 0.0, duration))

    def _summary(self) -> str:
        return (
            self.launch.plan.summary
            if self.launch.plan
            else f"{self.launch.machine.name}: {self.launch.setup.precision}"
        )

    def _plan_json(self) -> dict[str, object]:
        launch, seconds = self.launch, self.step_seconds
        timed = launch.plan.timed_seconds if launch.plan else None
        return {
            "hardware": launch.machine.name,
            **vars(launch.setup),
            "overflowed": "fp16" in launch.machine.broken,
            "step_seconds": _usual_step(seconds, launch.job) if len(seconds) >= TIMED_STEPS else timed,
        }

    def _set_status(self, status: str) -> None:
        self._update(status=status)

    def _update(self, **changes: object) -> None:
        if self.keeper:
            self.keeper.update(**changes)


def _usual_step(seconds: list[float], job: Job) -> float:
    """The first step warms up. A median would also pass over the few that have a class image."""
    is_uneven = job.preserves_prior and job.prior_every > 1
    return statistics.mean(seconds[1:]) if is_uneven else statistics.median(seconds)
