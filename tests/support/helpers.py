import io
import json
import pickle
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import nbtrain
from nbtrain import cli, events
from nbtrain.core.errors import NotDeliveredError
from nbtrain.tasks import Channel
from nbtrain.worker.server import execute

COLOURS = [(220, 40, 40), (40, 170, 60), (40, 80, 220), (240, 210, 40)]


class InlineWorker:
    """Stands in for the worker's process. A listener's KeyboardInterrupt is the stop button."""

    def __init__(self, device="auto", processes=1):
        assert processes == 1
        self.device = device

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        pass

    def run(self, request, listener, on_idle=lambda: None):
        stops = []

        def emit(event):
            try:
                on_idle()
                listener(events.Event.from_json(event.to_json()))
            except KeyboardInterrupt:
                stops.append(True)

        return execute(pickle.loads(pickle.dumps(request)), Channel(emit, lambda: bool(stops)))

    def start(self, request):
        self.run(request, lambda event: None)

    def is_alive(self):
        return True

    def resident_bytes(self):
        return 0

    def close(self):
        if pipeline := sys.modules.get("nbtrain.worker.inference.pipeline"):
            pipeline._loaded.clear()


class Log(list):
    """A listener that keeps every event, and can act once when a step has been reported."""

    def __init__(self, at_step=None, action=None):
        self.at_step, self.action = at_step, action

    def __call__(self, event):
        self.append(event)
        if isinstance(event, events.Step) and event.step == self.at_step:
            self.at_step = None
            (self.action or press_stop)()

    def of(self, kind):
        return [event for event in self if isinstance(event, kind)]

    @property
    def text(self):
        return "\n".join(event.text for event in self.of(events.Notice | events.Recovered))

    @property
    def codes(self):
        return [event.code for event in self.of(events.Notice | events.Recovered)]

    def text_of(self, code):
        return "\n".join(event.text for event in self.of(events.Notice | events.Recovered) if event.code == code)

    @property
    def stages(self):
        return {event.stage for event in self.of(events.Progress)}


def press_stop():
    raise KeyboardInterrupt


def train(job, log=None, **changes):
    return nbtrain.train(job.replace(**changes), Log() if log is None else log)


def tensors(path):
    from safetensors.torch import load_file

    files = sorted(path.glob("*/*.safetensors")) if path.is_dir() else [path]
    return {
        f"{file.parent.name}.{name}" if path.is_dir() else name: value
        for file in files
        for name, value in load_file(file).items()
    }


def identical(first, second):
    ours, theirs = tensors(first.weights), tensors(second.weights)
    return ours.keys() == theirs.keys() and all(ours[name].equal(theirs[name]) for name in ours)


def learned(run):
    """What training changed, as one vector: a LoRA's up matrices, or a full UNet less its base."""
    import torch

    weights = tensors(run.weights)
    if run.job.method == "full":
        start = tensors(nbtrain.practice_model() if run.job.model == "practice" else Path(run.job.model))
        return torch.cat([(weights[name] - start[name]).flatten() for name in sorted(start) if name.startswith("unet")])
    return torch.cat([weights[name].flatten() for name in sorted(weights) if "lora_up" in name or "lora_B" in name])


def distance(first, second):
    """Between what two runs learned, relative to its size."""
    return float((learned(first) - learned(second)).norm() / learned(first).norm())


def pixel_gap(first, second):
    return int(np.abs(np.asarray(first, dtype=int) - np.asarray(second, dtype=int)).max())


def quadrants(colours=COLOURS, size=(96, 96)):
    return Image.fromarray(np.array(colours, dtype=np.uint8).reshape(2, 2, -1)).resize(size, Image.Resampling.NEAREST)


def corner_colours(image):
    return np.array([image.getpixel((image.width * x // 4, image.height * y // 4)) for y in (1, 3) for x in (1, 3)])


def encoded(image, kind="PNG", **options):
    from pillow_heif import register_heif_opener

    register_heif_opener()
    buffer = io.BytesIO()
    image.save(buffer, kind, **options)
    return buffer.getvalue()


def noise_png(seed=0, size=(64, 64)):
    return encoded(
        Image.fromarray(np.random.default_rng(seed).integers(0, 255, (8, 8, 3), dtype=np.uint8)).resize(size)
    )


def write_files(folder, files):
    for name, content in files.items():
        path = Path(folder, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return Path(folder)


def command(capsys, *arguments):
    """Run the command line here. Returns its exit code, its JSON if any, and its standard error."""
    capsys.readouterr()
    code = cli.main([*map(str, arguments), "--json"])
    output, errors = capsys.readouterr()
    return code, json.loads(output) if output else None, errors


def python(code, **options):
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)
    return result


def codes(findings):
    return [finding.code for finding in findings]


def refusal(function, *arguments, **options):
    """Return the findings that the call is refused with."""
    with pytest.raises(nbtrain.UserError) as caught:
        function(*arguments, **options)
    return list(caught.value.findings)


@contextmanager
def refused(code, *values, setting=None, file=None, kind=nbtrain.UserError):
    """Expect an error that has `code`, or a finding that has it, and whose message holds all the `values`.

    With `setting` or `file`, it has to be a finding about that.
    """
    with pytest.raises(kind) as caught:
        yield caught
    error = caught.value
    findings = getattr(error, "findings", ())
    if setting:
        findings = [finding for finding in findings if finding.setting == setting]
    if file:
        findings = [finding for finding in findings if finding.file == file]
    found = codes(findings)
    if not setting and not file:
        found.append(error.code)
    assert code in found, f"{code} is not among {found}: {error}"
    for value in values:
        assert value in str(error), f"{value!r} is not in: {error}"


def undelivered(job, log=None, **changes):
    """Train while the output cannot be written to. Returns the run in its working copy."""
    with pytest.raises(NotDeliveredError) as caught:
        train(job, log, **changes)
    return nbtrain.Run(caught.value.folder)
