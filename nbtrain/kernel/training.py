"""`train` and `cache_priors`, from the kernel's side."""

from __future__ import annotations

from pathlib import Path

from nbtrain import events
from nbtrain.core import hosts
from nbtrain.core.errors import UserError, listing
from nbtrain.core.files import remove, sweep_partials
from nbtrain.core.job import Job
from nbtrain.core.pictures import Pictures
from nbtrain.data.priors import prior_folder
from nbtrain.events import Stage
from nbtrain.kernel.preflight import Launch, Preflight
from nbtrain.kernel.run import Run
from nbtrain.kernel.supervisor import Supervisor
from nbtrain.runs import changes
from nbtrain.runs.kept_photos import keep_photos
from nbtrain.runs.lock import locked
from nbtrain.runs.mirror import Mirror, copy_missing, is_mirrored, mirrored_class_folder, working_folder
from nbtrain.runs.record import Record, read_record
from nbtrain.tasks import MakeClassImages, Train


def train(job: Job, listener: events.Listener) -> Run:
    preflight = Preflight(job, listener)
    job, output = preflight.job, preflight.output
    if preflight.is_finished():
        preflight.say(f"{output} has already done its {job.steps} steps. Raise steps to train on.")
        listener(events.Finished())
        run = Run(output)
        run.resumed_from, run.class_images = job.steps, {"generated": 0, "reused": sum(run.class_images.values())}
        return run
    launch = preflight.launch()
    job, record = launch.job, preflight.record(launch.base, launch.report)
    if (
        preflight.old
        and preflight.step
        and (applied := changes.accept_changes(preflight.old, record, job, preflight.step))
    ):
        preflight.say(listing(f"These changes apply from step {preflight.step} on:", applied))
    if preflight.kept:
        lines = [f"{name} = {value!r}" for name, value in preflight.kept.items()]
        preflight.say(listing("The job leaves these out, so the run keeps what it began with:", lines))
    if not hosts.is_main_process():
        Supervisor(launch, listener, output).run(Train)
        return Run(output)
    if warning := hosts.loss_warning(output):
        preflight.say(warning)
    with locked(output, preflight.say):
        if (now := read_record(output)) and now.id != record.id:
            raise UserError(f"Another job has just started a run in {output}. Choose another output.")
        record.save(output)
        return _supervise(launch, record, listener, is_new=not preflight.step)


def cache_priors(job: Job, listener: events.Listener) -> Pictures:
    if not job.preserves_prior:
        return Pictures([], "The job has no class_prompt, so it needs no class images.")
    launch = Preflight(job, listener).launch()
    output = Path(launch.job.output)
    kept = {
        folder: mirrored_class_folder(output, folder) for folder in _class_folders(launch) if is_mirrored(launch.job)
    }
    for local, lasting in kept.items():
        copy_missing(lasting.glob("*.png"), local)
    supervisor = Supervisor(launch, listener, output)
    try:
        outcome = supervisor.run(MakeClassImages)
    finally:
        for local, lasting in kept.items():
            hosts.require_mounted(output)
            copy_missing(local.glob("*.png"), lasting)
    listener(outcome)
    if outcome.stopped:
        raise KeyboardInterrupt
    made = supervisor.class_images
    own = {
        str(Path(photo.source, photo.file)): photo
        for photos in launch.report.own_class_images.values()
        for photo in photos
    }
    heading = f"{len(made.paths)} class images: {made.generated} generated, {made.reused} reused."
    return Pictures(made.paths, heading, lambda path: launch.report.crop(own[str(path)]) if str(path) in own else None)


def _supervise(launch: Launch, record: Record, listener: events.Listener, is_new: bool) -> Run:
    job, output = launch.job, Path(launch.job.output)
    mirrored = is_mirrored(job) and not hosts.launched_processes()
    folder = working_folder(record.id, output) if mirrored else output
    for place in (folder, folder / "checkpoints"):
        sweep_partials(place)
    mirror = Mirror(job, folder, record.id, _class_folders(launch)) if mirrored else None
    if mirror:
        try:
            if is_new:
                keep_photos(job, launch.report.skipped)
        except OSError as error:
            listener(events.Notice(f"The photos could not be copied to {output} ({error}). Keep them yourself."))
        record.save(folder)
        mirror.start()
    supervisor = Supervisor(launch, listener, folder, record, mirror)
    try:
        outcome = supervisor.run(Train)
    except KeyboardInterrupt:
        if mirror:
            mirror.abandon()
        raise
    except Exception:
        _finish_mirror(supervisor)
        raise
    home = output if _finish_mirror(supervisor) else folder
    run = Run(home)
    if outcome.stopped:
        listener(events.Notice(_after_stopping(supervisor.step, run.step, job.steps)))
    # A full model's exact checkpoints exist only in the working copy.
    if home != folder and job.training_method.has_small_state:
        remove(folder)
    listener(outcome)
    return run


def _after_stopping(trained: int, saved: int, steps: int) -> str:
    if trained > saved:
        kept = f"only step {saved} is saved" if saved else "nothing is saved"
        return f"Stopped at step {trained} of {steps}, but {kept}. Run the job again to go on from step {saved}."
    return f"Stopped at step {saved} of {steps}. Run the job again to continue."


def _finish_mirror(supervisor: Supervisor) -> bool:
    mirror = supervisor.mirror
    if mirror is None:
        return True
    supervisor.handle(events.Progress(Stage.MIRRORING))
    done = mirror.finish()
    supervisor.pass_on_mirror_news()
    if not done:
        supervisor.handle(
            events.Notice(
                f"The run could not be copied to {mirror.output}. It is in {mirror.work}: download or push it now, or"
                " run the job again once the folder is back."
            )
        )
    elif hosts.on_colab():
        supervisor.handle(
            events.Notice("Drive uploads in the background. Run nbtrain.flush_drive() before you end this runtime.")
        )
    return done


def _class_folders(launch: Launch) -> list[Path]:
    return [
        prior_folder(launch.base, launch.job, prompt, launch.setup.resolution)
        for prompt in launch.report.own_class_images
    ]
