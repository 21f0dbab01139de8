"""Implement what LoKr and LoHa share: a branch beside each layer, and LyCORIS' file."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from nbtrain.loras import layouts
from nbtrain.loras.fitting import open_lora
from nbtrain.loras.lycoris import ROLES, Factors
from nbtrain.loras.shapes import shapes_for
from nbtrain.loras.stacks import Stack, open_stack
from nbtrain.models.base import Base, LoraShape
from nbtrain.settings.job import Job
from nbtrain.worker import meter
from nbtrain.worker.adapters.weights import layers_of, stable_name
from nbtrain.worker.seeds import generator_for
from nbtrain.worker.tensorfiles import write_tensors


class Branch(nn.Module):
    """A frozen layer, and fp32 matrices whose product changes its weight. It acts as its base while it is off."""

    def __init__(self, base: nn.Module, shape: LoraShape, rows: np.ndarray | None = None) -> None:
        """`rows` are the layer's own among the outputs, if the matrices are those of a fused layer."""
        super().__init__()
        self.base_layer = base
        self.scale = shape.alpha / shape.rank
        self.is_on = False
        self.rows = None if rows is None else rows.tolist()
        innermost: Any = base
        while hasattr(innermost, "base_layer"):
            innermost = innermost.base_layer
        self.kernel: tuple[int, ...] = getattr(innermost, "kernel_size", ())
        """Empty for a linear layer."""
        self.geometry: dict[str, Any] = {name: getattr(innermost, name, None) for name in ("stride", "padding")}

    @classmethod
    def sizes(cls, shape: LoraShape, weight: tuple[int, ...]) -> dict[str, tuple[int, int]]:
        """Return the size of each matrix, by LyCORIS' name for it."""
        raise NotImplementedError

    @classmethod
    def first_values(cls, role: str, size: torch.Size, generator: torch.Generator) -> Tensor:
        """Return a matrix's first values. Together they must leave the layer as it is."""
        raise NotImplementedError

    def change(self, inputs: Tensor) -> Tensor:
        """Return what the matrices add to the layer's output."""
        raise NotImplementedError

    def add_matrices(self, sizes: Mapping[str, tuple[int, ...]]) -> None:
        """Add a parameter of zeros for each matrix."""
        device = next(self.base_layer.parameters()).device
        for role, size in sizes.items():
            self.register_parameter(role, nn.Parameter(torch.zeros(size, device=device)))

    @torch.no_grad()
    def load(self, factors: Factors) -> None:
        """Copy in stored matrices, so that they have the same effect at this layer's scale."""
        factors = factors.scaled(factors.shape.alpha / factors.shape.rank / self.scale)
        with meter.uncounted():
            for role, matrix in factors.matrices.items():
                self.get_parameter(role).copy_(torch.from_numpy(matrix))

    def forward(self, inputs: Tensor) -> Tensor:
        """Return the base layer's output plus the branch's."""
        output = self.base_layer(inputs)
        if not self.is_on:
            return output
        inputs = inputs.to(output.dtype)
        if torch.is_grad_enabled():
            # What lies between the factors is as large as the output or the weight, and quick to make again.
            change = checkpoint(self.change, inputs, use_reentrant=False, preserve_rng_state=False)
        else:
            change = self.change(inputs)
        if self.rows is not None:
            change = change[..., self.rows]
        return output + change


class BranchSwitch:
    """Switch all layers of one class in a module on and off together. They compute in their inputs' dtype."""

    def __init__(self, module: nn.Module, kind: type[nn.Module], dtype: torch.dtype) -> None:
        self.dtype = dtype
        self.layers: list[Any] = [layer for layer in module.modules() if isinstance(layer, kind)]

    def switch_on(self) -> None:
        """Apply the weights."""
        for layer in self.layers:
            layer.is_on = True

    def switch_off(self) -> None:
        """Make every layer act as its base."""
        for layer in self.layers:
            layer.is_on = False


class FactoredAdapter:
    """The `Adapter` for one kind of `Branch`. A layer's stored form is a list, since several files cannot be added."""

    kind: ClassVar[str]
    branch: ClassVar[type[Branch]]

    def __init__(self, job: Job, base: Base) -> None:
        self.job = job
        self.base = base

    def attach(self, parts: nn.Module) -> None:
        """Give each layer that the job targets a branch."""
        layers = layers_of(parts)
        shapes = shapes_for(self.job, self.base, layers)
        for path, layer in list(parts.named_modules()):
            name = stable_name(path)
            if name in shapes:
                branch = self.branch(layer, shapes[name])
                branch.add_matrices(self.branch.sizes(shapes[name], layers[name]))
                parts.set_submodule(path, branch)

    @torch.no_grad()
    def initialise(self, weights: Mapping[str, Tensor]) -> None:
        """Fill the matrices from the job's seed."""
        for name, weight in weights.items():
            role = name.rpartition(".")[2]
            if role in ROLES[self.kind]:
                weight.copy_(
                    self.branch.first_values(role, weight.shape, generator_for(self.job.seed, "adapter", name))
                )

    def switch(self, module: nn.Module, dtype: torch.dtype) -> BranchSwitch:
        """Return the switch for the branches in `module`."""
        return BranchSwitch(module, self.branch, dtype)

    def attach_stored(self, parts: nn.Module, stored: Mapping[str, list[Factors]]) -> None:
        """Wrap the layers that `stored` names in one branch for each of their factors."""
        for path, layer in list(parts.named_modules()):
            for factors in stored.get(stable_name(path), ()):
                layer = self.branch(layer, factors.shape, factors.rows)
                layer.add_matrices({role: matrix.shape for role, matrix in factors.matrices.items()})
                layer.load(factors)
                parts.set_submodule(path, layer)

    def detach(self, parts: nn.Module) -> None:
        """Replace every branch with the layer that it wraps, from the innermost out."""
        for path, layer in reversed(list(parts.named_modules())):
            if isinstance(layer, self.branch):
                parts.set_submodule(path, layer.base_layer)

    def merge(self, weight: Tensor, stored: list[Factors]) -> None:
        """Add the factors' product to `weight`."""
        for factors in stored:
            weight.copy_(weight + torch.from_numpy(factors.change()).view(weight.shape))

    def start_from(self, file: Path, parts: nn.Module) -> None:
        """Copy in a file's matrices."""
        fitted = open_lora(file, self.base)
        in_file = fitted.shapes
        for path, layer in parts.named_modules():
            if isinstance(layer, self.branch) and stable_name(path) in in_file:
                layer.load(fitted.factors(stable_name(path)))

    def read_files(self, files: Stack) -> dict[str, list[Factors]]:
        """Return the layers of this kind in all the files."""
        stored = defaultdict(list)
        for fitted, strength in open_stack(files, self.base):
            for name in fitted.names_of(self.kind):
                stored[name].append(fitted.factors(name).scaled(strength))
        return dict(stored)

    def read_checkpoint(self, weights: Mapping[str, Tensor]) -> dict[str, list[Factors]]:
        """Return each layer's factors. A checkpoint stores no alpha, so that comes from the job."""
        shapes = shapes_for(self.job, self.base)
        matrices: dict[str, dict[str, np.ndarray]] = defaultdict(dict)
        for key in weights:
            name, _, role = key.rpartition(".")
            if role in ROLES[self.kind]:
                matrices[name][role] = weights[key].numpy()
        return {name: [Factors(shapes[name], own)] for name, own in matrices.items()}

    def write_file(self, weights: Mapping[str, Tensor], metadata: dict[str, str], file: Path) -> None:
        """Write the matrices as LyCORIS does, under the layers' names that image UIs expect for the family."""
        stored = self.read_checkpoint(weights)
        stems = layouts.names_for_uis(stored, self.base)
        layers = self.base.layers
        tensors = {}
        for name, [factors] in stored.items():
            for role, matrix in factors.matrices.items():
                if role == "lokr_w2":  # LyCORIS expects a convolution's kernel sizes here, even if they are 1x1
                    matrix = matrix.reshape(len(matrix), -1, *layers[name][2:])
                tensors[f"{stems[name]}.{role}"] = torch.from_numpy(matrix)
            tensors[f"{stems[name]}.alpha"] = torch.tensor(float(factors.shape.alpha))
        write_tensors(tensors, file, metadata | self._metadata())

    def _metadata(self) -> dict[str, str]:
        job = self.job
        arguments = {"algo": self.kind, "factor": str(job.lokr_factor)}
        if job.conv_rank:
            arguments["conv_dim"] = str(job.conv_rank)
        return {
            "modelspec.architecture": f"{self.base.spec.architecture(self.base.configs)}/lora",
            "ss_network_module": "lycoris.kohya",
            "ss_network_args": json.dumps(arguments),
            "ss_network_dim": str(job.rank),
            "ss_network_alpha": str(job.alpha),
            "ss_v_parameterization": str(self.base.prediction_type == "v_prediction"),
        }
