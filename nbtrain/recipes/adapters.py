"""Set what a recipe trains over the base model: a LoRA, DoRA, LoKr, LoHa or embedding."""

from __future__ import annotations

from nbtrain.core.errors import UserError
from nbtrain.recipes import refusals
from nbtrain.recipes.base_models import Model
from nbtrain.recipes.translation import Translation

FULL_RANK = 1024
"""The largest rank. At it, a LoKr's second factor is a full matrix."""
_KINDS = {"lora": "lora", "locon": "lora", "lokr": "lokr", "loha": "loha"}


def put_kind(recipe: Translation, kind: str, *names: str) -> None:
    """Set `adapter` to the `kind` that the options `names` gave. Raises `UserError` for one that nbtrain lacks."""
    if kind.lower() not in _KINDS:
        raise refusals.other_method(f"an adapter of the kind {kind}")
    if _KINDS[kind.lower()] != "lora":
        recipe.put("adapter", _KINDS[kind.lower()], *names)


def is_lokr(recipe: Translation) -> bool:
    """Return whether `put_kind` has chosen a LoKr."""
    return recipe.settings.get("adapter") == "lokr"


def put_dora(recipe: Translation, name: str) -> None:
    """Set `dora` if the option `name` is on. Raises `UserError` unless the adapter is a LoRA."""
    if not recipe.is_on(name):
        return
    if kind := recipe.settings.get("adapter"):
        raise refusals.other_method(f"a {kind} with DoRA's weight decomposition", f"Turn {name} off in the recipe.")
    recipe.put("dora", True, name)


def put_size(recipe: Translation, rank: float, alpha: float, names: tuple[str, str], prefix: str = "") -> None:
    """Set `rank` and `alpha` from the two options `names`, or with the `prefix` "conv_" those of the convolutions.

    In LyCORIS, a huge rank asks LoKr for full matrices, which alpha does not scale.
    """
    rank_name, alpha_name = names
    if is_lokr(recipe) and rank >= FULL_RANK:
        recipe.put(f"{prefix}rank", FULL_RANK, rank_name, how="for full matrices")
        recipe.put(f"{prefix}alpha", FULL_RANK, alpha_name, how="since full matrices are not scaled")
    else:
        recipe.put(f"{prefix}rank", rank, rank_name)
        recipe.put(f"{prefix}alpha", alpha or rank, alpha_name)


def put_embedding(recipe: Translation, model: Model, names: tuple[str, str, str], defaults: tuple[str, int]) -> str:
    """Set the embedding from the options for its word, its vectors and its starting word, and return the word.

    `defaults` are the trainer's own word and number of vectors.
    """
    if model.is_flow:
        raise refusals.other_method(f"an embedding for {model.family}")
    word_name, vectors_name, start_name = names
    usual_word, usual_vectors = defaults
    word = recipe.text(word_name) or usual_word
    if not word:
        raise UserError(
            f"This recipe trains an embedding, and does not name its word. Set {word_name} there.",
            code="recipe_makes_no_job",
        )
    if "," in word:
        raise refusals.other_method("several embeddings at once", f"Give one word as {word_name}.")
    recipe.put("trigger", word, word_name)
    recipe.put_number("embedding_vectors", vectors_name, usual_vectors)
    if start := recipe.text(start_name):
        recipe.put("embedding_start", start, start_name)
    return word


def template(recipe: Translation, word: str, is_style: bool, name: str) -> str:
    """Return one caption for a trainer's list of templates, and report that the option `name` loses the others."""
    recipe.drop(name, "one caption takes the place of the trainer's list of templates")
    if is_style:
        return f"a painting in the style of {word}"
    return f"a photo of a {word}"


def require_denoiser(is_trained: bool, name: str) -> None:
    """Raise `UserError` if the option `name` keeps the denoiser from being trained."""
    if not is_trained:
        raise refusals.other_method("the text encoder alone", f"Change {name} so that the denoiser trains too.")


def put_text_encoder(recipe: Translation, model: Model, is_trained: bool, *names: str) -> None:
    """Set `train_text_encoder`, as far as nbtrain trains this model's."""
    if is_trained and not model.spec.trains_text_encoders:
        recipe.drop("the text encoder's training", f"nbtrain does not train the text encoders of {model.family}")
        is_trained = False
    recipe.put("train_text_encoder", is_trained, *names)
