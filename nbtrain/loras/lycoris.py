"""Hold one layer of a LoKr or a LoHa as numpy matrices, and read it as LyCORIS stores it."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from nbtrain.loras.matrices import Matrices
from nbtrain.models.base import LoraShape
from nbtrain.settings.defaults import FULL_MATRIX

ROLES = {
    "lokr": ("lokr_w1", "lokr_w1_a", "lokr_w1_b", "lokr_w2", "lokr_w2_a", "lokr_w2_b", "lokr_t2"),
    "loha": ("hada_w1_a", "hada_w1_b", "hada_w2_a", "hada_w2_b", "hada_t1", "hada_t2"),
}
"""By kind, how the names of its tensors end."""
TITLES = {"lora": "LoRA", "lokr": "LoKr", "loha": "LoHa"}


class Tensors(Protocol):
    """One layer's tensors in a file, by their roles."""

    @property
    def keys(self) -> Mapping[str, str]:
        """Return the tensors' names."""

    def shape(self, role: str) -> tuple[int, ...]:
        """Return a tensor's shape."""

    def read(self, role: str) -> np.ndarray:
        """Return a tensor in fp32."""


@dataclass(frozen=True)
class Factors:
    """The matrices whose Kronecker or Hadamard product, times `alpha / rank`, is added to a layer's weight.

    They have LyCORIS' names. All are two-dimensional, with a convolution's kernel as part of their columns.
    """

    shape: LoraShape
    matrices: dict[str, np.ndarray]
    rows: np.ndarray | None = None
    """For a LoKr of a fused layer, the rows of its change that belong to this layer."""

    def change(self) -> np.ndarray:
        """Return the whole change of the weight, as a matrix."""
        one = self.matrices
        if self.shape.kind == "loha":
            change = (one["hada_w1_a"] @ one["hada_w1_b"]) * (one["hada_w2_a"] @ one["hada_w2_b"])
        elif "lokr_w2" in one:
            change = np.kron(one["lokr_w1"], one["lokr_w2"])
        else:
            change = np.kron(one["lokr_w1"], one["lokr_w2_a"] @ one["lokr_w2_b"])
        if self.rows is not None:
            change = change[self.rows]
        return change * np.float32(self.shape.alpha / self.shape.rank)

    def scaled(self, strength: float) -> Factors:
        """Return factors whose change is `strength` times this one's."""
        first = "lokr_w1" if self.shape.kind == "lokr" else "hada_w1_a"
        return replace(self, matrices=self.matrices | {first: self.matrices[first] * np.float32(strength)})

    def as_lora(self, weight: tuple[int, ...]) -> Matrices:
        """Return a LoRA with exactly this effect on a weight of that shape. It has the full rank."""
        change = self.change()
        rows, inputs = change.shape
        if rows <= inputs:
            return Matrices(change.reshape(weight), np.eye(rows, dtype=np.float32), float(rows))
        return Matrices(np.eye(inputs, dtype=np.float32).reshape(inputs, *weight[1:]), change, float(inputs))


def kind_of(roles: Mapping[str, str]) -> str:
    """Return the kind of the adapter whose tensors have these roles."""
    for kind, own_roles in ROLES.items():
        if not roles.keys().isdisjoint(own_roles):
            return kind
    return "lora"


def sizes(stored: Tensors) -> tuple[int, int]:
    """Return the rows and columns of a layer's change. Raises `KeyError` or `ValueError` if its tensors do not fit."""
    if kind_of(stored.keys) == "loha":
        first, second = (_product_size(stored, f"hada_w{number}", f"hada_t{number}") for number in (1, 2))
        if first != second or stored.shape("hada_w1_b")[0] != stored.shape("hada_w2_b")[0]:
            raise ValueError("the two halves differ")
        return first
    small = _product_size(stored, "lokr_w1", "")
    large = _product_size(stored, "lokr_w2", "lokr_t2")
    return small[0] * large[0], small[1] * large[1]


def shape_of(stored: Tensors) -> LoraShape:
    """Return the rank and alpha with which a layer's factors are held."""
    if kind_of(stored.keys) == "loha":
        rank = stored.shape("hada_w1_b")[0]
        return LoraShape(rank, rank * _scale(stored), kind="loha")
    small = _product_size(stored, "lokr_w1", "")
    if "lokr_w2" in stored.keys or "lokr_t2" in stored.keys:
        return LoraShape(FULL_MATRIX, FULL_MATRIX, kind="lokr", small=small)
    rank = stored.shape("lokr_w2_b")[0]
    return LoraShape(rank, rank * _scale(stored), kind="lokr", small=small)


def read_factors(stored: Tensors, rows: np.ndarray) -> Factors:
    """Read one layer's factors. `rows` are those of the stored layer that belong to it."""
    shape = shape_of(stored)
    matrices: dict[str, np.ndarray] = {}
    if shape.kind == "loha":
        for number in (1, 2):
            up, down = _two_matrices(stored, f"hada_w{number}", f"hada_t{number}")
            matrices |= {f"hada_w{number}_a": up[rows], f"hada_w{number}_b": down}
        return Factors(shape, matrices)

    matrices["lokr_w1"] = _one_matrix(stored, "lokr_w1", "")
    if shape.rank == FULL_MATRIX:
        matrices["lokr_w2"] = _one_matrix(stored, "lokr_w2", "lokr_t2") * np.float32(_scale(stored))
    else:
        matrices["lokr_w2_a"], matrices["lokr_w2_b"] = _two_matrices(stored, "lokr_w2", "")
    is_whole_layer = np.array_equal(rows, np.arange(sizes(stored)[0]))
    return Factors(shape, matrices, None if is_whole_layer else rows)


def _scale(stored: Tensors) -> float:
    """Return alpha over the rank. It is 1 without an alpha, and for a LoKr of two full matrices."""
    ranked = [role for role in ("hada_w1_b", "lokr_w2_b", "lokr_w1_b") if role in stored.keys]
    if not ranked or "alpha" not in stored.keys:
        return 1.0
    return float(stored.read("alpha").item()) / stored.shape(ranked[0])[0] or 1.0


def _product_size(stored: Tensors, name: str, core: str) -> tuple[int, int]:
    """Return the size of a matrix that is stored whole, as two, or as two around a Tucker `core`."""
    if name in stored.keys:
        rows, *inputs = stored.shape(name)
        return rows, math.prod(inputs)
    rank, *inputs = stored.shape(f"{name}_b")
    if core in stored.keys:
        up_rank, rows = stored.shape(f"{name}_a")
        inputs += stored.shape(core)[2:]
    else:
        rows, up_rank = stored.shape(f"{name}_a")
    if rank != up_rank or rank == 0:
        raise ValueError("the ranks differ")
    return rows, math.prod(inputs)


def _two_matrices(stored: Tensors, name: str, core: str) -> tuple[np.ndarray, np.ndarray]:
    up = stored.read(f"{name}_a")
    down = stored.read(f"{name}_b")
    if core in stored.keys:
        up = up.T
        down = np.einsum("rshw,si->rihw", stored.read(core), down)
    return up, down.reshape(len(down), -1)


def _one_matrix(stored: Tensors, name: str, core: str) -> np.ndarray:
    if name in stored.keys:
        whole = stored.read(name)
        return whole.reshape(len(whole), -1)
    up, down = _two_matrices(stored, name, core)
    return up @ down
