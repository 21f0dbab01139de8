"""Warn where ComfyUI, A1111 or diffusers would get one of a run's files wrong."""

from __future__ import annotations

from nbtrain.core.families.catalog import FAMILIES
from nbtrain.loras.layouts import kohya_caveats
from nbtrain.runs.record import Record
from nbtrain.settings.methods import METHODS, Layout


def caveats(record: Record, layout: Layout) -> list[str]:
    """Return the warnings for a run's export in this layout, each with what to do about it."""
    spec = FAMILIES[record.base.family]
    warnings = []
    if layout == "lora":
        if record.job["dora"] and spec.reads_in_chunks:
            warnings.append(
                "A1111 gets a DoRA wrong, since it divides by the lengths of columns and not of rows. ComfyUI is close,"
                ' but not exact. For either, merge it into its base: run.export(layout="single_file").'
            )
        elif record.job["dora"]:
            warnings.append(
                'ComfyUI applies a DoRA closely, but not exactly. run.export(layout="single_file") is exact.'
            )
        warnings += kohya_caveats(record.adapters)
    if record.job.get("embedding_vectors"):
        warnings.append(_about_embedding(record))

    # No UI has the practice model to put a LoRA on.
    is_for_a_ui = layout == "single_file" or (layout == "lora" and record.job["model"] != "practice")
    if is_for_a_ui and record.base.prediction_type == "v_prediction" and not spec.comfyui_reads_v_mark:
        model = "Its base" if layout == "lora" else "This model"
        warnings.append(
            f"{model} uses v-prediction, and ComfyUI reads the v_pred mark only for SDXL: add a ModelSamplingDiscrete"
            " node, set to v_prediction."
        )
    return warnings


def _about_embedding(record: Record) -> str:
    word = next(iter(record.trigger_words), "its trigger")
    use = f"ComfyUI and A1111 know an embedding by its file's name, so put it in their embeddings folder as {word}"
    if METHODS[record.job["method"]].adapts_layers:
        return f"This needs its embedding, the file that ends in .embedding.safetensors. {use}.safetensors."
    return f"{use}.safetensors."
