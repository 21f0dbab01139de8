"""Tokens of captions and prompts, and what of them the model will not read."""

from __future__ import annotations

import functools
import re
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path

from nbtrain.data.photos import Photo
from nbtrain.models.base import Base
from nbtrain.models.fetch import caption_tokenizer
from nbtrain.settings.job import Job

_UI_SYNTAX = re.compile(
    r"\([^()]{1,200}: ?-?\d*\.?\d+ ?\)|\(\([^()]{1,200}\)\)|<(lora|lyco|hypernet):[^<>]{1,200}>|\bBREAK\b"
    r"|\[[^\[\]|:]{0,100}[|:][^\[\]]{1,100}\]|\bembedding:\S+"
)
_MOST_TAGS, _LONGEST_TAG = 500, 300
_CLIP_WORD = r"'s|'t|'re|'ve|'m|'ll|'d|\p{L}+|\p{N}|[^\s\p{L}\p{N}]+"


def common_tags(photos: list[Photo]) -> dict[str, int]:
    """The captions' parts between commas, with the number of photos that have each."""
    tags = (dict.fromkeys(part.strip() for text in photo.captions for part in text.split(",")) for photo in photos)
    return dict(Counter(tag for own in tags for tag in own if 0 < len(tag) <= _LONGEST_TAG).most_common(_MOST_TAGS))


def token_limit(base: Base, job: Job) -> int:
    return job.caption_tokens if base.spec.reads_in_chunks else base.spec.caption_limit[1]


def cut_off_remarks(base: Base, job: Job, what: str = "its caption") -> Callable[[str], str]:
    """Without the model's tokenizer, each word and sign counts as one token, which can only be too few."""
    limit = token_limit(base, job)
    tokenizer = functools.cache(lambda: tokenizer_of(base))  # slow to load, and short captions do without it

    def remark_on(caption: str) -> str:
        if len(caption.encode()) < limit:
            return ""
        starts = tokenizer()(caption)
        if len(starts) <= limit:
            return ""
        lost = caption[starts[limit] :]
        shown = lost if len(lost) <= 80 else f"{lost[:40]} ... {lost[-35:]}"
        return f'{what} is cut off after {limit} tokens; the model will not see "{shown}"'

    return remark_on


def prompt_warnings(prompts: Iterable[str | None], base: Base, job: Job) -> list[str]:
    """For prompts to draw from."""
    found = []
    for prompt in filter(None, prompts):
        if cut := cut_off_remarks(base, job, "The prompt")(prompt):
            found.append(f"{cut}.")
        if syntax := _UI_SYNTAX.search(prompt):
            found.append(
                f'The prompt holds "{syntax[0][:60]}", which is an image UI\'s syntax. Here it is read as plain'
                " words, so take it out."
            )
    return list(dict.fromkeys(found))


def tokenizer_of(base: Base) -> Callable[[str], list[int]]:
    """Gives the place where each token of a text starts."""
    return _tokenizer(caption_tokenizer(base))


def _tokenizer(folder: Path | None) -> Callable[[str], list[int]]:
    # The tokenizers package alone, since transformers would import torch.
    from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers

    split = pre_tokenizers.Split(Regex(_CLIP_WORD), behavior="removed", invert=True)
    if folder and (folder / "tokenizer.json").is_file():
        tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        tokenizer.no_truncation()
        tokenizer.no_padding()
    elif folder and (folder / "vocab.json").is_file() and (folder / "merges.txt").is_file():
        tokenizer = Tokenizer(
            models.BPE.from_file(str(folder / "vocab.json"), str(folder / "merges.txt"), end_of_word_suffix="</w>")
        )
        tokenizer.normalizer = normalizers.Lowercase()
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split, pre_tokenizers.ByteLevel(add_prefix_space=False)])
    else:
        return lambda text: [start for _, (start, _) in split.pre_tokenize_str(text)]
    return lambda text: [start for start, _ in tokenizer.encode(text, add_special_tokens=False).offsets]
