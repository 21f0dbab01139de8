"""Prepare what training reads: the encoded captions, the class images and the latents."""

from __future__ import annotations

from nbtrain.data.photos import Photo
from nbtrain.data.text_load import text_load, variants_each
from nbtrain.tasks import JobRequest, Train
from nbtrain.worker.cache import LatentCache, TextCache
from nbtrain.worker.context import Context
from nbtrain.worker.families.values import Tensors
from nbtrain.worker.objectives.catalog import objective_of
from nbtrain.worker.sourced_text import EncoderInput
from nbtrain.worker.training.batches import Batches
from nbtrain.worker.training.captions import CaptionVariants
from nbtrain.worker.training.class_images import gather_class_images
from nbtrain.worker.training.draws import Draws
from nbtrain.worker.training.previews import texts_of
from nbtrain.worker.training.text_rounds import TextRounds


def prepare(context: Context, request: Train) -> tuple[Batches, Draws, TextRounds | None]:
    """Fill the caches of text, class images and latents, and return what reads from them."""
    job = context.job
    texts = encode_texts(context, request)
    class_images = gather_class_images(context, request.own_class_images, texts)
    context.release_memory()
    latents = encode_pictures(context, request, class_images)

    draws = Draws(job, request.trained_photos, class_images, _variants(context, request))
    rounds = None
    if round_size := _round_size(context, request):
        rounds = TextRounds(context, request, draws, round_size)

    def text_of(text: EncoderInput) -> Tensors:
        if job.trains_through_text:
            assert isinstance(text, str)
            return context.family.tokenize([text])
        if rounds and text in rounds.texts:
            return rounds.cache.read(text)
        return texts.read(text)

    return Batches(context, text_of, latents.read), draws, rounds


def encode_texts(context: Context, request: JobRequest) -> TextCache:
    """Fill the cache of text in one go, so that the encoders load once.

    Captions that are too many for the cache are left to the rounds.
    """
    wanted = class_texts(context, request)
    if not context.job.trains_through_text:
        wanted += _preview_texts(context, request)
        if not _round_size(context, request):
            wanted += _captions(context, request)
    texts = TextCache(context)
    texts.fill(wanted)
    context.release_memory()
    return texts


def encode_pictures(context: Context, request: JobRequest, class_images: dict[str, list[Photo]]) -> LatentCache:
    """Fill the cache of latents with the job's photos and these class images."""
    views = [(photo, flipped) for photo in request.photos for flipped in _flips(context)]
    for images in class_images.values():
        views += [(image, False) for image in images]
    latents = LatentCache(context)
    latents.fill(views)
    context.release_memory()
    return latents


def class_texts(context: Context, request: JobRequest) -> list[EncoderInput]:
    """Return the texts that class images are generated from."""
    if request.class_prompts and context.family.base.takes_negative_prompt:
        return ["", *request.class_prompts]
    return [*request.class_prompts]


def _round_size(context: Context, request: JobRequest) -> int | None:
    base = context.family.base
    return text_load(context.job, base, [photo.captions for photo in request.photos]).round_size(base)


def _variants(context: Context, request: JobRequest) -> CaptionVariants:
    job = context.job
    if job.trains_through_text:
        return CaptionVariants(job, None)
    return CaptionVariants(job, variants_each(job, context.family.base, len(request.photos)))


def _captions(context: Context, request: JobRequest) -> list[EncoderInput]:
    """Return every caption that a photo or one of the user's class images can be trained with."""
    variants = _variants(context, request)
    drops_inputs = any(objective_of(photo).input_dropout(context.job) for photo in request.photos)
    captions: list[EncoderInput] = []
    for photo in request.photos:
        own = list(variants.all_of(photo))
        if context.job.caption_dropout or drops_inputs:
            own.append("")
        for flipped in _flips(context):
            captions += [context.encoder_input(text, photo, flipped) for text in own]
    for images in request.own_class_images.values():
        for image in images:
            captions += image.captions
    return captions


def _flips(context: Context) -> tuple[bool, ...]:
    """Return whether a photo is flipped, for each way in which it is trained on."""
    if context.job.flip:
        return False, True
    return (False,)


def _preview_texts(context: Context, request: JobRequest) -> list[EncoderInput]:
    texts = []
    photos = request.validation_photos
    for index, prompt in enumerate(request.preview_prompts):
        photo = photos[index % len(photos)]
        positive, negative = texts_of(prompt, context)
        texts.append(context.encoder_input(positive, photo))
        if context.family.base.takes_negative_prompt:
            texts.append(context.encoder_input(negative, photo))
    return texts
