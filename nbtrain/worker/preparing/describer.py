"""A sentence about a picture, from any image-text model of transformers."""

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

_SIDE, _MOST_TOKENS = 512, 48
_TASK_PROMPTS = {"florence2": "<CAPTION>", "paligemma": "<image>caption en"}
_PICTURE = r"(?:image|picture|photo(?:graph)?)"
_OPENING = re.compile(
    rf"(?i)^(?:(?:(?:in|at|on) the \w+(?: side)? of|in) (?:this|the) {_PICTURE},? ?)?"
    rf"(?:(?:we|i|you) can (?:also )?(?:see|observe)|there (?:is|are)|here (?:is|are)|(?:this|it) is"
    rf"|(?:this|the) {_PICTURE} (?:shows|depicts|features|contains|captures|displays|presents|is of|is))? ?"
    rf"(?:an? (?:close-up )?{_PICTURE} of )?"
)
_A_PLACE = re.compile(r"\b(on|in|at|against|under|near|beside|inside|background)\b")
_PLACE_FIRST = re.compile(r"(?i)^((?:in|at|on) the \w+(?: side)?),? (?:there (?:is|are)|(?:we|i) can see) (.+)")


class Describer:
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
            self.prepare = getattr(
                self.processor, "image_processor", None
            ) or transformers.AutoImageProcessor.from_pretrained(folder)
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
        """With `noun`, what varies around a subject of that class."""
        image.thumbnail((_SIDE, _SIDE))
        if not self.chats:
            return self._answer(image, noun, "")
        caption = self._answer(
            image, noun, f"A photo of {'an' if noun[0] in 'aeiou' else 'a'} {noun}" if noun else "A picture of"
        )
        if not _A_PLACE.search(caption):  # a small model often stops at the subject
            caption = self._answer(image, noun, f"A photo of {caption}. The background is")
        return caption

    def _answer(self, image: Image.Image, noun: str, begun: str) -> str:
        """`begun` is put in a chat model's mouth, to keep it to the point."""
        inputs = self._inputs(image, noun, begun).to(self.model.device, self.model.dtype)
        tokens = self.model.generate(**inputs, max_new_tokens=_MOST_TOKENS, do_sample=False)[0]
        asked = inputs["input_ids"][0] if "input_ids" in inputs else tokens[:0]
        answer = tokens[len(asked) :] if tokens[: len(asked)].equal(asked) else tokens
        text = self.processor.decode(answer, skip_special_tokens=True)
        return as_caption(f"{begun} {text}", is_cut=len(answer) >= _MOST_TOKENS)

    def _inputs(self, image: Image.Image, noun: str, begun: str) -> Any:
        if not self.chats:
            if task := _TASK_PROMPTS.get(self.model.config.model_type):
                return self.processor(images=image, text=task, return_tensors="pt")
            return self.prepare(images=image, return_tensors="pt")
        asked_for = f"the {noun}'s pose, the place and the light" if noun else "what is shown, and where,"
        question = f"Describe {asked_for} in one short sentence."
        turn = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": question}]}
        chat = self.processor.apply_chat_template([turn], add_generation_prompt=True)
        text = chat + ("" if chat[-1].isspace() else " ") + begun
        first = self.processor.tokenizer.bos_token
        options = {"add_special_tokens": not (first and text.startswith(first)), "return_tensors": "pt"}
        return self.processor(text=text, images=[image], **options)


def as_caption(answer: str, is_cut: bool = False) -> str:
    """Clauses between commas, without the words that only say that this is a picture."""
    text = re.sub(r" (?=[,.]|['’]s\b)", "", tidy(re.sub(r'[*#"]', "", answer)))
    sentences = [one for one in re.split(r"(?<=[.!?]) ", text) if one]
    if is_cut and sentences and sentences[-1][-1] not in ".!?":
        sentences = sentences[:-1] or [re.sub(r"(,[^,]*| \S*)$", "", sentences[0])]
    clauses = (
        _OPENING.sub("", _PLACE_FIRST.sub(lambda place: f"{place[2]} {place[1].lower()}", one.rstrip(".!?")))
        for one in sentences
    )
    return ", ".join(dict.fromkeys(one[0].lower() + one[1:] for one in clauses if one))


def _require_finite(_layer: object, _inputs: object, logits: torch.Tensor) -> None:
    if logits.isnan().any():
        raise UserError("This caption_model overflows in fp16, and has no room in fp32. Choose a smaller one.")
