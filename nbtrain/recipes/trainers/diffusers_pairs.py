"""What diffusers' two scripts for pairs add: train_instruct_pix2pix.py, and klein's img2img."""

from __future__ import annotations

from nbtrain.recipes.translation import Translation

_OF_PIX2PIX = {"original_image_column", "edited_image_column", "edit_prompt_column", "conditioning_dropout_prob"}


def put_pairs(recipe: Translation, script: str) -> bool:
    """Set the sources, columns and dropout of a recipe with pairs, and return whether it is InstructPix2Pix's."""
    if "img2img" in script or "cond_image_column" in recipe.said:
        recipe.put("sources", recipe.text("cond_image_column") or "auto", "cond_image_column")
    if "pix2pix" not in script and recipe.said.isdisjoint(_OF_PIX2PIX):
        return False
    recipe.put("sources", recipe.text("original_image_column") or "auto", "original_image_column")
    for setting, name in (("image_column", "edited_image_column"), ("caption_column", "edit_prompt_column")):
        if column := recipe.text(name):
            recipe.put(setting, column, name)
    share = recipe.number("conditioning_dropout_prob", 0)
    for setting in ("caption_dropout", "source_dropout"):
        recipe.put(setting, share, "conditioning_dropout_prob")
    if share:
        recipe.put("guidance", 7.5, how="as in the script's pipeline")
    return True
