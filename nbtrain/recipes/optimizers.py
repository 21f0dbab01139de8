"""Set the optimizer that is nearest to a recipe's, and its learning rates."""

from __future__ import annotations

import re

from nbtrain.recipes.translation import Translation

# AdamW in any form, such as "pagedadamw8bit".
_ADAMW = re.compile(r"(paged)?adamw(8|8bit|32bit)?")


def put_optimizer(recipe: Translation, typed: str, name: str, decay_name: str) -> bool:
    """Set the optimizer `typed` from the option `name`, and its weight decay. Return whether its rates hold."""
    kind = typed.rpartition(".")[2].lower().replace("_", "")
    is_adamw = _ADAMW.fullmatch(kind)
    has_small_state = recipe.settings["method"] != "full"
    finds_its_rate = kind.startswith(("prodigy", "dadapt"))
    decay = recipe.number(decay_name, 0.01 if is_adamw or kind == "muon" else 0)
    if finds_its_rate and not has_small_state:  # its rate of about 1 would wreck a model under AdamW
        recipe.drop(name, f"{typed[:40]} finds its own rate, so AdamW trains at nbtrain's usual one")
        return False

    if kind in ("prodigy", "adafactor"):
        recipe.put("optimizer", kind, name)
    elif finds_its_rate:
        recipe.put("optimizer", "prodigy", name, how="the nearest")
    elif kind == "muon" and has_small_state:
        recipe.put("optimizer", "muon", name)
        if typed != "nbtrain.Muon":
            recipe.to_check.append("learning_rate: Muons differ in the size of their updates. nbtrain's has AdamW's.")
    elif not is_adamw:
        recipe.drop(name, f"nbtrain has no {kind[:40]}, so AdamW trains")
        recipe.to_check.append(f"learning_rate: it is the recipe's for {kind[:40]}, and AdamW may need another.")
    elif kind != "adamw":
        recipe.planned.append(name)
    recipe.put("weight_decay", decay, decay_name)
    return True


def adafactor_has_a_rate(recipe: Translation, is_relative: bool, is_scaled: bool) -> bool:
    """Report the modes of Adafactor that nbtrain lacks, and return whether the recipe's rates hold."""
    if recipe.settings.get("optimizer") != "adafactor":
        return True
    if is_relative:
        recipe.drop("relative_step", "Adafactor has a fixed rate here, so it trains at nbtrain's usual one")
    elif is_scaled:
        recipe.drop("scale_parameter", "Adafactor does not scale its rate by the size of each weight here")
        recipe.to_check.append("learning_rate: without scale_parameter, the same rate takes larger steps. Lower it.")
    return not is_relative


def put_text_rate(recipe: Translation, rate: float, name: str) -> None:
    """Set the text encoder's `rate` from the option `name`, if it is trained and its rate is not `learning_rate`."""
    if not recipe.settings.get("train_text_encoder") or rate == recipe.settings["learning_rate"]:
        return
    if recipe.settings.get("optimizer") == "prodigy":
        recipe.drop(name, "prodigy finds one rate for everything")
    else:
        recipe.put("text_encoder_learning_rate", rate, name)


def put_optimizer_with_options(recipe: Translation, typed: str, name: str, section: str) -> bool:
    """Set an optimizer whose options are in a section of the recipe, and return whether the recipe's rate applies."""
    has_a_rate = put_optimizer(recipe, typed, name, f"{section}.weight_decay")
    is_relative = recipe.is_on(f"{section}.relative_step")
    is_scaled = recipe.is_on(f"{section}.scale_parameter")
    return has_a_rate and adafactor_has_a_rate(recipe, is_relative, is_scaled)
