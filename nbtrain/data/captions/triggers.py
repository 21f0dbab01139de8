"""Find a job's trigger word and class noun, where its settings state them or its prompts leave no doubt."""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Iterable

from nbtrain.core.text import PLACEHOLDER
from nbtrain.settings.job import NO_TRIGGER, Concept, Job

_SMALL_WORDS = "a an the of in on with by my our your his her their this"
_WORDS_FOR_A_PICTURE = "photo photograph picture image portrait painting drawing style close-up"
_FILLER = frozenset([*_SMALL_WORDS.split(), *_WORDS_FOR_A_PICTURE.split()])
# Quality tags, such as "masterpiece", "score_9" or "8k"
_QUALITY_TAG = re.compile(
    r"(?i)(?<![\w-])(score[_ ]\d(_up| up)?|source_\w+|rating[_:]\w+|masterpiece|\w+[ _]quality|(very[ _])?aesthetic"
    r"|very[ _]awa|(absurd|high|hi)[ _-]?res(olution)?|newest|(ultra|highly)[ _-]detailed|(photo)?realistic"
    r"|raw(?= photo)|[48]k|hdr|dslr|n?sfw|year[ _]\d{4})(?![\w-])"
)
_COUNT_TAG = re.compile(r"\d\+?(girl|boy|other)s?|solo|safe|general")  # "1girl"
# The triggers that guides and trainers suggest. They mean nothing else.
_USUAL_TRIGGERS = frozenset(["sks", "zwx", "ohwx", "tok", "ukj", "shs", "xyz", "[v]"])
# A digit in place of a vowel, as in "p3rson". A word without vowels may well be a real one, such as "rpg".
_MADE_UP = re.compile(r"[a-z]+([0134][a-z]+)+\d?")
_TOKEN = re.compile(r"(?:<[\w-]+>)+")  # "<my-cat>", as textual inversion writes it
_WORD = re.compile(rf"{_TOKEN.pattern}|\[[Vv]\]|[\w-]+(?:['’]\w+)*")  # "dog", "O'Malley" or "[V]"
_POSSESSIVE = re.compile(r"['’][sS]$")  # "'s" in "John's"


def trigger_of(concept: Concept) -> str | None:
    """Return the concept's trigger word, or None if it has none or its prompts leave that in doubt."""
    if concept.trigger:
        if concept.trigger.lower() == NO_TRIGGER:
            return None
        return concept.trigger
    candidates = trigger_candidates(concept)
    if len(candidates) == 1:
        return candidates[0]
    return None


def trigger_in(job: Job, concept: Concept) -> str | None:
    """Return the trigger of one of the job's concepts. An instruction for pairs has none, unless the job says."""
    if not job.objective.has_subject and not concept.trigger:
        return None
    return trigger_of(concept)


def trigger_words(job: Job) -> list[str]:
    """Return the triggers of all of the job's concepts."""
    triggers = [trigger_in(job, concept) for concept in job.all_concepts]
    return list(dict.fromkeys(trigger for trigger in triggers if trigger))


def trigger_candidates(concept: Concept) -> tuple[str, ...]:
    """Return the words of the prompt that could be its trigger. More than one is a doubt."""
    return _candidates(concept.prompt or "", concept.class_prompt or "")


def invented_trigger(text: str) -> str | None:
    """Return the word in `text` that was plainly made up to be a trigger, if there is just one."""
    return _invented_among(telling_words(text))


def has_usual_trigger(text: str) -> bool:
    """Return whether `text` holds one of the triggers that guides suggest, such as "sks"."""
    return not _USUAL_TRIGGERS.isdisjoint(_words(text.casefold()))


def folder_trigger(words: str) -> str | None:
    """Return the made-up word in a kohya folder's name. Any other may be private, and a trigger is published."""
    return invented_trigger(words.replace("_", " "))


def telling_words(text: str) -> list[str]:
    """Return the words of a prompt, without filler, quality tags and counting tags such as "1girl"."""
    words = _words(_QUALITY_TAG.sub(" ", text))
    return [word for word in words if word.casefold() not in _FILLER and not _COUNT_TAG.fullmatch(word)]


def class_noun(concept: Concept) -> str:
    """Return what the subject is, as far as the prompts say: "dog" for "a photo of sks dog"."""
    words = _words(concept.class_prompt or "")
    trigger = trigger_of(concept)
    if not words and trigger:
        after_trigger = re.search(
            rf"{_whole_word_pattern(trigger)} ([\w -]+)", concept.prompt or ""
        )  # "dog on grass" after "sks"
        if after_trigger:
            words = list(itertools.takewhile(lambda word: word.casefold() not in _FILLER, _words(after_trigger[1])))
    return " ".join(word for word in words if word.casefold() not in _FILLER and not _QUALITY_TAG.fullmatch(word))


def has_word(caption: str, word: str) -> bool:
    """Return whether the caption holds `word` as a whole, in any letter case."""
    return re.search(_whole_word_pattern(word.casefold()), caption.casefold()) is not None


def replace_word(text: str, old: str, new: str) -> str:
    """Replace `old` wherever it stands as a whole word."""
    return re.sub(_whole_word_pattern(old), lambda _: new, text, flags=re.IGNORECASE)


@functools.lru_cache(maxsize=64)
def _candidates(prompt: str, class_prompt: str) -> tuple[str, ...]:
    if PLACEHOLDER.search(prompt):
        return ()
    class_words = set(_words(class_prompt.casefold()))
    words = [word for word in dict.fromkeys(telling_words(prompt)) if word.casefold() not in class_words]
    invented = _invented_among(words)
    if invented:
        return (invented,)
    return tuple(words)


def _invented_among(words: Iterable[str]) -> str | None:
    words = list(dict.fromkeys(words))
    found = [word for word in words if word.casefold() in _USUAL_TRIGGERS or _TOKEN.fullmatch(word)]
    # Later in a prompt, such a word is as likely to be a product's name.
    if not found and words and _MADE_UP.fullmatch(words[0]):
        found = words[:1]
    if len(found) == 1:
        return found[0]
    return None


def _whole_word_pattern(word: str) -> str:
    """Return a pattern that finds "sks" in "sks_dog", but not in "asks"."""
    return rf"(?<![a-z0-9]){re.escape(word)}(?![a-z0-9])"


def _words(text: str) -> list[str]:
    return [_POSSESSIVE.sub("", word) for word in _WORD.findall(text)]
