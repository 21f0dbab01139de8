"""What can be wrong with a caption: no trigger word, or more tokens than the model reads."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from nbtrain.core.job import Concept
from nbtrain.data.photos import Photo
from nbtrain.models.base import Base
from nbtrain.models.fetch import caption_tokenizer

_FILLER = frozenset(
    [
        "a",
        "an",
        "the",
        "of",
        "in",
        "on",
        "with",
        "by",
        "photo",
        "photograph",
        "picture",
        "image",
        "portrait",
        "painting",
        "drawing",
        "style",
        "close-up",
    ]
)
_MOST_TAGS, _LONGEST_TAG = 500, 300
_CLIP_WORD = r"'s|'t|'re|'ve|'m|'ll|'d|\p{L}+|\p{N}|[^\s\p{L}\p{N}]+"


def trigger_word(concept: Concept) -> str | None:
    """The given trigger, or the first word of the prompt that is neither filler nor in the class prompt."""
    common = _FILLER | set(_words((concept.class_prompt or "").casefold()))
    return concept.trigger or next(
        (word for word in _words(concept.prompt or "") if word.casefold() not in common), None
    )


def has_word(caption: str, word: str) -> bool:
    return re.search(_whole(word.casefold()), caption.casefold()) is not None


def replace_word(text: str, old: str, new: str) -> str:
    return re.sub(_whole(old), lambda _: new, text, flags=re.IGNORECASE)


def common_tags(photos: list[Photo]) -> dict[str, int]:
    """The captions' parts between commas, with the number of photos that have each."""
    tags = (dict.fromkeys(part.strip() for part in photo.caption.split(",")) for photo in photos)
    return dict(Counter(tag for own in tags for tag in own if 0 < len(tag) <= _LONGEST_TAG).most_common(_MOST_TAGS))


def cut_off_warnings(photos: list[Photo], base: Base) -> list[tuple[str, str]]:
    remark_on = cut_off_remarks(base)
    return [(photo.file, remark) for photo in photos if (remark := remark_on(photo.caption))]


def cut_off_remarks(base: Base) -> Callable[[str], str]:
    """Without the model's tokenizer, each word and sign counts as one token, which can only be too few."""
    token_starts, limit = _tokenizer(caption_tokenizer(base)), base.spec.caption_limit[1]

    def remark_on(caption: str) -> str:
        starts = token_starts(caption)
        if len(starts) <= limit:
            return ""
        lost = caption[starts[limit] :]
        shown = lost if len(lost) <= 80 else f"{lost[:40]} ... {lost[-35:]}"
        return f'its caption is cut off after {limit} tokens; the model will not see "{shown}"'

    return remark_on


def _whole(word: str) -> str:
    return rf"(?<![a-z0-9]){re.escape(word)}(?![a-z0-9])"


def _words(text: str) -> list[str]:
    return re.findall(r"[\w-]+", text)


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
