"""The errors for recipes that nbtrain cannot follow. Each names the model, the method or the trainer."""

from __future__ import annotations

import re

from nbtrain.core.errors import UserError
from nbtrain.core.secrets import without_tokens

SOURCES = (
    "Give a command for diffusers' scripts, kohya's sd-scripts or musubi-tuner; a config of those, of kohya's GUI, of"
    " ai-toolkit or of OneTrainer; or a LoRA file."
)
_MODELS = "SD1.x, SD2.x, SDXL, FLUX.1 dev, FLUX.2 klein, FLUX.3 klein, Z-Image, Qwen-Image-2.1, Krea 2 and Anima"
# What the words in a script's or an architecture's name stand for. The first that matches counts.
_TITLES = {
    r"video|(?<![a-z])(wan|hv|fpack|ltx|kandinsky5|minimax)": "a video model",
    r"control.?net|lllite": "a ControlNet",
    r"inpaint|fill": "an inpainting model",
    r"kontext": "FLUX.1 Kontext",
    r"schnell": "FLUX.1 schnell",
    r"flux.?2(?!.*klein)": "FLUX.2 dev",
    r"qwen(?!.*2.?1)": "Qwen-Image 20B",
    r"sd3|stable.diffusion.3": "SD3",
    r"chroma": "Chroma",
    r"^if-i": "DeepFloyd IF",
}


def other_model(name: str) -> UserError:
    """Return the error for a model or a task that nbtrain lacks. `name` is what the recipe calls it."""
    what = _short(name)
    for pattern, title in _TITLES.items():
        if re.search(pattern, what.lower()):
            what = f"{title} ({what})"
            break
    message = f"This recipe is for {what}, which nbtrain does not train. Use a recipe for one of these: {_MODELS}."
    return UserError(message, code="unsupported_recipe")


def other_method(what: str, fix: str = "") -> UserError:
    """Return the error for a kind of training that nbtrain lacks."""
    fix = fix or "Use a recipe for a LoRA, DoRA, LoKr or LoHa; or, for Stable Diffusion, an embedding or a fine-tune."
    return UserError(f"This recipe trains {_short(what)}, which nbtrain does not. {fix}", code="unsupported_recipe")


def other_trainer(name: str) -> UserError:
    """Return the error for a trainer whose recipes nbtrain does not read."""
    return UserError(f"This is a recipe for {name}, which nbtrain does not read. {SOURCES}", code="unsupported_recipe")


def other_script(script: str) -> UserError:
    """Return the error for a script that none of the known trainers has."""
    if any(re.search(pattern, script.lower()) for pattern in _TITLES):
        return other_model(script)
    return UserError(
        f"nbtrain does not know {_short(script)}, and so not what it trains. If it is a renamed copy, give the script's"
        f" original name. {SOURCES}",
        code="unsupported_recipe",
    )


def incomplete(what: str) -> UserError:
    """Return the error for a part of a recipe that does not say `what`."""
    message = f"This part of a recipe does not say {what}. Import it together with its command or its main config."
    return UserError(message, code="incomplete_recipe")


def _short(name: str) -> str:
    return str(without_tokens(name.strip()))[:80]
