"""Implement LoRA and DoRA: the adapter, its layer and its switch. Weights have peft's names, as checkpoints do."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from nbtrain.loras import layouts
from nbtrain.loras.fitting import open_lora
from nbtrain.loras.matrices import Adapters, Matrices, added_up
from nbtrain.loras.shapes import shapes_for
from nbtrain.loras.stacks import Stack, open_stack
from nbtrain.models.base import Base, LoraShape
from nbtrain.runs.record import diffusers_twin
from nbtrain.settings.job import Job
from nbtrain.worker import meter
from nbtrain.worker.adapters.weights import layers_of, stable_name
from nbtrain.worker.fp16 import products
from nbtrain.worker.seeds import generator_for
from nbtrain.worker.tensorfiles import write_tensors

_DOWN = ".lora_A.weight"
_UP = ".lora_B.weight"
_MAGNITUDE = ".lora_magnitude_vector.weight"


class Lora:
    """The `Adapter` that adds the product of two thin matrices to each targeted layer's weight."""

    def __init__(self, job: Job, base: Base) -> None:
        self.job = job
        self.base = base

    def attach(self, parts: nn.Module) -> None:
        """Wrap each layer that the job targets in a `LoraLayer`."""
        attach(parts, shapes_for(self.job, self.base, layers_of(parts)))

    def initialise(self, weights: Mapping[str, Tensor]) -> None:
        """Fill the down matrices from the job's seed."""
        initialise(weights, self.job.seed)

    def switch(self, module: nn.Module, dtype: torch.dtype) -> LoraSwitch:
        """Return the switch for the LoRA layers in `module`."""
        return LoraSwitch(module, dtype)

    def attach_stored(self, parts: nn.Module, stored: Mapping[str, Matrices]) -> None:
        """Wrap the layers that `stored` names, each at its stored rank, and copy the matrices in."""
        attach(parts, {name: matrices.shape for name, matrices in stored.items()})
        _load_layers(parts, stored.get)

    def detach(self, parts: nn.Module) -> None:
        """Replace every `LoraLayer` with the layer that it wraps."""
        for path, layer in list(parts.named_modules()):
            if isinstance(layer, LoraLayer):
                parts.set_submodule(path, layer.base_layer)

    def merge(self, weight: Tensor, stored: Matrices) -> None:
        """Add the scaled product of the matrices to `weight`. For a DoRA, also give each row its magnitude."""
        change = torch.from_numpy(stored.up) @ torch.from_numpy(stored.down).flatten(1)
        merged = weight.flatten(1) + change * (stored.alpha / stored.rank)
        if stored.lengths is not None:
            merged *= torch.from_numpy(stored.lengths).view(-1, 1) / merged.norm(dim=1, keepdim=True)
        weight.copy_(merged.view(weight.shape))

    def start_from(self, file: Path, parts: nn.Module) -> None:
        """Copy in a LoRA file's matrices, rescaled so that they have the same effect at the job's alpha."""
        fitted = open_lora(file, self.base)
        shapes = shapes_for(self.job, self.base)
        in_file = fitted.shapes

        def read(name: str) -> Matrices | None:
            if name not in in_file:
                return None
            return fitted.matrices(name).with_alpha(shapes[name].alpha)

        _load_layers(parts, read)

    def read_files(self, files: Stack) -> Adapters:
        """Return one LoRA that has the effect of all LoRA layers in the files together."""
        loras = []
        for fitted, strength in open_stack(files, self.base):
            loras.append(({name: fitted.matrices(name) for name in fitted.names_of("lora")}, strength))
        return added_up(loras)

    def read_checkpoint(self, weights: Mapping[str, Tensor]) -> Adapters:
        """Return each layer's matrices. A checkpoint stores no alpha, so that comes from the job."""
        names = [key.removesuffix(_DOWN) for key in weights if key.endswith(_DOWN)]
        downs = {name: weights[name + _DOWN].numpy() for name in names}
        ups = {name: weights[name + _UP].flatten(1).numpy() for name in names}
        layers = {name: (len(ups[name]), *downs[name].shape[1:]) for name in names}
        shapes = shapes_for(self.job, self.base, layers)

        stored = {}
        for name in names:
            magnitudes = None
            if name + _MAGNITUDE in weights:
                magnitudes = weights[name + _MAGNITUDE].flatten().numpy()
            stored[name] = Matrices(downs[name], ups[name], shapes[name].alpha, magnitudes)
        return stored

    def write_file(self, weights: Mapping[str, Tensor], metadata: dict[str, str], file: Path) -> None:
        """Write the LoRA in the layout that image UIs expect for its family."""
        stored = self.read_checkpoint(weights)
        metadata = metadata | self._metadata()
        layout = self.base.spec.lora_layout
        if layout == "kohya":
            _write_arrays(layouts.in_kohyas(stored, self.base), metadata, file)
        else:
            arrays, layout_metadata = layouts.in_diffusers(stored, lengths_for_uis=True)
            if layout == "original":
                arrays = layouts.with_original_names(arrays, self.base)
            _write_arrays(arrays, metadata | layout_metadata, file)
        if self.job.dora:  # diffusers drops the magnitudes from the usual file, so it gets a file of its own
            arrays, layout_metadata = layouts.in_diffusers(stored)
            _write_arrays(arrays, {"format": "pt"} | layout_metadata, diffusers_twin(file))

    def _metadata(self) -> dict[str, str]:
        """Return the keys that describe the network itself."""
        job = self.job
        spec = self.base.spec
        metadata = {
            "modelspec.architecture": f"{spec.architecture(self.base.configs)}/lora",
            "ss_network_dim": str(job.rank),
        }
        if job.conv_rank:
            metadata["ss_network_args"] = json.dumps({"conv_dim": str(job.conv_rank)})
        if spec.lora_layout == "kohya":
            metadata["ss_network_module"] = "networks.lora"
            metadata["ss_network_alpha"] = str(job.alpha)
            metadata["ss_v_parameterization"] = str(self.base.prediction_type == "v_prediction")
        return metadata


class _Weight(nn.Module):
    """One fp32 parameter in a module of its own, so that its name ends in `.weight` as peft's does."""

    def __init__(self, *shape: int, device: torch.device) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(shape, dtype=torch.float32, device=device))


class LoraLayer(nn.Module):
    """A frozen linear layer or convolution, and an fp32 adapter. It acts as its base while `matrices` is None."""

    def __init__(self, base: Any, shape: LoraShape) -> None:
        super().__init__()
        self.base_layer = base
        self.scale = shape.alpha / shape.rank
        self.is_dora = shape.dora
        self.matrices: tuple[Tensor, Tensor] | None = None
        """The down and the scaled up matrix, in the base's dtype."""
        device = next(base.parameters()).device
        rank = shape.rank
        lengths: tuple[int, ...]
        if isinstance(base, nn.Conv2d):
            self.lora_A = _Weight(rank, base.in_channels, *base.kernel_size, device=device)
            self.lora_B = _Weight(base.out_channels, rank, 1, 1, device=device)
            lengths = (1, base.out_channels, 1, 1)
        else:
            self.lora_A = _Weight(rank, base.in_features, device=device)
            self.lora_B = _Weight(base.out_features, rank, device=device)
            lengths = (base.out_features,)
        self.length_correction: Tensor | None = None
        """For a DoRA on a base that nbtrain has quantised: each row's true length over its quantised one."""
        if self.is_dora:
            true_lengths = getattr(base, "true_lengths", None)
            if true_lengths is not None:
                self.length_correction = meter.to_device(true_lengths, device) / self._row_lengths()
            self.lora_magnitude_vector = _Weight(*lengths, device=device)
            self.lora_magnitude_vector.weight.data.copy_(self._row_lengths().view(lengths))

    def forward(self, inputs: Tensor) -> Tensor:
        """Return the base layer's output plus the adapter's."""
        base = self.base_layer
        if self.matrices is None:
            return base(inputs)
        down, up = self.matrices
        if isinstance(base, nn.Conv2d):
            change = functional.conv2d(functional.conv2d(inputs, down, None, base.stride, base.padding), up)
            return self._rescaled(base(inputs) + change, (-1, 1, 1))
        if getattr(base, "in_fp16", False):
            return self._rescaled(products.linear(inputs, base, down, up), (-1,))
        # With two-dimensional inputs, `addmm_` multiplies and adds in place in one kernel.
        rows = inputs.flatten(0, -2)
        return self._rescaled(base(rows).addmm_(rows @ down.T, up.T), (-1,)).unflatten(0, inputs.shape[:-1])

    @torch.no_grad()
    def load(self, down: Tensor, up: Tensor, lengths: Tensor | None) -> None:
        """Copy in stored weights. `lengths` is DoRA's magnitude vector.

        Without it, a DoRA gets the magnitudes at which it acts as the plain LoRA does.
        """
        self.lora_A.weight.copy_(down)
        self.lora_B.weight.copy_(up.view(self.lora_B.weight.shape))
        if not self.is_dora:
            return
        if lengths is None:
            dtype = self.base_layer.weight.dtype
            self.matrices = self.lora_A.weight.to(dtype), (self.lora_B.weight * self.scale).to(dtype)
            lengths = self._row_lengths()
            self.matrices = None
        self.lora_magnitude_vector.weight.copy_(lengths.view(self.lora_magnitude_vector.weight.shape))

    @torch.no_grad()
    def _row_lengths(self) -> Tensor:
        """Return the norm of each output row of the weight, with the adapter added if it is switched on.

        Rounding changes a row's norm by a percent or so. That is taken out, since the file is used on the true weights.
        """
        weight = self.base_layer.weight.flatten(1)
        if self.matrices:
            weight = torch.addmm(weight, self.matrices[1].flatten(1), self.matrices[0].flatten(1))
        lengths = torch.linalg.vector_norm(weight, dim=1, dtype=torch.float32)
        if self.length_correction is None:
            return lengths
        return lengths * self.length_correction

    def _rescaled(self, output: Tensor, per_channel: tuple[int, ...]) -> Tensor:
        """Apply DoRA's gain for each output channel. A plain LoRA's output is returned unchanged."""
        if not self.is_dora:
            return output
        # The gain is close to 1, where half precision would round away what was learned.
        excess = (self.lora_magnitude_vector.weight.flatten() / self._row_lengths() - 1).to(output.dtype)
        bias = self.base_layer.bias
        unbiased = output
        if bias is not None:
            unbiased = output - bias.view(per_channel)
        return torch.addcmul(output, unbiased, excess.view(per_channel))


class LoraSwitch:
    """Switch all the LoRA layers of a module on and off together, with a third of peft's operators.

    Under autocast, each of peft's layers casts its two matrices and its input on the way in, and their gradients on the
    way back, and every norm runs through fp32 copies. Here all matrices are cast together, once a pass, and the frozen
    model runs in its own dtype, as it does when it generates images.
    """

    def __init__(self, module: nn.Module, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self.by_scale: dict[float, list[LoraLayer]] = defaultdict(list)
        for layer in module.modules():
            if isinstance(layer, LoraLayer):
                self.by_scale[layer.scale].append(layer)

    def switch_on(self, strength: float = 1.0) -> None:
        """Cast the current weights for one pass. Gradients can flow back to them once."""
        self.switch_off()
        for scale, layers in self.by_scale.items():
            downs = self._cast([layer.lora_A.weight for layer in layers], 1.0)
            ups = self._cast([layer.lora_B.weight for layer in layers], strength * scale)
            for layer, down, up in zip(layers, downs, ups, strict=True):
                layer.matrices = down, up

    def switch_off(self) -> None:
        """Make every layer act as its base, and free the cast weights."""
        for layers in self.by_scale.values():
            for layer in layers:
                layer.matrices = None

    def _cast(self, weights: list[Tensor], factor: float) -> list[Tensor]:
        """Scale and cast all weights in one go, which launches far fewer kernels than one at a time."""
        if factor == 1 and weights[0].dtype == self.dtype:
            return weights
        joined = torch.cat([weight.flatten() for weight in weights])
        sizes = [weight.numel() for weight in weights]
        # One expression, so that the scaled fp32 copy is freed as soon as it has been cast.
        pieces = (joined if factor == 1 else joined * factor).to(self.dtype).split(sizes)
        return [piece.view(weight.shape) for piece, weight in zip(pieces, weights, strict=True)]


def attach(module: nn.Module, shapes: Mapping[str, LoraShape]) -> None:
    """Wrap each layer whose stable name is in `shapes` in a `LoraLayer`."""
    for path, layer in list(module.named_modules()):
        if shape := shapes.get(stable_name(path)):
            module.set_submodule(path, LoraLayer(layer, shape))


@torch.no_grad()
def initialise(weights: Mapping[str, Tensor], seed: int) -> None:
    """Fill the down matrices with Gaussian noise. The up matrices stay zero, so the model starts as its base."""
    for name, weight in weights.items():
        if name.endswith(_DOWN):
            weight.copy_(torch.randn(weight.shape, generator=generator_for(seed, "adapter", name)) / len(weight))


def _load_layers(parts: nn.Module, read: Callable[[str], Matrices | None]) -> None:
    """Copy matrices into each LoRA layer for whose stable name `read` returns some."""
    for path, layer in parts.named_modules():
        if not isinstance(layer, LoraLayer):
            continue
        stored = read(stable_name(path))
        if stored is None:
            continue
        with meter.uncounted():
            lengths = None
            if stored.lengths is not None:
                lengths = torch.from_numpy(stored.lengths)
            layer.load(torch.from_numpy(stored.down), torch.from_numpy(stored.up), lengths)


def _write_arrays(arrays: layouts.Arrays, metadata: dict[str, str], file: Path) -> None:
    write_tensors({key: torch.from_numpy(values) for key, values in arrays.items()}, file, metadata)
