"""`train` and `cache_priors`, from the kernel's side."""

from __future__ import annotations

from pathlib import Path

from nbtrain import events
from nbtrain.core import hosts
from nbtrain.core.errors import NotDeliveredError, StoppedByUser, UserError
from nbtrain.core.pictures import Pictures
from nbtrain.data.captions import model_captions
from nbtrain.events import Stage
from nbtrain.kernel.keeper import Keeper
from nbtrain.kernel.preflight import Launch, Preflight
from nbtrain.kernel.run import Run
from nbtrain.kernel.supervisor import Supervisor
from nbtrain.mirroring.class_copies import ClassCopies
from nbtrain.mirroring.kept_photos import keep_photos
from nbtrain.mirroring.mirror import Mirror, is_mirrored
from nbtrain.mirroring.working_copies import open_history, orphans, working_folder
from nbtrain.runs import data_set, past, resuming
from nbtrain.runs.history import History
from nbtrain.runs.lock import locked
from nbtrain.runs.record import Record
from nbtrain.settings.job import Job


def train(job: Job, listener: events.Listener, from_step: int | None = None) -> Run:
    while True:
        preflight = Preflight(job, listener, from_step)
        output, history = preflight.output, preflight.history
        launch = None if preflight.is_finished() else preflight.launch()
        record = preflight.next_record(launch) if launch else preflight.old
        assert record
        if launch and not hosts.is_main_process():
            Supervisor(launch, listener, Keeper(record, output, history.folders)).run()
            return Run(output)
        if not launch and (resuming.is_in_order(history) or not hosts.is_main_process()):
            return _already_finished(preflight)
        with locked(output, preflight.say):
            # Downloading a model, or waiting for the lock, is time enough for the folder to change.
            if open_history(output, thorough=True).state == history.state:
                if launch:
                    return _train(preflight, launch, record)
                if failed := _gather(preflight, record, history.folders[1:]):
                    raise _not_delivered(failed)
                return _already_finished(preflight)
        preflight.say(f"{output} has changed in the meantime, so the job is checked against it again.")


def cache_priors(job: Job, listener: events.Listener) -> Pictures:
    if not job.preserves_prior:
        return Pictures([], "The job has no class_prompt, so it needs no class images.")
    preflight = Preflight(job, listener)
    launch = preflight.launch()
    if not (launch.job.num_class_images or any(launch.report.own_class_images.values())):
        listener(events.Finished())
        return Pictures([], "This job protects the class on your own photos, so it needs no class images.")
    is_kept = is_mirrored(launch.job) or hosts.keeps_only_output()
    copies = ClassCopies(launch.job, launch.class_folders if is_kept else [], preflight.say)
    copies.fetch()
    if _has_finished(preflight) and launch.lacks_class_images:
        listener(events.Finished())
        return Pictures([], "The run has finished, so its class images are not made again.")

    def keep_and_tell(event: events.Event) -> None:
        copies.follow(event)
        listener(event)

    supervisor = Supervisor(launch, keep_and_tell)
    try:
        outcome = supervisor.run()
    finally:
        hosts.require_mounted(preflight.output)
        copies.store(is_complete=True)
    listener(outcome)
    if outcome.stopped:
        raise StoppedByUser("Stopped. The class images so far are kept; run the cell again for the rest.")
    made = supervisor.class_images
    own = {
        str(Path(photo.source, photo.file)): photo
        for photos in launch.report.own_class_images.values()
        for photo in photos
    }
    heading = f"{len(made.paths)} class images: {made.generated} generated, {made.reused} reused."
    return Pictures(made.paths, heading, lambda path: launch.report.crop(own[str(path)]) if str(path) in own else None)


def _has_finished(preflight: Preflight) -> bool:
    try:
        return preflight.is_finished()
    except UserError:  # the job has changed, which is for `train` to refuse
        return False


def _already_finished(preflight: Preflight) -> Run:
    run, steps = Run(preflight.output), preflight.job.steps
    preflight.say_about_settings()
    if hosts.is_main_process():
        run.export(steps, on_event=preflight.listener)  # makes it again, if it is damaged or gone
    preflight.listener(past.earlier([run.path], run.record, steps))
    preflight.say(f"{preflight.output} has already done its {steps} steps. Raise steps to train on.")
    preflight.listener(events.Finished())
    run.resumed_from, run.class_images = steps, {"generated": 0, "reused": sum(run.class_images.values())}
    return run


def _train(preflight: Preflight, launch: Launch, record: Record) -> Run:
    keeper, listener = _begin(preflight, launch, record), preflight.listener
    if record.leg.start:
        listener(past.earlier(keeper.copies, record, record.leg.start))
    preflight.say(launch.report.summary())
    supervisor = Supervisor(launch, listener, keeper)
    try:
        outcome = supervisor.run()
    except KeyboardInterrupt:
        if keeper.mirror:
            keeper.mirror.abandon()
        raise
    except Exception:
        if keeper.mirror and not _finish(keeper.mirror, listener):
            preflight.say(str(_not_delivered(keeper.mirror)))
        raise
    if keeper.mirror and not _finish(keeper.mirror, listener):
        raise _not_delivered(keeper.mirror)
    run = Run(preflight.output)
    if outcome.stopped:
        preflight.say(_after_stopping(supervisor.step, run.step, launch.job.steps))
    listener(outcome)
    return run


def _begin(preflight: Preflight, launch: Launch, record: Record) -> Keeper:
    job, output, history, say = launch.job, preflight.output, preflight.history, preflight.say
    if warning := hosts.loss_warning(output):
        say(warning)
    for folder in orphans(history):
        say(
            f"An earlier run in {output} left saved steps in {folder}. Keep that folder if you moved the run, and"
            " delete it if the run is no longer wanted."
        )
    if any(photo.written_by for photo in launch.report.photos) and not model_captions.file_of(job).exists():
        model_captions.save(job, model_captions.read(job))  # they were another run's
    mirrored = is_mirrored(job) and not hosts.launched_processes()
    folder = working_folder(history, record) if mirrored else output
    if mirrored:
        try:
            record.kept_photos = record.kept_photos | keep_photos(job, launch.report, say)
        except OSError as error:
            say(f"The photos could not be copied to {output} ({error}). Keep them yourself.")
    try:
        data_set.store(launch.resolved.data, output)
    except OSError as error:
        say(f"The data set could not be stored in {output} ({error}). Scoring will need the photos themselves.")
    if failed := _gather(preflight, record, [other for other in history.folders[1:] if other != folder]):
        say(str(_not_delivered(failed)))
    keeper = Keeper(record, folder, list(dict.fromkeys([*history.folders, folder])))
    if mirrored:
        record.save(folder)
        keeper.mirror = Mirror(job, folder, record, history, launch.class_folders)
        keeper.mirror.start()
    elif hosts.keeps_only_output():
        keeper.class_copies = ClassCopies(job, launch.class_folders, say)
        keeper.class_copies.fetch()
    return keeper


def _gather(preflight: Preflight, record: Record, idle: list[Path]) -> Mirror | None:
    """Make `record`'s history the run's, and empty the `idle` working copies into it.

    Returns the mirror of one that could not be emptied, if that has work which the run's folder lacks.
    """
    job, history = preflight.job, preflight.history
    resuming.prepare_folders(history, record, job.training_method.has_small_state, preflight.say)
    failed = None
    for folder in idle:
        mirror = Mirror(job, folder, record, history, [])
        if not _finish(mirror, preflight.listener) and not _has_all_of(preflight.output, folder):
            failed = mirror
    return failed


def _has_all_of(output: Path, work: Path) -> bool:
    there, here = History([output]), History([work])
    return there.step >= here.step and (there.is_finished or not here.is_finished)


def _finish(mirror: Mirror, listener: events.Listener) -> bool:
    """Bring everything to the run's folder, and return whether that worked."""
    listener(events.Progress(Stage.MIRRORING))
    done = mirror.finish()
    for event in mirror.take_news():
        listener(event)
    if done and hosts.on_colab():
        listener(
            events.Notice("Drive uploads in the background. Run nbtrain.flush_drive() before you end this runtime.")
        )
    return done


def _not_delivered(mirror: Mirror) -> NotDeliveredError:
    history = History([mirror.work], record=mirror.record)
    export = history.entry(mirror.job.training_method.usual_layout, history.step, history.check)
    weights = f"The weights are at {export.path}, and the run is" if export else "The run is"
    return NotDeliveredError(
        f"The run could not be copied to {mirror.output} ({mirror.problem}). {weights} in {mirror.work}, which lasts"
        " only as long as this machine's disk. Run the job again once the folder is back and has room, which copies"
        f" it. Or download or push it from nbtrain.Run({str(mirror.work)!r}).",
        mirror.work,
    )


def _after_stopping(trained: int, saved: int, steps: int) -> str:
    if trained > saved:
        kept = f"only step {saved} is saved" if saved else "nothing is saved"
        return f"Stopped at step {trained} of {steps}, but {kept}. Run the job again to go on from step {saved}."
    return f"Stopped at step {saved} of {steps}. Run the job again to continue."
