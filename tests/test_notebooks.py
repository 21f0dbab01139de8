"""The tutorials at their full length, and their install cell, in a real kernel. `widgets/` runs them in a browser."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest
from nbclient.exceptions import CellExecutionError
from PIL import Image
from support.helpers import Log, write_files
from support.hub_server import WRITE_TOKEN
from support.machines import Machine, run_all

import nbtrain
from nbtrain.practice.pairs import COUNT, good_picture
from nbtrain.scoring.closeness import psnr
from nbtrain.sharing import first_cell, wheel
from nbtrain.sharing.tutorials import TUTORIALS

HOME = Path(__file__).parents[1] / "notebooks"


def read(name):
    return nbformat.read(HOME / f"{name}.ipynb", 4)


def test_notebooks_are_clean_and_share_one_install_cell():
    assert {file.stem for file in HOME.glob("*.ipynb")} == TUTORIALS.keys()
    for name, tutorial in TUTORIALS.items():
        nbformat.validate(notebook := read(name))
        code = [cell for cell in notebook.cells if cell.cell_type == "code"]
        assert not any(cell.outputs for cell in code)
        assert code[-1].source == "nbtrain.flush_drive(remount=True)"
        assert ".caption" not in "".join(cell.source for cell in code).replace("nbtrain.caption(", "")
        assert code[0].source == first_cell.searching(tutorial.extras)
        assert not re.search(r"pip install\s+nbtrain|\"nbtrain\"\]", json.dumps(notebook))
        assert notebook.metadata.get("colab", {}).get("gpuType") == (None if tutorial.is_practice else "T4")


@pytest.fixture
def install(monkeypatch, tmp_path):
    """Run the first cell where nbtrain is missing, and return what pip was asked for."""

    def run(git_url="", pip=None):
        def call(command, **options):
            asked.append(command[-1])
            return pip or subprocess.CompletedProcess(command, 0)

        asked, cell = [], first_cell.searching([]).replace('GIT_URL = ""', f"GIT_URL = {git_url!r}")
        with monkeypatch.context() as patch:
            patch.setattr("importlib.util.find_spec", lambda name: None)
            patch.setattr("subprocess.run", call)
            exec(re.sub('"/(content|kaggle)/', f'"{tmp_path}/\\1/', cell).partition("import nbtrain\n")[0], {})
        return asked[0]

    return run


def test_the_install_cell_takes_what_is_beside_it_then_the_git_url_then_the_hosts(install, monkeypatch):
    with pytest.raises(SystemExit, match="Upload nbtrain's wheel"):
        install()
    write_files(
        ".", {"content/drive/MyDrive/nbtrain-1-py3-none-any (1).whl": "", "kaggle/input/a/b/c/nbtrain-2-x.whl": ""}
    )
    assert Path(install()).name == "nbtrain-1-py3-none-any.whl"
    monkeypatch.setenv("KAGGLE_KERNEL_RUN_TYPE", "Interactive")
    assert Path(install()).name == "nbtrain-2-x.whl"
    assert install("file:///clone") == "git+file:///clone"
    write_files(
        "nbtrain", dict.fromkeys(["nbtrain/a", "widgets/nbtrain_widgets/a", "notebooks/a", "pyproject.toml"], "")
    )
    assert Path(install("file:///clone"), "pyproject.toml").is_file()
    write_files(".", {"nbtrain-3-x.whl": ""})
    assert Path(install()).name == "nbtrain-3-x.whl"


def test_pips_errors_are_shown_and_kaggles_switch_is_named(install, hub, monkeypatch, capsys):
    hub.drop = "."
    ask = ["-m", "pip", "--isolated", "download", "-q", "--retries", "1", "-i", hub.url, "anything"]
    environment = os.environ | {"PIP_CONFIG_FILE": os.devnull}
    offline = subprocess.run([sys.executable, *ask], capture_output=True, text=True, env=environment)
    monkeypatch.setenv("KAGGLE_KERNEL_RUN_TYPE", "Interactive")
    for pip, message in ((offline, "Internet switch is off"), (subprocess.CompletedProcess([], 1, "", "Bad"), "above")):
        with pytest.raises(SystemExit, match=message):
            install("file:///clone", pip)
        assert pip.stderr in capsys.readouterr().out


@pytest.mark.slow(takes_minutes=True)
def test_the_tutorial_on_pairs_runs_through_and_beats_bicubic_by_a_decibel():
    outputs = run_all(read("pairs"))
    assert all(words in outputs for words in ("Finished at step", "source, result, truth", "gain over the source"))
    [run] = [nbtrain.Run(file.parent) for file in Path().rglob("run.json")]
    gains = []
    for number in range(COUNT, COUNT + 16):
        small = (truth := good_picture(number)).resize((16, 16), Image.Resampling.BICUBIC)
        [result] = run.sample(None, source=small, count=1, on_event=Log())
        gains.append(psnr(result, truth) - psnr(small.resize(truth.size, Image.Resampling.BICUBIC), truth))
    assert sum(gains) / len(gains) > 1


BENCHMARK = HOME.parent / "benchmarks/on_a_card.ipynb"
ON_THE_PRACTICE_MODEL = """
MODEL = "practice"
SUBJECTS = ["one"]
SETTINGS = {"steps": 4, "num_class_images": 2, "sample_steps": 2, "memory_limit": 4}
JUDGE = %r
"""
READ_THE_DATA_SET = """
MODEL = "sd15"
(HOME / "dreambooth/dataset").mkdir(parents=True)
templates = [f"'a {{0}} {{1}} {word} {n}'.format(x, y)," for word in ("thing", "animal") for n in range(25)]
(HOME / "dreambooth/dataset/prompts_and_classes.txt").write_text("\\n".join(["dog2,dog", "bear,soft toy", *templates]))
assert from_the_data_set("dog2").prompts == [f"a sks dog animal {n}" for n in range(25)]
assert from_the_data_set("bear").prompts == [f"a sks soft toy thing {n}" for n in range(25)]
assert from_the_data_set("bear").jobs["fast"].class_prompt == "a soft toy"
"""


@pytest.mark.slow
def test_the_benchmark_for_a_card_writes_its_table(dino_folder):
    notebook = nbformat.read(BENCHMARK, 4)
    assert notebook.cells[1].source == first_cell.searching([])
    notebook.cells[2].source += ON_THE_PRACTICE_MODEL % str(dino_folder)
    run_all(notebook, READ_THE_DATA_SET)
    rows = [line.split("|")[1:-1] for line in Path("nbtrain-benchmark/results.md").read_text().splitlines()[5:]]
    assert [row[1].strip() for row in rows] == ["classic", "fast", "classic", "fast"]
    for _, _, likeness, _, peak, _ in rows:
        assert 0 < float(likeness.split()[0]) < 1
        measured, planned = map(float, re.findall(r"[\d.]+", peak))
        assert measured == pytest.approx(planned, abs=0.03)


STOP_HALFWAY = """
def listen(event, dashboard=Dashboard()):
    dashboard(event)
    if isinstance(event, nbtrain.events.Step) and event.step == 3:
        raise KeyboardInterrupt
"""
ADD_THE_TOKEN_AND_PUSH = f"""
import json, os
from google.colab import account
json.dump(account() | {{"secrets": {{"HF_TOKEN": {WRITE_TOKEN!r}}}}}, open(os.environ["STAND_IN_ACCOUNT"] + "~", "w"))
os.replace(os.environ["STAND_IN_ACCOUNT"] + "~", os.environ["STAND_IN_ACCOUNT"])
panel = PushPanel(run); panel.repo.value = "me/ball"; panel.push.click()
DownloadPanel(run).download.click()
"""
EDIT_AFTER_FLUSHING = """
panel = SamplePanel(run)
nbtrain.flush_drive()
form.update(steps=99); form.receive({"a.txt": b"a"}); panel.draw.click()
assert "not mounted" in form.status.value and not os.path.exists("/content/drive")
os.makedirs("/content/drive/My Drive/left by another program")
assert (nbtrain.project("lesson") / "run/run.json").exists()
"""


@pytest.mark.slow
def test_a_shared_notebook_installs_itself_and_goes_on_after_the_machine_is_wiped(hub, monkeypatch):
    """NBTRAIN_BARE_PYTHON names an environment with other packages, such as Colab's."""
    machine = Machine("colab", Path.cwd(), monkeypatch, bare=os.environ.get("NBTRAIN_BARE_PYTHON", sys.executable))
    job = nbtrain.practice_job("teacher").replace(steps=40, num_class_images=2, sample_steps=2, preview_every=0)
    path = nbtrain.notebook("quickstart", job, "lesson")
    shutil.rmtree("teacher")

    notebook = nbformat.read(path, 4)
    [cell] = [cell for cell in notebook.cells if "nbtrain.train(" in cell.source]
    cell.source = STOP_HALFWAY + cell.source.replace("Dashboard()", "listen")
    with pytest.raises(CellExecutionError, match="unfinished"):
        machine.run_all(notebook)
    stopped = nbtrain.Run(machine.projects / "lesson/run").step

    is_its_own = "assert 'disk-2' in nbtrain.__file__ and nbtrain.notebook('sd15_lora').exists()"
    outputs = machine.run_all(nbformat.read(path, 4), is_its_own, ADD_THE_TOKEN_AND_PUSH, EDIT_AFTER_FLUSHING)
    run = nbtrain.Run(machine.projects / "lesson/run")
    assert (run.step, run.resumed_from, run.class_images) == (40, stopped, {"generated": 0, "reused": 2})
    assert 0 < stopped < 40
    assert ("Installing nbtrain" in outputs, len(hub.repos["me/ball"].commits)) == (True, 1)
    assert any(line.startswith("download lesson-40.safetensors") for line in machine.account.requests)


@pytest.mark.slow
@pytest.mark.parametrize("host", ["colab", "kaggle"])
def test_a_committed_notebook_needs_its_wheel_only_once(host, monkeypatch):
    machine, built = Machine(host, Path.cwd(), monkeypatch, bare=sys.executable), wheel.build(False)
    upload = write_files(
        machine.uploads / ("" if host == "colab" else "datasets/me/wheel"), {built.name: built.content}
    )
    for _ in range(2 if host == "colab" else 1):
        notebook = read("sd15_lora")
        with pytest.raises(CellExecutionError, match="Add your photos"):
            machine.run_all(notebook)
        assert "Installing nbtrain" in json.dumps(notebook.cells[1].outputs)
        (upload / built.name).unlink(missing_ok=True)
