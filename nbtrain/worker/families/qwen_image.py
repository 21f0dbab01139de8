"""Implement Qwen-Image-2.1, whose text, sources and picture form one causal sequence.

A source enters twice. The text encoder sees it beside the caption, and its latents then take the place of its tokens.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from diffusers import AutoencoderKLQwenImage21, QwenImage21Transformer2DModel
from diffusers.models.attention_dispatch import dispatch_attention_fn
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional
from transformers import Qwen3VLModel

from nbtrain.core.errors import UserError
from nbtrain.worker.families.qwen_vae import QwenVaeTransformer
from nbtrain.worker.families.values import Conditioning, Tensors

# The model was trained with exactly this text around each caption, and without the system prompt's hidden states.
_SYSTEM = "<|im_start|>system\nComprehend and analyze the provided prompt.<|im_end|>\n"
_BEFORE = "<|im_start|>user\n"
_AFTER = "<|im_end|>\n<|im_start|>assistant\n"
_SOURCE_START = "<image{}><|vision_start|>"
_SOURCE_END = "<|vision_end|>"
_SOURCE_TOKEN = "<|image_pad|>"
_USUAL_GAP = 8  # tokens before a source, for a trace, which has no tokenizer


@dataclass(frozen=True)
class _Span:
    """A stretch of the sequence: some text, or one picture."""

    start: int
    end: int
    is_text: bool


class _CausalProcessor:
    """Attention in which each span sees itself and those before it, with rotations for each row of the batch."""

    def __call__(
        self, attn: Any, states: Tensor, rotary_emb: Tensor, segments: list[_Span], key_valid: Tensor, **unused: Any
    ) -> Tensor:
        query, key, value = (
            layer(states).unflatten(-1, (attn.heads, -1)) for layer in (attn.to_q, attn.to_k, attn.to_v)
        )
        query = _rotated(attn.norm_q(query), rotary_emb).to(value.dtype)
        key = _rotated(attn.norm_k(key), rotary_emb).to(value.dtype)
        outputs = []
        for span in segments:
            mask = None
            if span.is_text:
                mask = query.new_ones(1, 1, span.end - span.start, span.end, dtype=torch.bool).tril(span.start)
            elif span is segments[-1]:  # only the target comes after the text's padding
                mask = key_valid[:, None, None]
            queries = query[:, span.start : span.end]
            outputs.append(dispatch_attention_fn(queries, key[:, : span.end], value[:, : span.end], attn_mask=mask))
        return attn.to_out[0](torch.cat(outputs, 1).flatten(2))


class BatchedTransformer(QwenImage21Transformer2DModel):
    """Qwen-Image-2.1's transformer on padded batches.

    diffusers' version counts padding as text when it places the picture, and makes the host wait for the device.
    """

    def forward(  # type: ignore[override]
        self, latents: Tensor, times: Tensor, states: Tensor, mask: Tensor, sources: list[Tensor], gaps: list[int]
    ) -> Tensor:
        """Run the blocks on the text, with each source after its `gaps` of tokens, and the picture at the end."""
        count = len(latents)
        texts = self.txt_in(states).split([*gaps, states.shape[1] - sum(gaps)], dim=1)
        # Each picture follows a stretch of text. The last of those may end in padding.
        text_lengths = [*(mask.new_full((count,), gap, dtype=torch.long) for gap in gaps), mask.sum(1) - sum(gaps)]
        position = mask.new_zeros(count, dtype=torch.long)
        tokens = []
        places = []
        spans: list[_Span] = []
        for text, length, picture in zip(texts, text_lengths, [*sources, latents], strict=True):
            words = position[:, None] + torch.arange(text.shape[1], device=mask.device)
            position = position + length
            tokens += [text, self.img_in(picture.flatten(2).transpose(1, 2))]
            places += [words[..., None].expand(-1, -1, 3), _places(picture, position)]
            position = position + max(picture.shape[2:])
            start = spans[-1].end if spans else 0
            middle = start + text.shape[1]
            spans += [_Span(start, middle, is_text=True), _Span(middle, middle + tokens[-1].shape[1], is_text=False)]

        target = spans[-1]
        last_text = mask[:, sum(gaps) :]
        key_valid = functional.pad(last_text, (spans[-2].start, target.end - target.start), value=True)
        is_target = torch.arange(target.end, device=mask.device) >= target.start
        rotations = self._rotations(torch.cat(places, 1))
        sequence = torch.cat(tokens, 1)
        del tokens, texts, text
        # All but the picture is modulated as at timestep 0, which is the extra row.
        time = self.time_text_embed(functional.pad(times, (0, 1)), sequence)
        modulation = self.modulation(time)
        for block in self.transformer_blocks:
            sequence = block(
                sequence, modulation, rotations, target_token_mask=is_target, segments=spans, key_valid=key_valid
            )
        output = self.proj_out(self.norm_out(sequence[:, target.start :], time[:-1]))
        return output.transpose(1, 2).reshape(latents.shape)

    def _rotations(self, places: Tensor) -> Tensor:
        """Return each token's rotation, as complex numbers. The tables hold negative positions at their ends."""
        self.pos_embed.freqs = [table.to(places.device) for table in self.pos_embed.freqs]
        return torch.cat([table[places[..., axis]] for axis, table in enumerate(self.pos_embed.freqs)], -1)


class QwenImage(QwenVaeTransformer):
    """The Qwen-Image-2.1 family. Its VAE has an alpha channel, which nbtrain keeps opaque."""

    classes: ClassVar[Mapping[str, Any]] = {
        "transformer": BatchedTransformer,
        "vae": AutoencoderKLQwenImage21,
        "text_encoder": Qwen3VLModel,
    }
    decoder_options: ClassVar[Mapping[str, Any]] = {"first_chunk": True}

    def build(self, part: str) -> Any:
        """Build a part."""
        module = super().build(part)
        if part == "transformer":
            module.set_attn_processor(_CausalProcessor())
        return module

    def without_unused_layers(self, part: str, module: Any) -> Any:
        """Drop the text encoder's last norm, and its vision tower unless there are sources to see."""
        if part == "text_encoder":
            module.language_model.norm = nn.Identity()
            if not self.base.reads_source:
                module.visual = None
        return module

    def tokenize(self, captions: list[str]) -> Tensors:
        """Return the padded tokens that the transformer reads, and the system prompt's under `unread`."""
        rows = [self._ids(_BEFORE + self._shortened(caption) + _AFTER) for caption in captions]
        return self.pad_tokens(rows) | {"unread": torch.tensor([self._ids(_SYSTEM)] * len(captions))}

    def tokenize_with_sources(self, caption: str, sources: list[Image.Image]) -> Tensors:
        """Return the tokens of one caption, with a token for each 32x32 pixels of its sources, and those pixels."""
        pixels = self._image_processor(sources, do_resize=False, return_tensors="pt")
        [source_id] = self._ids(_SOURCE_TOKEN)
        ids: list[int] = []
        for index, grid in enumerate(pixels["image_grid_thw"]):
            ids += self._ids_before_source(index)
            ids += [source_id] * (int(grid.prod()) // self._image_processor.merge_size**2)
        ids += self._ids(_SOURCE_END + self._shortened(caption) + _AFTER)
        row = torch.tensor([ids])
        return {
            "text_encoder": row,
            "unread": torch.tensor([self._ids(_SYSTEM)]),
            "is_source": row == source_id,
            **pixels,
        }

    def encode_text(self, encoders: Mapping[str, nn.Module], tokens: Tensors) -> Tensors:
        """Return the last layer's hidden states, before the norm, of the caption's text tokens."""
        encoder: Any = encoders["text_encoder"]
        read = tokens["text_encoder"]
        unread = tokens.get("unread", read[:, :0])
        ids = torch.cat([unread, read], 1)
        if "is_source" not in tokens:
            states = encoder.language_model(ids, use_cache=False).last_hidden_state
            return self.masked(states[:, unread.shape[1] :], tokens)

        is_source = tokens["is_source"]
        states = encoder(
            ids,
            pixel_values=tokens["pixel_values"],
            image_grid_thw=tokens["image_grid_thw"],
            mm_token_type_ids=functional.pad(is_source.long(), (unread.shape[1], 0)),
            use_cache=False,
        ).last_hidden_state
        of_text = states[:, unread.shape[1] :][~is_source][None]
        padding = -of_text.shape[1] % self.spec.text_piece
        return {
            "states": functional.pad(of_text, (0, 0, 0, padding)),
            "mask": functional.pad(torch.ones_like(of_text[..., 0]), (0, padding)),
        }

    def encode_images(self, vae: Any, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """Encode pixels as an opaque picture."""
        return super().encode_images(vae, functional.pad(pixels, (0, 0, 0, 0, 0, 1), value=1))

    def decode(self, vae: Any, latents: Tensor) -> Tensor:
        """Decode, and lay the picture on white where the model has made it transparent."""
        colours, alpha = super().decode(vae, latents).clamp(-1, 1).split([3, 1], dim=1)
        return torch.lerp(torch.ones_like(colours), colours, (alpha + 1) / 2)

    def predict(self, denoiser: nn.Module, latents: Tensor, timesteps: Tensor, conditioning: Conditioning) -> Tensor:
        """Predict the velocity."""
        sources = [source.to(latents.dtype) for source in conditioning.sources]
        gaps = [_USUAL_GAP] * len(sources)
        if self.base.folder:
            gaps = [len(self._ids_before_source(index)) for index in range(len(sources))]
        text = conditioning.text
        return denoiser(latents, timesteps, text["states"], text["mask"] > 0, sources, gaps)

    def _ids(self, text: str) -> list[int]:
        return list(self.tokenizers["text_encoder"](text).input_ids)

    def _ids_before_source(self, index: int) -> list[int]:
        before = f"{_SOURCE_END} " if index else _BEFORE
        return self._ids(before + _SOURCE_START.format(index + 1))

    def _shortened(self, caption: str) -> str:
        """Return as much of a caption as is read, without any words that would be taken for a picture's tokens."""
        caption = caption.replace(_SOURCE_TOKEN, "") or " "
        ids = self._ids(caption)
        most = self.spec.caption_limit[1]
        if len(ids) <= most:
            return caption
        return str(self.tokenizers["text_encoder"].decode(ids[:most]))

    @functools.cached_property
    def _image_processor(self) -> Any:
        from transformers import Qwen2VLImageProcessorPil

        folder = self.base.tokenizer_folder("processor")
        try:
            return Qwen2VLImageProcessorPil.from_pretrained(folder)
        except OSError:
            raise UserError(f"{folder} lacks the config of its image processor. Download the model again.") from None


def _places(latents: Tensor, position: Tensor) -> Tensor:
    """Return each pixel's position ids: its picture's place in the sequence, and its row and column from the centre."""
    rows, columns = (torch.arange(-(side - side // 2), side // 2, device=latents.device) for side in latents.shape[2:])
    grid = functional.pad(torch.cartesian_prod(rows, columns), (1, 0))
    return grid + functional.pad(position[:, None, None], (0, 2))


def _rotated(heads: Tensor, rotations: Tensor) -> Tensor:
    pairs = torch.view_as_complex(heads.float().unflatten(-1, (-1, 2)))
    return torch.view_as_real(pairs * rotations[:, :, None]).flatten(3)
