import re
import shlex
from pathlib import Path

import nbtrain_widgets
import pytest

import nbtrain
from nbtrain import cli
from nbtrain.reference import api_page, settings_page

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLE_JOB = ROOT / "examples/job.toml"

CODE_BLOCK = re.compile(r"^```.*?^```", re.MULTILINE | re.DOTALL)
# The target of [text](runs.md#the-cache) or of <img src="images/demo.png">, unless it is on the web.
LOCAL_LINK = re.compile(r'(?:\]\(|<img src=")(?!https?:)([^)"]+)')
HEADING = re.compile(r"^#+ (.+)", re.MULTILINE)
# A setting that is commented out, such as "# rank = 4".
OPTIONAL_SETTING = re.compile(r"^# (\w+ = )", re.MULTILINE)


def prose(page):
    return CODE_BLOCK.sub("", page.read_text(encoding="utf-8"))


def anchors(page):
    """Return the anchors that GitHub gives a page's headings: "Which run?" has "which-run"."""
    found = set()
    for heading in HEADING.findall(prose(page)):
        kept = "".join(letter for letter in heading.lower() if letter.isalnum() or letter in " -_")
        found.add(kept.replace(" ", "-"))
    return found


@pytest.mark.parametrize(("name", "generate"), [("settings", settings_page), ("api", api_page)])
def test_the_generated_pages_are_current(name, generate):
    stored = (ROOT / f"docs/{name}.md").read_text(encoding="utf-8")
    assert stored == generate(), f"Run: python -m nbtrain.reference {name} > docs/{name}.md"


def test_the_api_page_has_every_exported_name_and_the_methods_of_the_main_classes():
    names = [f"nbtrain.{name}" for name in nbtrain.__all__ if name != "events"]
    names += [f"nbtrain_widgets.{name}" for name in nbtrain_widgets.__all__]
    names += [f"nbtrain.events.{kind.__name__}" for kind in nbtrain.events.Event.__subclasses__()]
    for kind in (nbtrain.Run, nbtrain.Lora):
        names += [f"{kind.__name__}.{name}" for name in dir(kind) if not name.startswith("_")]
    page = api_page()
    assert [name for name in names if f"# `{name}`\n" not in page] == []


def test_links_lead_to_files_and_headings_that_exist():
    links = [(page, link) for page in PAGES for link in LOCAL_LINK.findall(prose(page))]
    assert len(links) > 10
    broken = []
    for page, link in links:
        path, _, anchor = link.partition("#")
        target = page.parent / (path or page.name)
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append((page.name, link))
    assert broken == []


def test_the_readme_links_to_every_page():
    linked = {link.partition("#")[0] for link in LOCAL_LINK.findall(prose(ROOT / "README.md"))}
    assert [page.name for page in ROOT.glob("docs/*.md") if f"docs/{page.name}" not in linked] == []


def test_the_commands_that_the_manual_shows_with_their_output_have_valid_arguments():
    lines = [line for page in PAGES for line in page.read_text(encoding="utf-8").splitlines()]
    commands = [line.removeprefix("$ nbtrain ") for line in lines if line.startswith("$ nbtrain ")]
    assert len(commands) > 10
    for command in commands:
        cli._parser().parse_args(shlex.split(command))


def test_the_example_job_file_loads_and_its_optional_settings_show_the_defaults(tmp_path):
    text = EXAMPLE_JOB.read_text(encoding="utf-8")
    (tmp_path / "plain.toml").write_text(text, encoding="utf-8")
    (tmp_path / "spelled-out.toml").write_text(OPTIONAL_SETTING.sub(r"\1", text), encoding="utf-8")
    plain = nbtrain.Job.load(tmp_path / "plain.toml")
    spelled_out = nbtrain.Job.load(tmp_path / "spelled-out.toml")
    assert set(spelled_out.given()) > set(plain.given())
    assert spelled_out.model_dump() == plain.model_dump()


@pytest.mark.parametrize("page", ["docs/transformers.md", "notebooks/flux_lora.ipynb"])
def test_the_model_list_has_the_plans_downloads_and_minutes(page):
    rows = re.findall(r"\| `(\S+)` \| [^|]+ \| (\d+) GiB \| (\d+) \|", (ROOT / page).read_text(encoding="utf-8"))
    assert len(rows) == 10
    for preset, gib, minutes in rows:
        job = nbtrain.Job(model=preset, images="photos", prompt="sks dog", class_prompt="a dog", output="run")
        plan = nbtrain.plan(job, gpu="T4")
        assert plan.download_gib == pytest.approx(int(gib), abs=0.6), preset
        assert plan.minutes == pytest.approx(int(minutes), abs=6), preset
