"""Translate the options that several trainers have in common."""

from __future__ import annotations

import importlib.util
import math
import re
from typing import get_args

from nbtrain.core.text import looks_like_hub_id
from nbtrain.recipes import subsets
from nbtrain.recipes.base_models import Model
from nbtrain.recipes.translation import Translation, not_a_number
from nbtrain.settings.field_types import Schedule, Tracker

# One side of a resolution, such as each number in "512,768" or "(512, 768)".
_SIDE = re.compile(r"\d{1,6}")
# What would lead a run's name out of its folder, or hide it: a slash, or leading dots as in "../dog".
_UNSAFE_IN_NAME = re.compile(r"[/\\]|^\.+")
_NO_CLIPPING = 1e9


def put_output(recipe: Translation, folder: str, name: str, *names: str) -> None:
    """Set `output` to the run called `name` in `folder`, from the options `names`."""
    recipe.put("output", f"{recipe.place(folder, 'output')}/{_UNSAFE_IN_NAME.sub('-', name)}", *names)


def put_largest_resolution(recipe: Translation, model: Model, name: str) -> None:
    """Set `resolution` from an option that may list several, as in "512, 768" or "512x768, 1024"."""
    sizes = recipe.text(name).replace(",", " ").split() or ["512"]
    largest = max(sizes, key=_side)
    if len(set(sizes)) > 1:
        recipe.drop(f"the smaller sizes in {name}", "a job has one resolution")
    recipe.add({name: largest})
    put_resolution(recipe, model, 512, name)


def _sides(typed: str) -> list[int]:
    return [int(side) for side in _SIDE.findall(typed.replace(".0", ""))[:2]]


def _side(typed: str) -> float:
    """Return the side of a square with the area of this resolution, or 0 if it has no number."""
    sides = _sides(typed) or [0]
    return math.sqrt(sides[0] * sides[-1])


def put_resolution(recipe: Translation, model: Model, default: int, name: str = "resolution") -> None:
    """Set `resolution`. A size that is not square becomes a square of the same area, with buckets."""
    typed = recipe.text(name) or str(default)
    side = _side(typed)
    if not side:
        raise not_a_number(name, typed)
    if len(set(_sides(typed))) == 1:
        recipe.put("resolution", max(1, round(side / model.side_multiple)) * model.side_multiple, name)
    else:
        recipe.put("resolution", max(1, round(side / 64)) * 64, name, how="of the same area")
        recipe.put("buckets", True, name, "enable_bucket", how="which is not square")


def put_schedule(recipe: Translation, cycles_name: str, power_name: str, warmup: float) -> None:
    """Set the nearest `lr_schedule` and its warm-up. The two trainers name the cycles and the power differently."""
    name = recipe.text("lr_scheduler").lower() or "constant"
    cycles = recipe.number(cycles_name, 1)
    power = recipe.number(power_name, 1)
    if name == "cosine_with_restarts":
        if cycles <= 1:
            name = "cosine"
        elif cycles != 3:
            recipe.drop(cycles_name, "cosine_with_restarts always has 3 cycles")
    elif name == "polynomial":
        if power < 1.5:
            name = "linear"
        if power not in (1, 2):
            recipe.drop(power_name, "the rate falls with a power of 1 (linear) or 2 (polynomial)")
    elif name not in get_args(Schedule):
        recipe.drop("lr_scheduler", f"nbtrain has no {name[:40]} schedule, so the rate is constant")
        name = "constant"
    recipe.put("lr_schedule", name, "lr_scheduler")
    if name != "constant":
        recipe.put("warmup_steps", round(warmup), "lr_warmup_steps")
    elif warmup and "lr_warmup_steps" in recipe.said:
        recipe.drop("lr_warmup_steps", "the recipe's constant schedule has no warm-up")


def put_clipping(recipe: Translation, name: str = "max_grad_norm") -> None:
    """Set `max_grad_norm`. In the other trainers, a norm of 0 turns clipping off."""
    norm = recipe.number(name, 1)
    if norm == 0:
        recipe.put("max_grad_norm", _NO_CLIPPING, name, how="so that nothing is clipped")
    elif norm != 1:
        recipe.put("max_grad_norm", norm, name)


def put_seed(recipe: Translation, name: str = "seed") -> None:
    """Set `seed`, unless the recipe leaves it to chance."""
    seed = recipe.number(name, -1)
    if seed >= 0:
        recipe.put("seed", seed, name)


def put_tracker(recipe: Translation, name: str) -> None:
    """Set `trackers` from the option `name`, if that tracker is installed."""
    tracker = recipe.text(name).lower()
    if tracker in get_args(Tracker) and importlib.util.find_spec(tracker):
        recipe.put("trackers", [tracker], name)
    elif tracker not in ("", "none"):
        recipe.drop(name, "that tracker is not installed here; see trackers")


def put_hub_repo(recipe: Translation, name: str, is_wanted: bool) -> None:
    """Set `hub_repo` from the option `name`, if the recipe uploads its result and names the repo in full."""
    repo = recipe.text(name)
    if is_wanted and looks_like_hub_id(repo) and repo.count("/") == 1:
        recipe.put("hub_repo", repo, name, how="for run.push()")
    elif is_wanted or repo:
        recipe.drop(name if repo else "push_to_hub", 'training never uploads; run.push("owner/name") does')


def put_warmup_share(recipe: Translation, share: float, name: str) -> None:
    """Set `warmup_steps` of the finished job to a `share` of its steps. Those may depend on the photos."""
    photos = subsets.photos_in_epoch(recipe) if "epochs" in recipe.settings else 1
    if photos:
        total = recipe.job().in_steps(photos).steps
        recipe.put("warmup_steps", round(share * total), name, how=f"{share:.0%} of the steps")
    else:
        recipe.settings.pop("warmup_steps", None)
        recipe.to_check.append(f"warmup_steps: set it to {share:.0%} of the steps, which depend on the photos.")


def drop_all(recipe: Translation, names: str, why: str) -> None:
    """Consume the options in `names`, which are separated by spaces, and report those that are on as dropped."""
    for name in names.split():
        if recipe.is_on(name):
            recipe.drop(name, why)


def processes(recipe: Translation) -> int:
    """Return the number of GPUs that the recipe trains on. `num_processes` counts only with `multi_gpu`."""
    count = recipe.number("num_processes", 0)
    gpus = recipe.text("gpu_ids").split(",")
    if not recipe.is_on("multi_gpu", "use_deepspeed", "use_fsdp"):
        if count > 1:
            recipe.drop("num_processes", "it counts only with multi_gpu")
        return 1
    if not count and all(gpu.strip().isdecimal() for gpu in gpus):
        count = len(gpus)
    if not count:
        recipe.to_check.append("batch_size: it is that of one GPU. Multiply it by as many as the recipe was made for.")
    return max(1, int(count))


def put_prior(recipe: Translation, weight: str) -> None:
    """Set the prior's weight from the option `weight`. The other trainers take the prior with every photo."""
    recipe.put_number("prior_weight", weight, 1)
    recipe.put("prior_every", 1)
