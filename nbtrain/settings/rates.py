"""Notice a learning rate that is far from what its method needs, as when it was copied from another method's recipe."""

from __future__ import annotations

from nbtrain.settings.defaults import choose_defaults, facts_from_name
from nbtrain.settings.job import Job

_LEAST_FOR_PRODIGY = 0.1


def rate_warnings(job: Job, is_full_size: bool) -> list[str]:
    """Return a warning for each learning rate that is implausibly low or high for the job's method."""
    rate = job.learning_rate
    if job.optimizer == "prodigy":
        if rate < _LEAST_FOR_PRODIGY:
            return [f"learning_rate is {rate:g}, and with prodigy it only scales the rate that is found. Use 1."]
        return []

    method = job.training_method
    least, most = method.sane_rates
    if not is_full_size:
        most = 10 * method.practice_rate  # a small model tolerates far more
    settings = job.model_dump(include={"model", "method", "recipe", "sources", "degrade"})
    usual = choose_defaults(settings, facts_from_name(job.model))["learning_rate"].value
    hint = f'{usual:g} is usual for method = "{method.name}"'

    warnings = []
    if rate < least:
        warnings.append(f"learning_rate is {rate:g}, at which little will be learned: {hint}.")
    if rate > most:
        warnings.append(f"learning_rate is {rate:g}, which may wreck the model: {hint}.")
    # A text encoder's rate is often very low on purpose, so it has only the upper limit.
    text_rate = job.text_encoder_learning_rate or 0
    if job.train_text_encoder and text_rate > most:
        warnings.append(f"text_encoder_learning_rate is {text_rate:g}, which may wreck the model: {hint}.")
    return warnings
