"""Colab and Kaggle machines: a kernel with their modules, in a mount namespace that has their folders."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

STAND_INS = Path(__file__).with_name("stand_ins")
MARKS = {
    "colab": {"COLAB_RELEASE_TAG": "release"},
    # Kaggle's image is built on Colab's.
    "kaggle": {
        "COLAB_RELEASE_TAG": "release",
        "KAGGLE_KERNEL_RUN_TYPE": "Interactive",
        "KAGGLE_USER_SECRETS_TOKEN": "x",
    },
}
_NEW_ROOT = """
mount -t tmpfs none {root} && cd {root}
for top in /*; do
    case $top in /content|/kaggle) continue;; esac
    if [ -L $top ]; then cp -P $top .; elif [ -d $top ]; then mkdir .$top && mount --rbind $top .$top; fi
done
"""
_FOLDERS = {
    "colab": "mkdir content && cp -r {uploads}/. content && start=/content",
    "kaggle": "mkdir -p kaggle/input kaggle/working && mount --bind {lasting} kaggle/working"
    " && mount --bind {uploads} kaggle/input && mount -o remount,bind,ro kaggle/input && start=/kaggle/working",
}


class Account:
    """What the user has set up at the host. It outlives the machines."""

    def __init__(self, folder):
        self.file, self.state = Path(folder, "account.json"), {}
        self.set(drive=str(Path(folder, "drive")))
        Path(folder, "drive/MyDrive").mkdir(parents=True)
        Path(folder, "drive/My Drive").symlink_to("MyDrive")

    def set(self, **changes):
        self.state |= changes
        self.file.write_text(json.dumps(self.state))

    @property
    def requests(self):
        log = Path(f"{self.file}.log")
        return log.read_text().splitlines() if log.exists() else []


class Machine:
    """Each `run_all` is a fresh one. With `bare`, it has the packages of that Python, and no nbtrain."""

    def __init__(self, host, folder, monkeypatch, bare=None):
        if not shutil.which("unshare") or subprocess.run(["unshare", "-rm", "true"]).returncode:
            pytest.skip("needs mount namespaces")
        self.host, self.folder, self.bare, self.visits = host, Path(folder, host), bare, 0
        self.uploads = self.folder / "uploads"
        self.uploads.mkdir(parents=True)
        self.account = Account(self.folder)
        self.lasting = self.folder / ("drive/MyDrive" if host == "colab" else "working")
        self.projects = self.lasting / "nbtrain" if host == "colab" else self.lasting
        self.projects.mkdir(exist_ok=True)
        monkeypatch.setenv("JUPYTER_PATH", str(self.folder))

    def run_all(self, notebook, *more):
        (self.folder / "kernels" / self.host).mkdir(parents=True, exist_ok=True)
        (self.folder / "kernels" / self.host / "kernel.json").write_text(json.dumps(self.fresh_kernel()))
        return run_all(notebook, *more, kernel=self.host)

    def fresh_kernel(self):
        """Return the spec of a kernel on a new disk."""
        self.visits += 1
        disk = self.folder / f"disk-{self.visits}"
        (disk / "root").mkdir(parents=True)
        # A run's lock is named after its path, which is the same on the machine of a test that runs beside this one.
        (disk / "tmp").mkdir()
        places = {"root": disk / "root", "uploads": self.uploads, "lasting": self.lasting}
        script = (_NEW_ROOT + _FOLDERS[self.host]).format(
            **{name: shlex.quote(str(one)) for name, one in places.items()}
        )
        kernel = [self._python(disk), "-m", "ipykernel_launcher", "-f", "{connection_file}"]
        kernel += ["--IPKernelApp.kernel_class=google.colab._shell.Kernel"] if self.host == "colab" else []
        return {
            "argv": ["unshare", "-rm", "sh", "-c", script + ' && exec unshare -R . -w $start "$@"', "sh", *kernel],
            "display_name": self.host,
            "language": "python",
            "env": MARKS[self.host]
            | {"STAND_IN_ACCOUNT": str(self.account.file), "PYTHONPATH": str(STAND_INS), "HF_TOKEN": ""}
            | {"HF_HOME": str(disk / "hub"), "NBTRAIN_CACHE": str(disk / "cache"), "TMPDIR": str(disk / "tmp")},
        }

    def _python(self, disk):
        if not self.bare:
            return sys.executable
        where = "import sysconfig; print(sysconfig.get_path('purelib'))"
        subprocess.run([self.bare, "-m", "venv", "--without-pip", disk / "venv"], check=True)
        python = str(disk / "venv/bin/python")
        shared, own = (subprocess.check_output([one, "-c", where], text=True).strip() for one in (self.bare, python))
        # The packages, but not the hook through which a checkout is installed.
        Path(own, "host.pth").write_text(shared)
        return python


def run_all(notebook, *more, kernel="python3"):
    import nbformat  # which takes seconds, and most tests do without
    from nbclient import NotebookClient

    notebook.cells += map(nbformat.v4.new_code_cell, more)
    NotebookClient(notebook, timeout=600, kernel_name=kernel, resources={"metadata": {"path": os.getcwd()}}).execute()
    return json.dumps([cell.get("outputs") for cell in notebook.cells])
