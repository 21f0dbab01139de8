"""Jobs that between them use every family and every memory switch, for the simulated card and for a real one."""

import pytest

FULL = {"method": "full", "ema": True}
JOBS = [
    ("sd15", {"train_text_encoder": True, "prior_teacher": True, "min_snr_gamma": 5}),
    ("sd15", FULL | {"offload_optimizer": True, "offload_ema": True}),
    ("sd21", {"quantize": "nf4", "optimizer": "adamw8bit", "rank": 128}),
    ("sd21", FULL | {"optimizer": "adamw", "offload_optimizer": True}),
    ("sdxl", {"dora": True, "optimizer": "prodigy", "learning_rate": 1, "noise_offset": 0.1}),
    ("sdxl", FULL | {"train_text_encoder": True, "optimizer": "paged_adamw8bit"}),
    ("sdxl", {"recipe": "fast", "num_class_images": 0, "train_text_encoder": True}),
    ("flux1", {"quantize": "nf4"}),
    ("flux2-klein", {"ema": True, "prior_teacher": True}),
    ("z-image", {"recipe": "fast", "num_class_images": 0}),
    ("anima", {"dora": True}),
    ("krea2", {"quantize": "nf4"}),
    ("qwen-image-2.1", {"quantize": "nf4", "dora": True}),
    ("flux3-klein", {}),
    ("sd15", {"method": "full", "optimizer": "adafactor"}),
]


each_job = pytest.mark.parametrize(
    ("name", "settings"), JOBS, ids=lambda value: value if isinstance(value, str) else "-".join(value)
)
