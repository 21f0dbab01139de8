"""Write a caption for a photo with any image-to-text model that transformers can load."""

from __future__ import annotations

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import transformers
from PIL import Image

from nbtrain.core.errors import UserError, summary
from nbtrain.core.text import tidy
from nbtrain.models.downloads import weight_files
from nbtrain.worker.devices import DTYPES

_SIDE = 512
_MAX_TOKENS = 48
_TASK_PROMPTS = {"florence2": "<CAPTION>", "paligemma": "<image>caption en"}
_PICTURE = r"(?:image|picture|photo(?:graph)?)"
# The filler that opens a sentence, such as "In this image we can see " or "The photo shows a picture of ".
_OPENING = re.compile(
    rf"(?i)^(?:(?:(?:in|at|on) the \w+(?: side)? of|in) (?:this|the) {_PICTURE},? ?)?"
    rf"(?:(?:we|i|you) can (?:also )?(?:see|observe)|there (?:is|are)|here (?:is|are)|(?:this|it) is"
    rf"|(?:this|the) {_PICTURE} (?:shows|depicts|features|contains|captures|displays|presents|is of|is))? ?"
    rf"(?:an? (?:close-up )?{_PICTURE} of )?"
)
# A word that says where the subject is, as in "a dog on a sofa".
_A_PLACE = re.compile(r"\b(on|in|at|against|under|near|beside|inside|background)\b")
# A sentence that names the place first, as in "On the left side, there is a tree".
_PLACE_FIRST = re.compile(r"(?i)^((?:in|at|on) the \w+(?: side)?),? (?:there (?:is|are)|(?:we|i) can see) (.+)")
# The space that some tokenizers leave before punctuation, as in "a dog 's bowl , red".
_STRAY_SPACE = re.compile(r" (?=[,.]|['’]s\b)")
# The space between sentences, as in "A dog. It sits."
_SENTENCE_BREAK = re.compile(r"(?<=[.!?]) ")
# The last clause of a text, or else its last word: ", with a re" in "a dog, with a re".
_UNFINISHED_END = re.compile(r"(,[^,]*| \S*)$")
_WITHOUT_MARKUP = str.maketrans("", "", '*#"')


class Describer:
    """A captioning model, with or without a chat template."""

    def __init__(self, folder: Path, device: torch.device, precision: str) -> None:
        try:
            self.processor = transformers.AutoProcessor.from_pretrained(folder, trust_remote_code=False)
            self.model = transformers.AutoModelForImageTextToText.from_pretrained(
                folder,
                dtype=DTYPES[precision],
                variant=weight_files([file.name for file in folder.iterdir()])[1],
                device_map={"": device} if device.type == "cuda" else None,
                trust_remote_code=False,
            ).to(device)
            # Some older models have no processor, and get their tokenizer for one.
            self.prepare: Any = getattr(self.processor, "image_processor", None)
            if not self.prepare:
                self.prepare = transformers.AutoImageProcessor.from_pretrained(folder)
        except (ImportError, ValueError, KeyError, OSError) as error:
            raise UserError(
                f"transformers cannot load this caption_model: {summary(error)} Install what that names, or choose"
                " another; a model's own code is never run."
            ) from None
        self.chats = bool(getattr(self.processor, "chat_template", None))
        with suppress(AttributeError):  # one look at the whole picture is enough, and several times as fast
            self.prepare.do_image_splitting = False
        if precision == "fp16" and (last_layer := self.model.get_output_embeddings()):
            last_layer.register_forward_hook(_require_finite)

    @torch.no_grad()
    def describe(self, image: Image.Image, noun: str) -> str:
        """Return a caption. If `noun` names the subject's class, the caption is about its pose and surroundings."""
        image.thumbnail((_SIDE, _SIDE))
        if not self.chats:
            return self._answer(image, noun, "")
        opening = "A picture of"
        if noun:
            article = "an" if noun[0] in "aeiou" else "a"
            opening = f"A photo of {article} {noun}"
        caption = self._answer(image, noun, opening)
        if not _A_PLACE.search(caption):  # a small model often stops at the subject
            caption = self._answer(image, noun, f"A photo of {caption}. The background is")
        return caption

    def _answer(self, image: Image.Image, noun: str, opening: str) -> str:
        """Run the model once. A chat model has to continue from `opening`, which keeps it to the point."""
        inputs = self._inputs(image, noun, opening).to(self.model.device, self.model.dtype)
        tokens = self.model.generate(**inputs, max_new_tokens=_MAX_TOKENS, do_sample=False)[0]
        answer = tokens
        if "input_ids" in inputs:  # some models repeat the prompt before their answer
            prompt = inputs["input_ids"][0]
            if tokens[: len(prompt)].equal(prompt):
                answer = tokens[len(prompt) :]
        text = self.processor.decode(answer, skip_special_tokens=True)
        return as_caption(f"{opening} {text}", is_cut=len(answer) >= _MAX_TOKENS)

    def _inputs(self, image: Image.Image, noun: str, opening: str) -> Any:
        if not self.chats:
            if task := _TASK_PROMPTS.get(self.model.config.model_type):
                return self.processor(images=image, text=task, return_tensors="pt")
            return self.prepare(images=image, return_tensors="pt")
        asked_for = "what is shown, and where,"
        if noun:
            asked_for = f"the {noun}'s pose, the place and the light"
        question = f"Describe {asked_for} in one short sentence."
        turn = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": question}]}
        chat = self.processor.apply_chat_template([turn], add_generation_prompt=True)
        if not chat[-1].isspace():
            chat += " "
        text = chat + opening
        first = self.processor.tokenizer.bos_token
        options = {"add_special_tokens": not (first and text.startswith(first)), "return_tensors": "pt"}
        return self.processor(text=text, images=[image], **options)


def as_caption(answer: str, is_cut: bool = False) -> str:
    """Turn a model's answer into clauses between commas, without the words that only say that this is a picture.

    If the answer was cut off at the token limit, its unfinished end is dropped.
    """
    text = _STRAY_SPACE.sub("", tidy(answer.translate(_WITHOUT_MARKUP)))
    sentences = [sentence for sentence in _SENTENCE_BREAK.split(text) if sentence]
    if is_cut and sentences and sentences[-1][-1] not in ".!?":
        if len(sentences) > 1:
            sentences.pop()
        else:
            sentences = [_UNFINISHED_END.sub("", sentences[0])]

    clauses = []
    for sentence in sentences:
        clause = _PLACE_FIRST.sub(lambda place: f"{place[2]} {place[1].lower()}", sentence.rstrip(".!?"))
        clause = _OPENING.sub("", clause)
        if clause:
            clauses.append(clause[0].lower() + clause[1:])
    return ", ".join(dict.fromkeys(clauses))


def _require_finite(_layer: object, _inputs: object, logits: torch.Tensor) -> None:
    if logits.isnan().any():
        raise UserError("This caption_model overflows in fp16, and has no room in fp32. Choose a smaller one.")
