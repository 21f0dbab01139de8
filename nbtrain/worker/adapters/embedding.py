"""Implement textual inversion: vectors that the text encoders read in place of one word.

Such a word's tokens get negative ids. The tokenizers then stay as they are, and CLIP still finds the end of the text at
the highest id.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from nbtrain.data.captions.triggers import trigger_words
from nbtrain.loras.embeddings import NEEDS_EMBEDDING_KEY, SDXL_KEYS, WORD_KEY, Embedding, embedding_beside
from nbtrain.loras.privacy import THUMBNAIL_KEY
from nbtrain.loras.stacks import Stack, open_embeddings
from nbtrain.models.base import Base
from nbtrain.settings.job import Job
from nbtrain.worker.adapters.adapter import Adapter, Switch
from nbtrain.worker.adapters.factored import BranchSwitch
from nbtrain.worker.adapters.weights import stable_name
from nbtrain.worker.families import open_family
from nbtrain.worker.families.chunks import Words
from nbtrain.worker.tensorfiles import write_tensors

_TABLE = "embeddings.token_embedding"
_VECTORS = f".{_TABLE}.vectors"


class WordTable(nn.Module):
    """A frozen table of tokens, and fp32 vectors for the ids -1, -2 and so on."""

    def __init__(self, base: nn.Embedding, vectors: Tensor, words: Words) -> None:
        super().__init__()
        self.base_layer = base
        self.vectors = nn.Parameter(vectors.to(base.weight.device, torch.float32, copy=True))
        self.words = words

    def forward(self, ids: Tensor) -> Tensor:
        """Look each id up."""
        usual = self.base_layer(ids.clamp(min=0))
        own = nn.functional.embedding((-1 - ids).clamp(min=0), self.vectors)
        return torch.where(ids[..., None] < 0, own.to(usual.dtype), usual)


class TextualInversion:
    """The `Adapter` that learns the job's trigger word. A stored layer is one text encoder's vectors and words."""

    def __init__(self, job: Job, base: Base) -> None:
        self.job = job
        self.base = base

    def attach(self, parts: nn.Module) -> None:
        """Give each text encoder the trigger's vectors, which start as those of the job's starting word."""
        [word] = trigger_words(self.job)
        count = self.job.embedding_vectors
        for path, table in _tables(parts, nn.Embedding):
            ids = [0]
            if self.base.folder:  # a trace has no tokenizer
                tokenizer = open_family(self.base).tokenizers[path.partition(".")[0]]
                ids = tokenizer(self.job.embedding_start or word, add_special_tokens=False).input_ids or ids
            start = table.weight[[ids[index % len(ids)] for index in range(count)]]
            parts.set_submodule(path, WordTable(table, start, {word: _ids(0, count)}))

    def initialise(self, weights: Mapping[str, Tensor]) -> None:
        """Do nothing, since `attach` has given the vectors their first values."""

    def switch(self, module: nn.Module, dtype: torch.dtype) -> Switch:
        """Return a switch that changes nothing: the vectors are read only where their word is."""
        return BranchSwitch(module, WordTable, dtype)

    def attach_stored(self, parts: nn.Module, stored: Mapping[str, tuple[Tensor, Words]]) -> None:
        """Give the text encoders that `stored` names their vectors."""
        for path, table in _tables(parts, nn.Embedding):
            if stable_name(path) in stored:
                parts.set_submodule(path, WordTable(table, *stored[stable_name(path)]))

    def detach(self, parts: nn.Module) -> None:
        """Give the text encoders their plain tables back."""
        for path, table in _tables(parts, WordTable):
            parts.set_submodule(path, table.base_layer)

    def merge(self, weight: Tensor, stored: tuple[Tensor, Words]) -> None:
        """Do nothing, since a model's file has no room for new words."""

    def start_from(self, file: Path, parts: nn.Module) -> None:
        """Copy in the vectors that were trained together with a LoRA, if there are as many."""
        for embedding, _ in open_embeddings(((file, 1.0),), self.base):
            for path, table in _tables(parts, WordTable):
                vectors = torch.from_numpy(embedding.vectors[path.partition(".")[0]])
                if vectors.shape == table.vectors.shape:
                    table.vectors.data.copy_(vectors)

    def read_files(self, files: Stack) -> dict[str, tuple[Tensor, Words]]:
        """Return the vectors of all embeddings among the files, one after another."""
        embeddings = open_embeddings(files, self.base)
        if not embeddings:
            return {}
        words = _words_of([embedding for embedding, _ in embeddings])
        stored = {}
        for part in self.base.spec.text_encoders:
            vectors = [torch.from_numpy(embedding.vectors[part]) * strength for embedding, strength in embeddings]
            stored[f"{part}.{_TABLE}"] = (torch.cat(vectors), words)
        return stored

    def read_checkpoint(self, weights: Mapping[str, Tensor]) -> dict[str, tuple[Tensor, Words]]:
        """Return nothing, since none of it can be merged."""
        return {}

    def write_file(self, weights: Mapping[str, Tensor], metadata: dict[str, str], file: Path) -> None:
        """Write the vectors as diffusers, ComfyUI and A1111 read them."""
        [word] = trigger_words(self.job)
        keys = {"text_encoder": word}
        if len(self.base.spec.text_encoders) > 1:
            keys = SDXL_KEYS
        architecture = f"{self.base.spec.architecture(self.base.configs)}/textual-inversion"
        own = {WORD_KEY: word, "modelspec.architecture": architecture}
        write_tensors({key: weights[part + _VECTORS] for part, key in keys.items()}, file, metadata | own)


class WithEmbedding:
    """An adapter, and an embedding that is trained together with it. Each has a file of its own."""

    def __init__(self, adapter: Adapter[Any], embedding: TextualInversion) -> None:
        self.adapter = adapter
        self.embedding = embedding

    def __getattr__(self, name: str) -> Any:
        return getattr(self.adapter, name)

    def attach(self, parts: nn.Module) -> None:
        """Attach both."""
        self.adapter.attach(parts)
        self.embedding.attach(parts)

    def start_from(self, file: Path, parts: nn.Module) -> None:
        """Start both from a LoRA's file and the embedding beside it."""
        self.adapter.start_from(file, parts)
        self.embedding.start_from(file, parts)

    def write_file(self, weights: Mapping[str, Tensor], metadata: dict[str, str], file: Path) -> None:
        """Write the adapter to `file`, and the embedding beside it."""
        self.adapter.write_file(weights, metadata | {NEEDS_EMBEDDING_KEY: "true"}, file)
        # Only the adapter's file is cleared of private keys when it is published.
        public = {key: text for key, text in metadata.items() if key.startswith("modelspec.") and key != THUMBNAIL_KEY}
        self.embedding.write_file(weights, public, embedding_beside(file))


def words_in(parts: nn.Module) -> Words:
    """Return the words that the text encoders in `parts` have vectors for."""
    return next((table.words for _, table in _tables(parts, WordTable)), {})


def _tables(parts: nn.Module, kind: type[nn.Module]) -> Iterator[tuple[str, Any]]:
    for path, layer in list(parts.named_modules()):
        if path.endswith(_TABLE) and isinstance(layer, kind):
            yield path, layer


def _ids(first: int, count: int) -> list[int]:
    return [-1 - index for index in range(first, first + count)]


def _words_of(embeddings: list[Embedding]) -> Words:
    """Return the ids of each embedding's words. Where two share a word, the first has it."""
    words: dict[str, list[int]] = {}
    first = 0
    for embedding in embeddings:
        count = len(embedding.vectors["text_encoder"])
        for word in embedding.words:
            words.setdefault(word, _ids(first, count))
        first += count
    return words
