"""Fuzz a reader of users' files with atheris (`pip install atheris`): `fuzz.py job|table|header|recipe [SECONDS]`.

A reader has to give a result or a clear error, within two seconds. Inputs that break that are saved in `runs/fuzz`.
"""

from __future__ import annotations

import json
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["nbtrain", "tomllib"]):
    from nbtrain import Job, UserError
    from nbtrain.core.findings import Findings
    from nbtrain.data.captions import caption_lines
    from nbtrain.data.captions.caption_columns import ColumnInDoubt
    from nbtrain.data.captions.tables import TableError, caption_and_tags, read_table
    from nbtrain.models.header import fingerprint, read_header
    from nbtrain.recipes.importing import import_recipe, without_secrets
    from nbtrain.settings.job import ModelJob
    from nbtrain.settings.other_names import OTHER_NAMES

TENSOR = {"dtype": "F16", "shape": [2, 1], "data_offsets": [0, 4]}
SEEDS = {
    "job": [
        'model = "sd15"\nimages = "C:\\a b"\nprompt = “sks dog”\noutput = run # here\nsteps = 10\nema = True\n',
        '```toml\nmodel = "a/b"\noutput = "~/r"\npreview_prompts = [\n"a",\n]\ncaptions = {"a" = "b"}\n'
        '[[concepts]]\nimages = "file:///x"\nrepeats = 2\n```',
    ],
    "table": [
        '# title\nfile_name,text\na.jpg,"a, b"\nb.png,c, d\n',
        "image;caption;more\na.jpg;b;c\n",
        '// note\n[{"file_name": "a.jpg", "text": ["b\\u00e9"]},\n{"File Name": "b", "text": null},]',
        '{"a": {"caption": "b", "tags": ["c", "d"]}}',
        '{"images": [{"id": 1, "file_name": "a.jpg"}], "annotations": [{"image_id": 1, "caption": "b"}]}',
    ],
    "recipe": [
        'export A="sd15"\nn = 2 * 3\n!accelerate launch --num_processes 2 train_dreambooth_lora_flux.py \\\n'
        '--instance_prompt="a $A" --rank={n} --with_prior_preservation --class_prompt b --lr_scheduler cosine',
        "train_network.py --reg_data_dir=r --network_args conv_dim=4 --optimizer_type Prodigy --resolution 512,768",
        'network_dim = 4\nlr_warmup_steps = 0.1\nlr_scheduler = "linear"\n[general]\nkeep_tokens = 1\n[[datasets]]\n'
        '[[datasets.subsets]]\nimage_dir = "a"\nnum_repeats = 2\n[[datasets.subsets]]\nis_reg = true',
        '{"LoRA_type": "LyCORIS/LoCon", "epoch": 2, "lr_warmup": 10, "sample_prompts": "a --n b", "unet_lr": "1e-4"}',
        '{"ss_steps": "9", "ss_optimizer": "a.AdamW(b=1)", "ss_datasets": "[{\\"subsets\\": [{}]}]"}',
    ],
    "header": [json.dumps({"__metadata__": {"format": "pt"}, "a": TENSOR, "b": TENSOR | {"dtype": "BOOL"}})],
}
# Pieces that random bytes would seldom spell.
WORDS = [f"\n{name} = " for name in Job.model_fields]
WORDS += [
    "\\u0000",
    "\\ud83d",
    "1e999",
    "nan",
    "9" * 30,
    "a" * 300,
    "true",
    "null",
    "1979-05-27",
    '"""',
    "'''",
    "[[",
    "~x",
]
WORDS += [form.format(name) for name in OTHER_NAMES for form in (" --{}=", "\n{} = ", '"{}": ')]
WORDS += ["file://[", "://", "\ufeff", "“", "\r", "\0", ".jpg,", "{}", "[]"]


def job(data: bytes, file: Path) -> None:
    """Load the bytes as a job file, and save the job again."""
    file.write_bytes(data)
    with suppress(UserError):
        Job.load(file).save(file)


def table(data: bytes, file: Path) -> None:
    """Read the bytes as a caption file and as a caption table."""
    text = data.decode(errors="replace")
    captions = list(caption_lines.from_text(text, "a.txt", ModelJob(model="sd15"), "sks", Findings()))
    with suppress(TableError, ColumnInDoubt):
        for _, record in read_table(text, None).records:
            caption, tags = caption_and_tags(record, None)
            captions += caption_lines.with_tags(
                caption_lines.from_cell(caption, "sks"), caption_lines.from_cell(tags, "sks", True)
            )
    "".join(captions).encode()


def header(data: bytes, file: Path) -> None:
    """Read the bytes as a safetensors file, and check what its header claims."""
    # Nearly all inputs would fail at the length, so most are given a right one.
    if data.startswith(b"{"):
        data = len(data).to_bytes(8, "little") + data + bytes(64)
    file.write_bytes(data)
    with suppress(UserError):
        found = read_header(file)
        assert all(start <= file.stat().st_size for start in found.starts.values())
        assert all(isinstance(side, int) and side >= 0 for shape in found.shapes.values() for side in shape)
        assert all(isinstance(text, str) for text in (*found.metadata.values(), *found.dtypes.values()))
        fingerprint(file)


def recipe(data: bytes, file: Path) -> None:
    """Import the bytes as another trainer's recipe."""
    text = data.decode(errors="replace")
    without_secrets(text)
    with suppress(UserError):
        imported = import_recipe(text, folder=file.parent)
        json.dumps([imported.to_json(), imported.report()])


def _as_entry(word: str) -> str:
    return '"' + "".join(f"\\x{byte:02x}" for byte in word.encode()) + '"\n'


def main() -> None:
    """Seed the corpus of the reader that the command line names, and fuzz it."""
    name = sys.argv[1]
    seconds = sys.argv[2] if len(sys.argv) > 2 else "600"
    reader = {"job": job, "table": table, "header": header, "recipe": recipe}[name]
    corpus = Path("runs/fuzz", name)
    corpus.mkdir(parents=True, exist_ok=True)
    for index, seed in enumerate(SEEDS[name]):
        (corpus / f"seed-{index}").write_text(seed, encoding="utf-8")
    with tempfile.TemporaryDirectory() as scratch:
        options = [f"-max_total_time={seconds}", "-timeout=2", "-max_len=8192", f"-artifact_prefix={corpus}-"]
        Path(scratch, "words").write_text("".join(map(_as_entry, WORDS)))
        options.append(f"-dict={scratch}/words")
        atheris.Setup(
            [sys.argv[0], str(corpus), *options], lambda data: reader(data, Path(scratch, "file.safetensors"))
        )
        atheris.Fuzz()


if __name__ == "__main__":
    main()
