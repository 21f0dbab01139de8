"""Count the tokens of captions and prompts, and warn of the parts that the model will not read."""

from __future__ import annotations

import functools
import re
from collections import Counter
from collections.abc import Callable, Iterable

from nbtrain.core.prompt_weights import doubt_about
from nbtrain.data.captions.subject_prompts import as_in_a1111
from nbtrain.data.photos import Photo
from nbtrain.models.base import Base
from nbtrain.models.fetch import caption_tokenizer
from nbtrain.settings.job import Job
from nbtrain.settings.preview_prompts import split_options

# Weights in a prompt: "(red:1.3)", "((red))" or "BREAK"
_WEIGHTS = re.compile(r"\([^()]{1,200}: ?-?\d*\.?\d+ ?\)|\(\([^()]{1,200}\)\)|\bBREAK\b")
# What else image UIs interpret: "<lora:x:1>", "[a|b]", "[a:b:0.5]" or "embedding:x"
_UI_SYNTAX = re.compile(r"<(lora|lyco|hypernet):[^<>]{1,200}>|\[[^\[\]()|:]{0,100}[|:][^\[\]]{1,100}\]|\bembedding:\S+")
_MAX_TAGS = 500
_MAX_TAG_LENGTH = 300
# How CLIP splits a text before it looks up tokens: "dog's!" is "dog", "'s" and "!"
_CLIP_WORD = r"'s|'t|'re|'ve|'m|'ll|'d|\p{L}+|\p{N}|[^\s\p{L}\p{N}]+"


def common_tags(photos: list[Photo]) -> dict[str, int]:
    """Return the commonest tags, which are the captions' parts between commas, each with its number of photos."""
    counts: Counter[str] = Counter()
    for photo in photos:
        parts = [part.strip() for caption in photo.captions for part in caption.split(",")]
        counts.update(tag for tag in dict.fromkeys(parts) if 0 < len(tag) <= _MAX_TAG_LENGTH)
    return dict(counts.most_common(_MAX_TAGS))


def token_limit(base: Base, job: Job) -> int:
    """Return how many tokens of a caption the model reads in this job."""
    if base.spec.reads_in_chunks:
        return job.caption_tokens
    return base.spec.caption_limit[1]


def cut_off_checker(base: Base, job: Job, what: str = "its caption") -> Callable[[str], str]:
    """Return a function that gives a warning for a text that is too long, and an empty string for any other.

    Until the model's tokenizer is downloaded, each word and sign counts as one token, which can only be too few.
    """
    limit = token_limit(base, job)
    tokenizer = functools.cache(lambda: tokenizer_of(base))  # slow to load, and short captions do without it

    def warning_for(caption: str) -> str:
        if len(caption.encode()) < limit:  # a token is at least one byte
            return ""
        starts = tokenizer()(caption)
        if len(starts) <= limit:
            return ""
        lost = caption[starts[limit] :]
        if len(lost) > 80:
            lost = f"{lost[:40]} ... {lost[-35:]}"
        return f'{what} is cut off after {limit} tokens; the model will not see "{lost}"'

    return warning_for


def prompt_warnings(prompts: Iterable[str | None], base: Base, job: Job) -> list[str]:
    """Return warnings about the prompts to sample from: those that are cut off, or use an image UI's syntax."""
    cut_off_warning = cut_off_checker(base, job, "The prompt")
    found = []
    for prompt in filter(None, prompts):
        warning = cut_off_warning(prompt)
        if warning:
            found.append(f"{warning}.")
        doubt = base.spec.reads_in_chunks and doubt_about(as_in_a1111(prompt, job))
        if doubt:
            found.append(f"The prompt {doubt}.")
        if split_options(prompt)[1]:
            found.append(
                "Options such as --n work only in preview_prompts. In this prompt they are read as plain words."
            )
        syntax = _UI_SYNTAX.search(prompt)
        if not base.spec.reads_in_chunks:  # only CLIP's families read weights
            syntax = syntax or _WEIGHTS.search(prompt)
        if syntax:
            found.append(
                f'The prompt holds "{syntax[0][:60]}", which is an image UI\'s syntax. Here it is read as plain'
                " words, so take it out."
            )
    return list(dict.fromkeys(found))


def tokenizer_of(base: Base) -> Callable[[str], list[int]]:
    """Return a function that gives the position in a text at which each of the model's tokens starts."""
    # The tokenizers package alone, since transformers would import torch.
    from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers

    folder = caption_tokenizer(base)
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
