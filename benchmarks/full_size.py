"""Build full-size models with random weights, and measure a command's RAM, for the other benchmarks."""

from __future__ import annotations

import subprocess
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import psutil

from nbtrain.core.files import GIB, publishing, write_json
from nbtrain.models.describe import describe
from nbtrain.settings.job import ModelJob


def random_model(preset: str, home: Path, blocks: int | None = None) -> Path:
    """Return a diffusers folder with the preset's architecture and random 16-bit weights. It is built only once.

    With `blocks`, Z-Image keeps its width but has only so many of its main blocks, and a text encoder of two layers.
    """
    folder = home.absolute() / preset
    if blocks:
        folder = folder.with_name(f"{preset}-{blocks}")
    if folder.exists():
        return folder
    import torch

    from nbtrain.worker.families import open_family
    from nbtrain.worker.practice.architecture import build_tokenizer

    base = describe(ModelJob(model=preset))
    if blocks:
        transformer = base.configs["transformer"] | {"n_layers": blocks}
        text_encoder = base.configs["text_encoder"] | {"num_hidden_layers": 2}
        base = replace(base, configs=base.configs | {"transformer": transformer, "text_encoder": text_encoder})
    scheduler = base.configs["scheduler"]
    index = {"_class_name": base.spec.pipeline, **base.spec.pipeline_defaults}
    dtype = torch.bfloat16 if base.spec.streamed_parts else torch.float16
    tokenizer = build_tokenizer()
    tokenizer.chat_template = "{{ messages[0].content }}"
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"  # a CPU takes minutes to draw billions of numbers
    with publishing(folder, durable=False) as aside:
        for part in base.spec.weighted_parts:
            module = open_family(base).empty(part, dtype)
            weights = {}
            for name, empty in module.named_parameters():
                gain = float(name.endswith("weight"))  # for norms
                weight = torch.full(empty.shape, gain, dtype=dtype, device=device)
                if empty.ndim > 1:
                    bound = empty[0].numel() ** -0.5
                    weight.uniform_(-bound, bound)
                weights[name] = weight.cpu()
            module.load_state_dict(weights, assign=True, strict=False)
            if hasattr(module, "register_to_config"):  # a family may have changed it for its own use
                module.register_to_config(**base.configs[part])
            module.save_pretrained(aside / part, max_shard_size="6GB")
            index[part] = [type(module).__module__.partition(".")[0], type(module).__name__]
        for part in base.spec.tokenizers:
            tokenizer.save_pretrained(aside / part)
            index[part] = ["transformers", "CLIPTokenizer"]
        write_json(aside / "scheduler/scheduler_config.json", scheduler)
        write_json(aside / "model_index.json", index | {"scheduler": ["diffusers", scheduler["_class_name"]]})
    return folder


def measure(command: list[str], environment: dict[str, str] | None = None) -> tuple[float, float]:
    """Run a command, and return its seconds and the peak GiB resident in it and its children together."""
    began = time.monotonic()
    peak = 0
    process = psutil.Popen(command, stdout=subprocess.DEVNULL, env=environment)
    while process.poll() is None:
        with suppress(psutil.Error):
            peak = max(peak, sum(one.memory_info().rss for one in [process, *process.children(recursive=True)]))
        time.sleep(0.1)
    if process.returncode:
        raise SystemExit(f"{command} failed")
    return time.monotonic() - began, peak / GIB
