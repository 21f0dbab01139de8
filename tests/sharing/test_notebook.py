"""What `nbtrain notebook` writes. test_notebooks.py runs it on a bare machine."""

import base64
import importlib.metadata
import io
import json
import lzma
import re
import subprocess
import threading
import zipfile
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import nbformat
import pytest
from nbtrain_widgets import JobForm
from support.helpers import command, noise_png, refused, write_files
from support.hub_server import WRITE_TOKEN, Repo

import nbtrain
from nbtrain import Job, UserError
from nbtrain.sharing import access
from nbtrain.sharing.notebook import write_notebook
from nbtrain.sharing.tutorials import TUTORIALS

ROOT = Path(__file__).parents[2]
AWKWARD = 'a photo of zwx "dog\\ \'\'\' """ \\1 {x} 犬'


def cells(path):
    notebook = nbformat.read(path, 4)
    nbformat.validate(notebook)
    return notebook.cells


def install_cell(path):
    [source] = [cell.source for cell in cells(path) if cell.source.startswith("# @title Install")]
    return source


def carried(path):
    parts = [cell.source.split('"""')[1] for cell in cells(path) if cell.source.startswith("# @title nbtrain's files")]
    if not parts:
        return None
    return zipfile.ZipFile(io.BytesIO(lzma.decompress(b"".join(map(base64.b64decode, parts)))))


def readable_text(path):
    """Return every cell but those that install nbtrain."""
    return "\n".join(cell.source for cell in cells(path) if not cell.source.startswith("# @title"))


def sampled_prompts(path):
    """Return the prompts that the sample cells ask for, with the student's job."""
    prompts = []
    run = SimpleNamespace(sample=lambda prompt, **_: prompts.append(prompt))
    space = {"job": students_job(path), "run": run}
    for cell in cells(path):
        if cell.source.startswith("run.sample("):
            exec(cell.source, space)
    return prompts


def students_job(path):
    space = {"nbtrain": nbtrain, "JobForm": JobForm}
    for cell in cells(path):
        if cell.source.startswith(("project = ", "form = ")):
            exec(cell.source, space)
    return space["form"].job


def git(*arguments, folder="."):
    identity = ["-c", "user.name=nbtrain", "-c", "user.email=nbtrain@example.com"]
    return subprocess.check_output(["git", "-C", folder, *identity, *arguments], text=True).strip()


@pytest.fixture
def installed_from(monkeypatch, tmp_path):
    """Have pip's note say that nbtrain came from a URL. The repo me/nbtrain is also what github.com serves."""
    git("init", "-q", "-b", "main", "server/me/nbtrain")
    git("commit", "-q", "--allow-empty", "-m", "Begin", folder="server/me/nbtrain")
    git("update-server-info", folder="server/me/nbtrain")
    write_files(".", {"gitconfig": f'[url "{tmp_path}/server/"]\ninsteadOf = https://github.com/\n'})
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(tmp_path / "gitconfig"))
    commit, read = git("rev-parse", "HEAD", folder="server/me/nbtrain"), importlib.metadata.PathDistribution.read_text

    def install(url):
        note = json.dumps({"url": url, "vcs_info": {"vcs": "git", "commit_id": commit}})
        monkeypatch.setattr(
            importlib.metadata.PathDistribution,
            "read_text",
            lambda self, name: note if name == "direct_url.json" else read(self, name),
        )
        return commit

    return install


@pytest.mark.parametrize("name", ["quickstart", "sdxl_lora"])
def test_it_carries_every_file_of_the_package_and_the_practice_model_only_in_the_quickstart(name, capsys):
    code, result, _ = command(capsys, "notebook", name)
    path, wheel = Path(result["notebook"]), carried(result["notebook"])
    assert (code, path, cells(path)[1].metadata.cellView) == (0, Path(f"{name}.ipynb").absolute(), "form")
    assert (path.stat().st_size < 10**6) == (name != "quickstart")
    assert max(len(json.dumps(cell.source)) for cell in cells(path)) < 2.1e6  # Jupyter's messages end at 10 MiB
    assert all(cell.metadata.jupyter.source_hidden for cell in cells(path) if cell.source.startswith("# @title"))
    homes = [Path(module.__file__).parent for module in (nbtrain, importlib.import_module("nbtrain_widgets"))]
    files = {file.relative_to(home.parent).as_posix() for home in homes for file in home.rglob("*.*") if file.is_file()}
    wanted = {file for file in files if not file.endswith(".pyc") and (name == "quickstart" or "/model/" not in file)}
    wanted |= {f"nbtrain/notebooks/{tutorial}.ipynb" for tutorial in TUTORIALS}
    assert {file for file in wheel.namelist() if ".dist-info" not in file} == wanted
    assert not re.search(r"\]\(\w+\.ipynb\)|drive=False\)", path.read_text())


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("sd15_lora", {"model": "pony", "prompt": AWKWARD, "rank": 8, "preview_prompts": [AWKWARD], "flip": False}),
        ("sdxl_lora", {"model": "sdxl", "prompt": "a photo of zwx cat", "class_prompt": "a photo of cat"}),
        ("sd15_full_dreambooth", {"model": "sd15", "prompt": "a picture in ink style", "method": "full"}),
        ("captioned_dataset", {"model": "sd21", "learning_rate": 3e-5}),
    ],
)
def test_the_students_job_is_the_teachers_without_what_is_private(name, settings, tmp_path):
    private = {"captions": {"a.png": "my daughter"}, "excluded": ["my daughter.png"], "hub_repo": "teacher/mine"}
    private |= {"init_lora": "secret/a.safetensors"} if "method" not in settings else {"device": "mps"}
    job = Job(images="secret/photos", output="secret/run", **settings)
    Path("lesson").mkdir()
    job.replace(**private).save("job.toml")
    path = nbtrain.notebook(name, "job.toml", "lesson.ipynb")
    wheel = carried(path)
    texts = [path.read_bytes(), *map(wheel.read, wheel.namelist())]
    assert not any(
        word.encode() in text
        for word in ("daughter", "secret/", "teacher/", str(tmp_path), str(ROOT))
        for text in texts
    )
    assert (
        students_job(path).model_dump()
        == job.replace(images="lesson/photos", output="lesson/run").anchored().model_dump()
    )


def test_the_quickstarts_own_job_comes_back_whole():
    job = nbtrain.practice_job("teacher").replace(steps=77)
    students = students_job(nbtrain.notebook("quickstart", job))
    assert students.model_dump() == nbtrain.practice_job(Path(students.output).parent).replace(steps=77).model_dump()


@pytest.fixture
def from_github(installed_from):
    """Notebooks then carry no code, and are written at once."""
    installed_from("https://github.com/me/nbtrain")


@pytest.mark.parametrize("name", [name for name, tutorial in TUTORIALS.items() if tutorial.has_subject])
def test_no_cell_keeps_the_tutorials_subject(name, from_github):
    job = Job(
        model="practice", images="./a", output="run", prompt="a photo of qrv kite", class_prompt="a photo of kite"
    )
    path = nbtrain.notebook(name, job)
    assert re.findall(r"\b(?:sks|zwx|balls?|purple)\b", readable_text(path)) == []
    if name != "captioned_dataset":
        assert sampled_prompts(path)[0].startswith("a photo of qrv kite")


@pytest.mark.parametrize(
    ("name", "settings", "prompts"),
    [
        ("quickstart", 'trigger = "qrv"', ["a photo of qrv ball in the snow", "a photo of ball"]),
        ("quickstart", 'class_prompt = "a photo of kite"', ["a photo of sks kite in the snow", "a photo of kite"]),
        ("quickstart", 'prompt = "qrv"', ["qrv in the snow", "a photo of a toy"]),
        ("sdxl_character", 'trigger = "qrv"', ["qrv, solo, full body, beach, masterpiece"]),
        ("sd15_lora", '[[concepts]]\nimages = "./cats"\nprompt = "qrv cat"', ["qrv cat on the beach"]),
        ("sd15_lora", '[[concepts]]\nimages = "teacher/cats"\nprompt = "qrv cat"', ["qrv cat on the beach"]),
        ("sd15_lora", 'model = "sd15"\nimages = "teacher/cats"\noutput = "run"', ["a picture on the beach"]),
    ],
)
def test_the_samples_follow_whatever_the_job_says_of_its_subject(name, settings, prompts, from_github, hub):
    hub.repos["teacher/cats"] = Repo(commits=[{}])
    write_files(".", {"job.toml": settings})
    assert sampled_prompts(nbtrain.notebook(name, "job.toml")) == prompts


@pytest.mark.parametrize("subject", [1, 2])
def test_the_student_gets_the_teachers_practice_subject(subject, from_github):
    job = nbtrain.practice_job("teacher", subject)
    students = students_job(nbtrain.notebook("quickstart", job))
    assert (students.prompt, students.captions) == (job.prompt, job.captions)
    assert Path(students.images, "room.png").read_bytes() == Path(job.images, "room.png").read_bytes()


def test_a_teacher_is_told_when_a_toy_stands_in_for_their_own_photos(from_github):
    toys = nbtrain.practice_job("teacher")
    own = toys.replace(images=write_files("dogs", {"1.png": noise_png()}), captions={})
    assert ["images" in write_notebook("quickstart", job).left_out for job in (toys, own)] == [False, True]


def test_a_tutorial_that_could_not_run_the_job_is_refused():
    with refused("job_has_pairs", '"pairs"'):
        nbtrain.notebook("sd15_lora", Job(model="sd15", images="./a", output="run", degrade=2))
    with refused("job_has_no_pairs"):
        nbtrain.notebook("pairs", nbtrain.practice_job("teacher"))


@pytest.mark.slow
def test_a_few_settings_change_the_tutorials_own_and_each_lesson_has_its_project():
    def shared(name, settings, output=None):
        write_files(".", {"job.toml": settings})
        return students_job(nbtrain.notebook(name, "job.toml", output))

    first, second = shared("sdxl_lora", "rank = 64", "week 3"), shared("sdxl_lora", "steps = 9", "week 4")
    assert (first.rank, Path(first.output).parent.name, first.recipe) == (64, "week 3", "classic")
    assert (second.rank, second.steps, second.prompt) == (16, 9, "a photo of sks")
    assert shared("sd15_full_dreambooth", 'prompt = "zwx cat"').method == "full"
    character = shared("sdxl_character", "steps = 9")
    assert (character.trigger, character.shuffle_tags, character.steps, character.epochs) == ("zwx", True, 9, None)
    assert len(nbtrain.check(shared("quickstart", "steps = 30")).photos) == 6
    with pytest.raises(UserError, match='"pony"'):
        shared("sdxl_lora", 'model = "ponny"')


@pytest.mark.parametrize(
    ("settings", "kept", "left_out"),
    [
        ('model = "my.safetensors"\nprediction_type = "epsilon"', 'model="sdxl"', ["model", "prediction_type"]),
        ('model = "https://files.example/a?signature=abc"', 'model="sdxl"', ["model"]),
        ('model = "https://civitai.com/models/7?modelVersionId=1"', "modelVersionId=1", []),
        ('images = "teacher/cats"\nrank = 2', 'images="teacher/cats"', []),
        ('images = "family/anna"', 'model="sdxl"', ["images"]),
        ('[[concepts]]\nimages = "./cats"', 'model="sdxl"', ["concepts"]),
    ],
)
def test_a_job_file_may_be_partial_and_what_is_left_out_is_said(capsys, hub, settings, kept, left_out):
    hub.repos["teacher/cats"] = Repo(commits=[{}])
    write_files(".", {"job.toml": settings})
    _, result, _ = command(capsys, "notebook", "SDXL-lora.ipynb", "--job", "job.toml")
    [form] = [cell.source for cell in cells(result["notebook"]) if cell.source.startswith("form =")]
    assert (kept in form, result["left_out"]) == (True, left_out)
    assert ("datasets>=4" in install_cell(result["notebook"])) == ("teacher" in settings)


def test_hub_repos_that_a_student_cannot_read_are_pointed_out(hub):
    hub.repos["teacher/open"] = Repo(commits=[{}])
    hub.repos["teacher/gated"] = Repo(gated=True, commits=[{}])
    for name in ("model", "vae", "cats"):
        hub.repos[f"teacher/{name}"] = Repo(private=True, commits=[{}])
    job = Job(
        model="teacher/model/mix.safetensors",
        vae="https://huggingface.co/teacher/vae/blob/main/vae.safetensors",
        caption_model="teacher/gated",
        images="teacher/open",
        concepts=[{"images": "teacher/cats"}],
        output="run",
    )
    shared = write_notebook("sd15_lora", job)
    private = dict.fromkeys(["teacher/model", "teacher/vae", "teacher/cats"], access.PRIVATE)
    assert shared.restricted == private | {"teacher/gated": access.GATED}
    for text in (shared.describe(), cells(shared.path)[0].source):
        assert all(repo in text for repo in shared.restricted)
        assert "teacher/open" not in text

    hub.drop = "."
    offline = write_notebook("sd15_lora", Job(model="teacher/open", images="./photos", output="run"))
    assert offline.restricted == {"teacher/open": access.UNKNOWN}


def test_mistakes_are_named_and_no_work_is_overwritten(capsys):
    write_files(".", {"job.toml": f'prompt = "{WRITE_TOKEN}"'})
    for arguments, message in ((["sdxl"], "Choose one of quickstart"), (["sd15_lora", "--job", "job.toml"], "token")):
        code, _, errors = command(capsys, "notebook", *arguments)
        assert (code, message in errors, WRITE_TOKEN in errors) == (2, True, False)
    path = nbtrain.notebook("sd15_lora")
    assert nbtrain.notebook("sd15_lora") == nbtrain.notebook("sdxl_lora", output=path) == path
    path.write_text(edited := path.read_text().replace("SDXL draws", "I think SDXL draws"))
    assert nbtrain.notebook("sd15_lora").name == "sd15_lora-2.ipynb"
    with refused("would_overwrite_work"):
        nbtrain.notebook("sd15_lora", output=path)
    assert path.read_text() == edited


@pytest.mark.parametrize("url", ["https://github.com/me/nbtrain", "ssh://git@github.com/me/nbtrain.git"])
def test_from_github_it_installs_the_commit_and_has_a_badge(installed_from, url):
    commit, path = installed_from(url), nbtrain.notebook("quickstart")
    assert carried(path) is None
    assert f'GIT_URL = "https://github.com/me/nbtrain@{commit}"' in install_cell(path)
    assert f"google.com/github/me/nbtrain/blob/{commit}/notebooks/quickstart.ipynb)" in cells(path)[0].source
    git("init", "-q", "-b", "term-1", "course")
    git("remote", "add", "origin", "git@github.com:me/course.git", folder="course")
    path = nbtrain.notebook("quickstart", output="course/week 1/")
    assert "/github/me/course/blob/term-1/week%201/quickstart.ipynb)" in cells(path)[0].source


@pytest.mark.parametrize(
    "url", ["https://github.com/me/private", "file://{}/server/me/nbtrain", "https://me:pass@git.example/a"]
)
def test_a_url_that_others_cannot_read_is_never_named(installed_from, tmp_path, url):
    installed_from(url.format(tmp_path))
    path = nbtrain.notebook("sd15_lora")
    assert carried(path) and 'GIT_URL = ""' in install_cell(path)
    assert "colab.research" not in cells(path)[0].source


def test_a_url_of_the_local_network_comes_with_the_code_for_those_outside(installed_from, tmp_path):
    server = ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path / "server"))
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    commit = installed_from(url := f"http://127.0.0.1:{server.server_port}/me/nbtrain/.git")
    path = nbtrain.notebook("sd15_lora")
    server.shutdown()
    assert carried(path) and f"{url}@{commit}" in install_cell(path)


def test_the_forms_button_writes_the_tutorial_that_suits_the_job():
    form = JobForm("my cats", model="illustrious", name="zwx", rank=32)
    form.sharing.toggle()
    [share] = form.sharing.body.children
    share.write.click()
    assert 'download="my cats.ipynb"' in share.result.value
    assert cells("my cats/my cats.ipynb")[0].source.startswith("# An SDXL LoRA")
    job = students_job("my cats/my cats.ipynb")
    assert (job.model, job.prompt, job.rank) == ("illustrious", "a photo of zwx", 32)
