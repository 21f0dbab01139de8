"""Carry out `train` and `cache_priors`: check the job, lock and prepare its folder, and start a supervisor."""

from __future__ import annotations

from pathlib import Path

from PIL import Image

from nbtrain import events
from nbtrain.core import hosts
from nbtrain.core.errors import NotDeliveredError, StoppedByUser, UserError
from nbtrain.core.pictures import Pictures
from nbtrain.data.captions import model_captions
from nbtrain.data.report import Report
from nbtrain.events import Stage
from nbtrain.kernel.preflight import Launch, Preflight
from nbtrain.kernel.run import Run
from nbtrain.kernel.run_writer import RunWriter
from nbtrain.kernel.supervisor import Supervisor
from nbtrain.mirroring.class_images import ClassImageBackup
from nbtrain.mirroring.kept_photos import keep_photos
from nbtrain.mirroring.mirror import Mirror, is_mirrored
from nbtrain.mirroring.working_copies import open_history, orphans, working_folder
from nbtrain.runs import data_set, replay, resuming
from nbtrain.runs.history import History
from nbtrain.runs.lock import locked
from nbtrain.runs.record import Record
from nbtrain.settings.job import Job


def train(job: Job, listener: events.Listener, from_step: int | None = None) -> Run:
    """Train the job, or resume the run in its output folder. A run that has finished is only returned."""
    while True:
        preflight = Preflight(job, listener, from_step)
        carry_out = _tidy_finished_run if preflight.is_finished() else _lock_and_train
        run = carry_out(preflight)
        if run is not None:
            return run
        preflight.say(f"{preflight.output} has changed in the meantime, so the job is checked against it again.")


def cache_priors(job: Job, listener: events.Listener) -> Pictures:
    """Generate the class images that the job lacks, and return all of its class images."""
    if not job.preserves_prior:
        return Pictures([], "The job has no class_prompt, so it needs no class images.")
    preflight = Preflight(job, listener)
    launch = preflight.launch()
    if not launch.job.num_class_images and not any(launch.report.own_class_images.values()):
        listener(events.Finished())
        return Pictures([], "This job protects the class on your own photos, so it needs no class images.")

    folders_to_back_up = []
    if is_mirrored(launch.job) or hosts.keeps_only_output():
        folders_to_back_up = launch.class_folders
    backup = ClassImageBackup(launch.job, folders_to_back_up, preflight.say)
    backup.restore()
    if _has_finished(preflight) and launch.lacks_class_images:
        listener(events.Finished())
        return Pictures([], "The run has finished, so its class images are not made again.")

    def back_up_and_forward(event: events.Event) -> None:
        backup.on_event(event)
        listener(event)

    supervisor = Supervisor(launch, back_up_and_forward)
    try:
        outcome = supervisor.run()
    finally:
        hosts.require_mounted(preflight.output)
        backup.store(is_complete=True)
    listener(outcome)
    if outcome.stopped:
        raise StoppedByUser("Stopped. The class images so far are kept; run the cell again for the rest.")
    return _as_pictures(supervisor.class_images, launch.report)


def _as_pictures(class_images: events.ClassImages, report: Report) -> Pictures:
    """Return the class images for display, with the user's own cropped as the model sees them."""
    own_images = {}
    for photos in report.own_class_images.values():
        for photo in photos:
            own_images[str(Path(photo.source, photo.file))] = photo

    def cropped(path: Path) -> Image.Image | None:
        if str(path) in own_images:
            return report.crop(own_images[str(path)])
        return None

    count = len(class_images.paths)
    heading = f"{count} class images: {class_images.generated} generated, {class_images.reused} reused."
    return Pictures(class_images.paths, heading, cropped)


def _has_finished(preflight: Preflight) -> bool:
    try:
        return preflight.is_finished()
    except UserError:  # the job has changed, which is for `train` to refuse
        return False


def _folder_has_changed(preflight: Preflight) -> bool:
    """Return whether the run has moved on since it was checked, as it may during a download or a wait for the lock."""
    return open_history(preflight.output, thorough=True).version != preflight.history.version


def _tidy_finished_run(preflight: Preflight) -> Run | None:
    """Deliver what a finished run still has in working copies, and return it. None if the folder has changed."""
    history = preflight.history
    if resuming.is_tidy(history) or not hosts.is_main_process():
        return _report_finished_run(preflight)
    with locked(preflight.output, preflight.say):
        if _folder_has_changed(preflight):
            return None
        failed = _merge_copies(preflight, history.require_record(), history.folders[1:])
        if failed:
            raise _not_delivered(failed)
        return _report_finished_run(preflight)


def _report_finished_run(preflight: Preflight) -> Run:
    run = Run(preflight.output)
    steps = preflight.job.steps
    preflight.say_about_settings()
    if hosts.is_main_process():
        run.export(steps, on_event=preflight.listener)  # makes it again, if it is damaged or gone
    preflight.listener(replay.progress_until([run.path], run.record, steps))
    length = "minutes" if preflight.resolved.time_budget else "steps"
    preflight.say(f"{preflight.output} has already done its {steps} steps. Raise {length} to train on.")
    preflight.listener(events.Finished())
    run.resumed_from = steps
    run.class_images = {"generated": 0, "reused": sum(run.class_images.values())}
    return run


def _lock_and_train(preflight: Preflight) -> Run | None:
    """Train, and return the run. Return None, without training, if the folder has changed since it was checked."""
    launch = preflight.launch()
    record = preflight.next_record(launch)
    if not hosts.is_main_process():  # under torchrun, the first process holds the lock for all
        writer = RunWriter(record, preflight.output, preflight.history.folders)
        Supervisor(launch, preflight.listener, writer).run()
        return Run(preflight.output)
    with locked(preflight.output, preflight.say):
        if _folder_has_changed(preflight):
            return None
        return _train(preflight, launch, record)


def _train(preflight: Preflight, launch: Launch, record: Record) -> Run:
    listener = preflight.listener
    writer = _prepare_run(preflight, launch, record)
    if record.segment.start:
        listener(replay.progress_until(writer.copies, record, record.segment.start))
    preflight.say(launch.report.summary(), code="training_set")

    supervisor = Supervisor(launch, listener, writer)
    try:
        outcome = supervisor.run()
    except KeyboardInterrupt:
        if writer.mirror:
            writer.mirror.stop()
        notice = _after_stopping(supervisor.step, open_history(preflight.output).step, launch.job.steps)
        listener(events.Finished(stopped=True))
        raise StoppedByUser(notice.text) from None
    except Exception:
        if writer.mirror and not _finish(writer.mirror, listener):
            preflight.say(str(_not_delivered(writer.mirror)))
        raise
    if writer.mirror and not _finish(writer.mirror, listener):
        raise _not_delivered(writer.mirror)

    run = Run(preflight.output)
    if outcome.stopped:
        listener(_after_stopping(supervisor.step, run.step, launch.job.steps))
    listener(outcome)
    return run


def _prepare_run(preflight: Preflight, launch: Launch, record: Record) -> RunWriter:
    """Store the record and the data set, and start the mirror if the job has one. The caller holds the lock."""
    job = launch.job
    output = preflight.output
    history = preflight.history
    say = preflight.say
    warning = hosts.loss_warning(output)
    if warning:
        say(warning)
    for orphan in orphans(history):
        say(
            f"An earlier run in {output} left saved steps in {orphan}. Keep that folder if you moved the run, and"
            " delete it if the run is no longer wanted.",
            code="orphaned_steps",
        )
    if any(photo.written_by for photo in launch.report.photos) and not model_captions.file_of(job).exists():
        model_captions.save(job, model_captions.read(job))  # they were another run's

    mirrored = is_mirrored(job) and not hosts.launched_processes()
    folder = output
    if mirrored:
        folder = working_folder(history, record)
        try:
            record.kept_photos = record.kept_photos | keep_photos(job, launch.report, say)
        except OSError as error:
            say(f"The photos could not be copied to {output} ({error}). Keep them yourself.")
    try:
        data_set.store(launch.resolved.data, output)
    except OSError as error:
        say(f"The data set could not be stored in {output} ({error}). Scoring will need the photos themselves.")

    idle_copies = [copy for copy in history.folders[1:] if copy != folder]
    failed = _merge_copies(preflight, record, idle_copies)
    if failed:
        say(str(_not_delivered(failed)))

    writer = RunWriter(record, folder, list(dict.fromkeys([*history.folders, folder])))
    if mirrored:
        record.save(folder)
        writer.mirror = Mirror(job, folder, record, history, launch.class_folders)
        writer.mirror.start()
    elif hosts.keeps_only_output():
        writer.class_images = ClassImageBackup(job, launch.class_folders, say)
        writer.class_images.restore()
    return writer


def _merge_copies(preflight: Preflight, record: Record, idle_copies: list[Path]) -> Mirror | None:
    """Make `record` the run's current one, and empty these working copies into the run's folder.

    Return the mirror of one that could not be emptied, if that has steps which the run's folder lacks.
    """
    job = preflight.job
    history = preflight.history
    resuming.prepare_folders(history, record, job.training_method.has_small_state, preflight.say)
    failed = None
    for folder in idle_copies:
        mirror = Mirror(job, folder, record, history, [])
        if not _finish(mirror, preflight.listener) and _is_ahead(folder, preflight.output):
            failed = mirror
    return failed


def _is_ahead(working_copy: Path, output: Path) -> bool:
    delivered = History([output])
    local = History([working_copy])
    return local.step > delivered.step or (local.is_finished and not delivered.is_finished)


def _finish(mirror: Mirror, listener: events.Listener) -> bool:
    """Bring everything to the run's folder, and return whether that worked."""
    listener(events.Progress(Stage.MIRRORING))
    done = mirror.finish()
    for event in mirror.take_events():
        listener(event)
    if done and hosts.on_colab():
        listener(
            events.Notice("Drive uploads in the background. Run nbtrain.flush_drive() before you end this runtime.")
        )
    return done


def _not_delivered(mirror: Mirror) -> NotDeliveredError:
    history = History([mirror.working_copy], record=mirror.record)
    export = history.entry(mirror.job.training_method.usual_layout, history.step, history.check)
    where = f"The run is in {mirror.working_copy}"
    if export:
        where = f"The weights are at {export.path}, and the run is in {mirror.working_copy}"
    return NotDeliveredError(
        f"The run could not be copied to {mirror.output} ({mirror.problem}). {where}, which lasts"
        " only as long as this machine's disk. Run the job again once the folder is back and has room, which copies"
        f" it. Or download or push it from nbtrain.Run({str(mirror.working_copy)!r}).",
        mirror.working_copy,
    )


def _after_stopping(trained: int, saved: int, steps: int) -> events.Notice:
    if trained > saved:
        kept = "nothing is saved"
        if saved:
            kept = f"only step {saved} is saved"
        text = f"Stopped at step {trained} of {steps}, but {kept}. Run the job again to go on from step {saved}."
        return events.Notice(text, code="stopped_unsaved")
    return events.Notice(f"Stopped at step {saved} of {steps}. Run the job again to continue.", code="stopped")
