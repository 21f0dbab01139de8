"""Derive an architecture's profile from traces.

`python -m nbtrain.worker.profiling.fit [PRESET ...]` rewrites the profiles that ship with nbtrain. Run it after
any change to what a training step allocates.
"""

from __future__ import annotations

import itertools
import json
import math
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, get_args

import numpy as np
import torch
from torch import Tensor, nn

from nbtrain import events
from nbtrain.core.families.catalog import ARCHITECTURES
from nbtrain.core.files import read_json, write_text
from nbtrain.events import Stage
from nbtrain.loras.shapes import shapes_for, targeted
from nbtrain.models.base import Base
from nbtrain.models.describe import describe
from nbtrain.planning import profile
from nbtrain.planning.setup import Setup
from nbtrain.settings.field_types import Targets
from nbtrain.settings.job import Job, ModelJob
from nbtrain.tasks import Channel, FitProfile
from nbtrain.worker import meter
from nbtrain.worker.devices import DTYPES
from nbtrain.worker.families.storage import Nf4Linear
from nbtrain.worker.families.values import Conditioning, Storage
from nbtrain.worker.profiling import dummy_inputs
from nbtrain.worker.profiling.timeline import Timeline, formula, highest, unused_primes
from nbtrain.worker.profiling.trace import FakeJob

_SHARES = 16


class Fitter:
    """Trace one architecture, and turn the traces into the sections of its profile."""

    def __init__(self, job: Job, base: Base) -> None:
        self.job = job
        # The planner allows for quantised files by itself.
        base = replace(base, parts={}, small_files={}, packings={})
        self.base = replace(base, adapters={})
        self.fake = FakeJob(job, base, Setup(base.resolution))
        self.parts = {part: self.fake.part(part, torch.float32) for part in base.spec.weighted_parts}
        self.text_shapes = self.fake.text_shapes
        sizes = [size for part in self.parts.values() for weight in part.parameters() for size in weight.shape]
        sizes += [*itertools.chain(*self.text_shapes.values()), *_joined_sizes(self.base)]
        self.side_prime, self.rank, self.batch = unused_primes(sizes)
        self.latent_side = 16 * self.side_prime
        self.pixels = (base.resolution // base.pixels_per_latent) ** 2

    def common(self) -> dict[str, Any]:
        """Return the sizes of the parts, and the memory and FLOPs of the stages without gradients, in fp32."""
        family = self.fake.context.family
        side = self.latent_side * self.base.pixels_per_latent
        latents = self.base.latent_shape(side, side)
        vae = self.parts["vae"]
        count = self.batch

        def denoise() -> object:
            text = {name: torch.empty(count, *shape) for name, shape in self.text_shapes.items()}
            return family.predict(
                self.parts[self.base.spec.denoiser],
                torch.empty(count, *latents),
                torch.empty(count),
                Conditioning(text, torch.empty(count, 6)),
            )

        stages = {
            "encode": lambda: family.encode_images(vae, torch.empty(count, 3, side, side)),
            "decode": lambda: family.decode(vae, torch.empty(count, *latents)),
            "denoise": denoise,
        }
        found = self._weights()
        for name, run in stages.items():
            with self.fake.running(), torch.no_grad(), self._timeline(*self.parts.values()) as timeline:
                run()
            found[name] = {"peaks": highest(timeline.history(), self.pixels), "flops": formula(timeline.flops)}
            if name != "denoise":  # a VAE's padded pictures have sizes that the primes do not explain
                found[name]["peaks"] = [{"mp": round(np.cumsum(timeline.changes).max() / count / self.latent_side**2)}]
        return found

    def _weights(self) -> dict[str, Any]:
        family = self.fake.context.family
        spec = self.base.spec
        with self.fake.running(), torch.no_grad(), meter.Meter() as text_work:
            for weight in itertools.chain(*(part.parameters() for part in self.parts.values())):
                text_work.count(weight, on_device=False)
            family.encode_text(self.parts, dummy_inputs.tokens(self.fake.context, 1))
        parameters = {name: _count(part) for name, part in self.parts.items()}
        streamlined = family.empty(spec.denoiser, torch.float16)
        self.fake.context.apply_patches(streamlined)
        return {
            "parameters": parameters,
            "streamlining": _count(streamlined) - parameters[spec.denoiser],
            "text_work": text_work.peak,
            "stored": {part: self._forms(part) for part in (spec.denoiser, *spec.text_encoders)},
        }

    def _forms(self, part: str) -> dict[str, dict[str, int]]:
        """Return a part's bytes in each form that it can be stored in, and those of its largest expanded NF4 layer."""
        forms = {}
        storages: dict[str, Storage]
        if part == self.base.spec.denoiser:
            modes = _modes(self.base)
            storages = {"none": "plain", "nf4": "nf4"}
        else:
            modes = ("fp16", "fp32")
            storages = {"none": "plain", "disk": "disk"}
        for mode, (name, storage) in itertools.product(modes, storages.items()):
            module = self.fake.context.family.empty(part, DTYPES[mode], storage, mode == "mixed")
            expanded = []
            for layer in module.modules():
                if isinstance(layer, Nf4Linear) and layer.in_fp16 == (mode == "mixed"):
                    itemsize = 2 if layer.in_fp16 else layer.dtype.itemsize
                    expanded.append(layer.in_features * layer.out_features * itemsize)
            forms[f"{profile.width(mode)} {name}"] = {
                "bytes": sum(weight.nbytes for weight in module.parameters()),
                "expanding": max(expanded, default=0),
            }
        return forms

    def training(self, job: Job, mode: str) -> dict[str, Any]:
        """Return the memory that a pass needs beside the weights, for each number of checkpointed blocks."""
        if job.training_method.has_frozen_base:
            job = job.replace(method="lora")  # the planner works every adapter out from a LoRA's figures
        job = job.replace(
            rank=self.rank,
            targets=profile.targets(job),
            conv_rank=None,
            adapter="lora",
            embedding_vectors=0,
            embedding_start=None,
            train_text_encoder=False,
            prior_teacher=False,
            num_class_images=1,
        )
        setup = Setup(self.latent_side * self.base.pixels_per_latent).in_mode(mode)
        plain, lean = (self._pass(job, replace(setup, gradient_checkpointing=share)) for share in (0.0, 1.0))
        kinds = ["first", "later"]
        if not job.training_method.has_frozen_base:
            kinds.append("in_backward")
        count = len(plain.entered) - 1
        rows = []
        for blocks in sorted({round(count * step / _SHARES) for step in range(_SHARES + 1)}):
            # Each block's backward pass runs on top of what the blocks before it have kept.
            saving = plain.history[plain.entered[blocks]] - lean.history[lean.entered[blocks]]
            peaks = {}
            for kind in kinds:
                moments = [lean.moments(block, kind) for block in [*range(blocks), count]]
                moments += [plain.moments(block, kind) - saving for block in range(blocks, count + 1)]
                peaks[kind] = highest(np.concatenate(moments), self.pixels)
            recomputed = np.zeros_like(saving)
            for block in range(blocks):
                if block in plain.spans:
                    recomputed += plain.block_flops[block]
            rows.append({"blocks": blocks, **peaks, "recomputed": formula(recomputed)})
        flops = {"flops": formula(plain.timeline.flops), "trainable": formula(plain.gradients / 4)}
        return flops | {"checkpointing": rows, "text": self._text(job, setup), "streamlining": plain.streamlining}

    def _pass(self, job: Job, setup: Setup) -> _PassTrace:
        fake = FakeJob(job, self.base, setup, self.text_shapes)
        model = fake.model()
        with fake.running(), self._timeline(model) as timeline:
            trace = _PassTrace(timeline, fake.context.family.blocks(model.denoiser), list(model.trainable.values()))
            model(fake.batch(self.batch)).backward()
            trace.finish()
        if job.training_method.has_frozen_base:
            frozen = sum(weight.numel() for weight in model.parameters() if not weight.requires_grad)
            trace.streamlining = frozen - _count(self.parts[self.base.spec.denoiser])
        return trace

    def _text(self, job: Job, setup: Setup) -> dict[str, Any]:
        if not self.base.spec.trains_text_encoders:
            return {"kept": {}, "trainable": {}}
        fake = FakeJob(job.replace(train_text_encoder=True), self.base, setup, self.text_shapes)
        model = fake.model()
        with fake.running(), self._timeline(model) as timeline, model.autocast():
            model.adapters.switch_on()
            before = timeline.history()[-1]
            kept = model.encode_text(dummy_inputs.tokens(fake.context, self.batch))
            held = timeline.history()[-1] - before
            del kept
        weights = [weight for name, weight in model.trainable.items() if name.startswith("text_encoder")]
        return {
            "kept": formula(held),
            "trainable": formula(np.sum([timeline.vector(weight.numel()) for weight in weights], axis=0)),
        }

    def _timeline(self, *modules: nn.Module) -> Timeline:
        patch = self.base.spec.patch
        joint = None
        if self.base.spec.has_large_text_encoder:  # a transformer
            joint = (self.text_shapes["states"][0], patch**2)
        timeline = Timeline(self.batch, self.side_prime, self.latent_side, self.rank, joint)
        for weight in itertools.chain(*(module.parameters() for module in modules)):
            timeline.count(weight, on_device=False)
        return timeline


class _PassTrace:
    """The timeline of one pass, cut at its blocks. The stretch before any block's backward counts as one more."""

    def __init__(self, timeline: Timeline, blocks: list[nn.Module], weights: list[nn.Parameter]) -> None:
        self.timeline = timeline
        self.count = len(blocks)
        self.streamlining = 0
        self.entered = [0] * (len(blocks) + 1)
        self.block_flops = [timeline.flops] * len(blocks)
        self.gradients = 0 * timeline.flops
        self.arrivals: list[tuple[int, np.ndarray]] = []
        self.starts = [(len(blocks), 0, self.gradients)]
        for index, block in enumerate(blocks):
            block.register_forward_pre_hook(lambda *_, index=index: self._enter(index))
            block.register_forward_hook(lambda _module, _inputs, output, index=index: self._leave(index, output))
        for weight in weights:
            weight.register_post_accumulate_grad_hook(self._add_gradient)

    def finish(self) -> None:
        """Work out each block's span of the timeline, once the backward pass is over."""
        self.history = self.timeline.history()
        self.held = np.zeros_like(self.history)
        for moment, size in self.arrivals:
            self.held[min(moment + 1, len(self.held) - 1)] += size
        self.held = self.held.cumsum(axis=0)
        ends = [start for _, start, _ in self.starts[1:]] + [self.timeline.now]
        self.spans = {block: (start, end, made) for (block, start, made), end in zip(self.starts, ends, strict=True)}

    def moments(self, block: int, kind: str) -> np.ndarray:
        """Return the live bytes at each moment of one block's backward pass.

        A `first` pass starts without gradients, a `later` one finds them all in place, and one `in_backward` frees each
        as soon as it is made.
        """
        if block not in self.spans:
            return self.history[:0]
        start, end, made = self.spans[block]
        if kind == "in_backward":
            return np.asarray((self.history - self.held)[start : end + 1])
        if kind == "later":
            return np.asarray(self.history[start : end + 1] + (self.gradients - made))
        return np.asarray(self.history[start : end + 1])

    def _enter(self, index: int) -> None:
        self.entered[index] = self.timeline.now
        self.block_flops[index] = self.timeline.flops

    def _leave(self, index: int, output: Tensor | tuple[Tensor, ...]) -> None:
        self.entered[-1] = self.timeline.now
        self.block_flops[index] = self.timeline.flops - self.block_flops[index]
        tensor = output[-1] if isinstance(output, tuple) else output
        if tensor.requires_grad:
            tensor.register_hook(lambda _: self.starts.append((index, self.timeline.now, self.gradients)))

    def _add_gradient(self, weight: Tensor) -> None:
        self.arrivals.append((self.timeline.now, self.timeline.vector(weight.nbytes)))
        self.gradients = self.gradients + self.arrivals[-1][1]


def _joined_sizes(base: Base) -> Iterator[int]:
    """Yield the sizes, at rank 1, of the two tensors into which a pass joins all down and all up matrices."""
    layers = base.spec.layers(base.configs)[base.spec.denoiser]
    layers = {f"{base.spec.denoiser}.{path}": shape for path, shape in layers.items()}
    for targets in base.spec.targets:
        shapes = [layers[name] for name in targeted(base, layers, targets, False)]
        up_size = sum(shape[0] for shape in shapes)
        down_size = sum(math.prod(shape[1:]) for shape in shapes)
        yield from filter(None, (up_size, down_size))


def _modes(base: Base) -> tuple[str, ...]:
    if base.spec.denoiser_overflows_in_fp16:
        return ("fp16", "fp32", "mixed")
    return ("fp16", "fp32")


def _count(module: nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters())


def _write(file: Path, sections: dict[str, Any]) -> None:
    lines = [f"{json.dumps(name)}: {json.dumps(section, separators=(',', ':'))}" for name, section in sections.items()]
    write_text(file, "{\n" + ",\n".join(lines) + "\n}\n")


def fit_profile(request: FitProfile, channel: Channel) -> None:
    """Answer a `FitProfile` request, by adding the job's section to its architecture's cached profile."""
    channel.emit(events.Progress(Stage.PROFILING))
    job = request.job
    mode = request.setup.mode
    file = profile.cached_file(request.base)
    fitter = Fitter(job, replace(request.base, reads_source=False, references=0, training_adapter=None))
    known = read_json(file) if file.exists() else fitter.common()
    _write(file, known | {profile.variant(job, mode): fitter.training(job, mode)})


def variants(job: Job, base: Base) -> dict[str, tuple[Job, str]]:
    """Return the job and the precision mode of each training section in a shipped profile."""
    jobs = [job.replace(targets=targets, dora=dora) for dora in (False, True) for targets in get_args(Targets)]
    if base.spec.trains_whole:
        jobs.insert(0, job.replace(method="full"))
    return {profile.variant(*one): one for one in itertools.product(jobs, _modes(base))}


def main() -> None:
    """Rewrite the shipped profiles of the presets on the command line, or of all presets."""
    for preset in sys.argv[1:] or ARCHITECTURES:
        job = ModelJob(model=preset)
        fitter = Fitter(job, describe(job))
        sections = {"architecture": profile.architecture(fitter.base), **fitter.common()}
        traced: dict[object, Any] = {}
        for name, (kind, mode) in variants(job, fitter.base).items():
            # Several choices of targets can come to the same layers.
            work = (kind.method, mode, *shapes_for(kind, fitter.base).items())
            if work not in traced:
                traced[work] = fitter.training(kind, mode)
            sections[name] = traced[work]
            print(preset, name, flush=True)
        _write(profile.SHIPPED / f"{preset}.json", sections)


if __name__ == "__main__":
    main()
