"""Notice a learning rate that is far from what its method needs, as when it was copied from another method's recipe."""

from __future__ import annotations

from nbtrain.settings.defaults import choose_defaults, facts_from_name
from nbtrain.settings.job import Job

_LEAST_FOR_PRODIGY = 0.1


def rate_warnings(job: Job, is_full_size: bool) -> list[str]:
    if job.optimizer == "prodigy":
        said = f"learning_rate is {job.learning_rate:g}, and with prodigy it only scales the rate that is found. Use 1."
        return [said] if job.learning_rate < _LEAST_FOR_PRODIGY else []
    method = job.training_method
    least, most = method.sane_rates
    settings = job.model_dump(include={"model", "method", "recipe", "sources", "degrade"})
    usual = choose_defaults(settings, facts_from_name(job.model))["learning_rate"].value
    most = most if is_full_size else 10 * method.practice_rate  # a small model bears far more
    hint = f'{usual:g} is usual for method = "{method.name}"'
    found = []
    if job.learning_rate < least:  # a text encoder's is often very low on purpose
        found.append(f"learning_rate is {job.learning_rate:g}, at which little will be learned: {hint}.")
    for name in ("learning_rate", "text_encoder_learning_rate") if job.train_text_encoder else ("learning_rate",):
        if (rate := getattr(job, name) or 0) > most:
            found.append(f"{name} is {rate:g}, which may wreck the model: {hint}.")
    return found
