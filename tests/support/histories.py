"""Two machines take turns at one run on a troubled Drive. Real training, on a tiny model.

A ledger notes what every saved set of weights was really trained with. After each move:
- no byte of the user's has gone;
- the weights that are returned or pushed come from the recorded history, and that is the newest one;
and at the end the run goes on.
"""

import gc
import hashlib
import importlib
import json
import os
import random
import shutil
import tempfile
import threading
from collections import Counter, defaultdict
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from unittest import mock

import hypothesis
import torch
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test

import nbtrain
from nbtrain import UserError, events
from nbtrain.core.errors import NotDeliveredError
from nbtrain.kernel import process
from nbtrain.kernel.preflight import Preflight
from nbtrain.mirroring import mirror
from nbtrain.publishing import hub
from nbtrain.worker.training.trainer import Trainer
from support.drive import Drive, contents, put_contents
from support.helpers import InlineWorker, Log, noise_png, press_stop, tensors, write_files

PHOTOS = {"a.png": noise_png(1), "b.png": noise_png(2), "others/c.png": noise_png(3)}
CLASHING_NAMES = [
    *(f"run-{step}.safetensors" for step in (2, 4, 6)),
    *(f"model-{step}/thesis.txt" for step in (2, 4, 6)),
    *(f"checkpoints/step-{step}/{name}" for step in (2, 4) for name in ("notes.txt", "weights-000.safetensors")),
    *("previews/step-2-0.png", "samples/mine.png", "scores.json", "log.jsonl", "run.json", "manifest/mine.json"),
    *("kept-photos/0/photos/a.png", "class-images/mine.png", "set-aside/run.json"),
]
machines, seeds = st.sampled_from("AB"), st.integers(0, 2**16)
tally = Counter()
"""What happened, over all sequences."""


def mark(weights):
    """Of a set of tensors, whatever their names, and at the precision of a full model's mirror."""
    parts = sorted(tensor.detach().to(torch.float16).numpy().tobytes() for tensor in weights if tensor.ndim)
    return hashlib.sha256(b"".join(parts)).hexdigest()


def recipe(job):
    return (job["seed"], job["alpha"], job["learning_rate"])


def _trained_anywhere(job, log, from_step):
    """Return the run, from its working copy if it has not reached Drive."""
    try:
        return nbtrain.train(job, log, from_step=from_step)
    except NotDeliveredError as error:
        tally["not delivered"] += 1
        return nbtrain.Run(error.folder)


class TwoMachines(RuleBasedStateMachine):
    model = None
    """A tiny model's folder, which whoever runs this sets."""

    def __init__(self):
        super().__init__()
        self.home = Path(tempfile.mkdtemp(prefix="nbtrain-histories-"))
        self.drive = Drive(self.home / "project")
        self.ledger = defaultdict(set)
        """For each set of weights, the recipes of the steps that led to it."""
        self.segments = {}
        self.users_bytes = set(PHOTOS.values())
        self.settings, self.machine = {}, "A"
        for machine in "AB":
            write_files(self.home / machine / "photos", PHOTOS)

    @initialize(method=st.sampled_from(["lora", "lora", "full"]), with_class=st.sampled_from([False, False, True]))
    def choose_a_job(self, method, with_class):
        self.settings = {"method": method, "steps": 4, "learning_rate": 1e-2, "seed": 0, "alpha": 1}
        self.with_class = with_class

    @rule(
        machine=machines,
        change=st.sampled_from(
            [{}, {}, {}, {"steps": 6}, {"steps": 6, "learning_rate": 2e-2}, {"seed": 1, "alpha": 2}, {"mirror": False}]
        ),
        mishap=st.sampled_from(["none", "stop", "kill", "kill", "outage", "go back"]),
        trouble=st.sampled_from([0, 0.1, 0.4, 1]),
        seed=seeds,
    )
    def train(self, machine, change, mishap, trouble, seed):
        chance = random.Random(seed)
        job = self._job(machine, **change)
        with self._turn(machine), ExitStack() as stack:
            log = Log(at_step=chance.randint(1, 4)) if mishap == "stop" else Log()
            if mishap == "kill":
                log = stack.enter_context(self._killed(after=chance.randint(1, 70)))
            if mishap == "outage":
                stack.enter_context(self._outage(after=chance.randint(0, 2)))
            before = contents(self.drive.mount)
            try:
                run = _trained_anywhere(job, log, from_step=2 if mishap == "go back" else None)
            except UserError:
                tally["jobs refused"] += 1
                assert contents(self.drive.mount) == before
            else:
                tally["kills" if mishap == "kill" else "jobs"] += 1
                self.settings |= {name: value for name, value in change.items() if name != "mirror"}
                if run.step and mishap != "kill":
                    assert recipe(run.record.job) == recipe(job.model_dump())
                    self._check_weights(run, None)
                tally["branches"] += "set-aside/branch-" in log.text
        self.drive.upload(chance, trouble)

    @rule(machine=machines, seed=seeds, trouble=st.sampled_from([0, 0.3]))
    def train_on_after_late_files(self, machine, seed, trouble):
        self.drive.upload(random.Random(seed), trouble)
        self.train(machine, {"steps": 6}, "none", 0.4, seed)

    @rule(machine=machines, name=st.sampled_from(CLASHING_NAMES), in_working_copy=st.booleans(), seed=seeds)
    def save_a_file(self, machine, name, in_working_copy, seed):
        content = f"The user's own, {len(self.users_bytes)}".encode()
        with self._turn(machine, by_user=True):
            working = sorted((self.home / machine / "cache/runs").glob("*")) if in_working_copy else []
            with suppress(OSError):
                write_files([*working, self._output][0], {name: content})
                self.users_bytes.add(content)
        self.drive.upload(random.Random(seed), 0.5)

    @rule(machine=machines, seed=seeds)
    def export_and_push(self, machine, seed):
        with self._turn(machine), mock.patch.object(hub, "_push", return_value=hub.Pushed("")) as push:
            if (run := self._open()) and run.steps:
                step = random.Random(seed).choice(run.steps)
                run.push("me/x", step=step)
                self._check_weights(run, step, push.call_args.args[0].weights.path)
                tally["pushes"] += 1

    @rule(machine=machines, with_photos=st.booleans())
    def wipe(self, machine, with_photos):
        for name in ("cache", "photos")[: 1 + with_photos]:
            shutil.rmtree(self.home / machine / name, ignore_errors=True)

    @rule()
    def rename_the_project(self):
        self.drive.rename(self.drive.mount.with_name(f"{self.drive.mount.name}+"))

    def teardown(self):
        try:
            if self.settings:
                self._go_on()
                tally["sequences"] += 1
        finally:
            nbtrain.release()
            shutil.rmtree(self.home)

    def _go_on(self):
        """With the settings that the run shows, and at most the one fix that an error names."""
        with self._turn(self.machine):
            run = self._open()
            own = {name: run.record.job[name] for name in ("seed", "alpha", "learning_rate")} if run else {}
            job = self._job(self.machine, **own, steps=(run.step if run else 0) + 1)
            try:
                run = nbtrain.train(job, Log())
            except UserError as error:
                if "photos at" in str(error) or "Put the pictures back" in str(error):
                    tally["told to upload again"] += 1
                    write_files(job.images, PHOTOS)
                else:
                    assert run is None, error
                    assert "hoose another output" in str(error), error
                    assert self.users_bytes != set(PHOTOS.values()), error
                    tally["told to choose another output"] += 1
                    job = job.replace(output=self.drive.mount / "another")
                    write_files(job.images, PHOTOS)
                run = nbtrain.train(job, Log())
            assert (run.finished, run.step, run.path) == (True, job.steps, Path(job.output))
            self._check_weights(run, None)

    @property
    def _output(self):
        return self.drive.mount / "run"

    def _job(self, machine, **change):
        photos = self.home / machine / "photos"
        prior = {"class_prompt": "a ball", "class_images": photos / "others", "num_class_images": 2}
        settings = {"mirror": True, **self.settings, **(prior if self.with_class else {}), **change}
        small = {"resolution": 16, "rank": 1, "sample_steps": 1, "optimizer": "adamw"}
        often = {"checkpoint_every": 2, "preview_every": 3 if self.with_class else 0}
        return nbtrain.Job(
            model=self.model, images=photos, prompt="sks ball", output=self._output, **small, **often, **settings
        )

    def _open(self):
        with suppress(UserError):
            return nbtrain.Run(self._output)

    def _check_weights(self, run, step, file=None):
        file = file or run.export(step, on_event=Log())
        found = tensors(file)
        weights = [found[name] for name in found if file.is_file() or name.startswith("unet")]
        record = nbtrain.Run(run.path).record
        recorded = tuple(self.segments[record.segment_at(one).id] for one in range(1, (step or run.step) + 1))
        assert recorded in self.ledger[mark(weights)]
        assert {one[:2] for one in recorded} == {recipe(record.job)[:2]}
        tally["weights checked"] += 1

    def _check_newest_is_current(self):
        """No checkpoint that lies whole on Drive is newer than the run's last step."""
        order, whole = list(self.segments), []
        for file in self._output.glob("checkpoints/step-*/state.json"):
            with suppress(OSError, ValueError):
                state = json.loads(file.read_text())
                hashes = {
                    name: hashlib.sha256((file.parent / name).read_bytes()).hexdigest() for name in state["files"]
                }
                whole += [(order.index(state["leg"]), state["step"])] if hashes == state["files"] else []
        if whole:
            run = nbtrain.Run(self._output)
            assert (order.index(run.record.segment_at(run.step).id), run.step) >= max(whole)

    def _users_bytes_in_sight(self):
        folders = (self.drive.mount, self.home / self.machine / "cache/runs")
        return self.users_bytes & {content for folder in folders for content in contents(folder).values()}

    @contextmanager
    def _turn(self, machine, by_user=False):
        self.machine = machine
        self.drive.connect(machine)
        before = self._users_bytes_in_sight()
        with ExitStack() as stack:
            stack.enter_context(mock.patch.dict(os.environ, NBTRAIN_CACHE=str(self.home / machine / "cache")))
            stack.enter_context(mock.patch.multiple(mirror, RETRY_SECONDS=0.005, LAST_TRIES=2))
            stack.enter_context(self._with_ledger())
            self._check_newest_is_current()
            yield
            self._check_newest_is_current()
        assert by_user or before <= self._users_bytes_in_sight()
        self.drive.disconnect(machine)

    @contextmanager
    def _with_ledger(self):
        write, restore, ledger, segments = Trainer.write, Trainer.restore, self.ledger, self.segments

        def noting_restore(trainer, checkpoint):
            restore(trainer, checkpoint)
            trainer.pasts = set(ledger[mark(trainer.weights.values())])
            assert trainer.pasts

        def noting_write(trainer, *arguments):
            now = (recipe(trainer.context.job.model_dump()),)
            pasts = getattr(trainer, "pasts", {()})
            ledger[mark(trainer.weights.values())] |= {past + now * (trainer.step - len(past)) for past in pasts}
            return write(trainer, *arguments)

        def noting_record(preflight, launch):
            record = next_record(preflight, launch)
            segments[record.segment.id] = recipe(launch.job.model_dump())
            return record

        next_record = Preflight.next_record
        with (
            mock.patch.object(process, "Worker", InlineWorker),
            mock.patch.multiple(Trainer, write=noting_write, restore=noting_restore),
            mock.patch.object(Preflight, "next_record", noting_record),
        ):
            yield

    @contextmanager
    def _killed(self, after):
        """The disks are left as they were after that many renames and deletions, by any thread."""
        lock, left, frozen = threading.RLock(), [after], {}
        folders = (self.drive.mount, self.home / self.machine / "cache")

        def counted(call):
            def counting(*arguments, **options):
                with lock:
                    left[0] -= 1
                    if left[0] == 0:
                        frozen.update({folder: contents(folder) for folder in folders})
                    return call(*arguments, **options)

            return counting

        class Hurried(Log):
            def __call__(self, event):
                if frozen and isinstance(event, events.Step):
                    press_stop()

        calls = {name: counted(getattr(os, name)) for name in ("replace", "rename", "unlink", "truncate", "rmdir")}
        with mock.patch.multiple(os, **calls):
            yield Hurried()
        for folder, files in frozen.items():
            put_contents(folder, files)

    @contextmanager
    def _outage(self, after):
        """Drive answers with errors once the mirror has caught up that often."""
        sync, left = mirror.Mirror._sync, iter(range(after))

        def failing(self, final):
            if final or next(left, None) is None:
                raise OSError("Transport endpoint is not connected")
            sync(self, final)

        with mock.patch.object(mirror.Mirror, "_sync", failing):
            yield


def run_sequences(model, count, seed):
    TwoMachines.model = model
    importlib.import_module("nbtrain.worker.dispatch")
    gc.freeze()  # as the worker does
    # A mirror's thread keeps its own time, so a failure need not repeat, and is not shrunk.
    once = hypothesis.settings(
        max_examples=count,
        stateful_step_count=8,
        deadline=None,
        database=None,
        derandomize=False,
        phases=[hypothesis.Phase.generate],
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    run_state_machine_as_test(hypothesis.seed(seed)(TwoMachines), settings=once)
