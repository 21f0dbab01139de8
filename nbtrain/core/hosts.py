"""Everything that differs between hosts: Colab, Kaggle, Windows, and launchers such as torchrun."""

from __future__ import annotations

import filecmp
import os
import platform
import re
import shutil
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from nbtrain.core.errors import UserError
from nbtrain.core.full_disk import explaining_full_disk
from nbtrain.core.secrets import refuse_tokens

DRIVE_MOUNT = Path("/content/drive")
KAGGLE_OUTPUT = Path("/kaggle/working")
LARGEST_COLAB_DOWNLOAD = 256 * 2**20
_SLOW_FILE_SYSTEMS = ("fuse.", "nfs", "cifs", "smb", "afpfs", "webdav", "davfs")
_NO_DRIVE = (
    "Google Drive is not in use. Everything on this machine, uploads included, is lost when it disconnects: "
    "download or push your result as soon as it is ready."
)
_KAGGLE_NEEDS_PERSISTENCE = (
    "Unless file persistence is on, Kaggle deletes your photos and this run when the session ends, and nbtrain cannot"
    " see whether it is. Turn it on in the session's options now, or download or push your result before you leave."
)
_OUTSIDE_KAGGLE_OUTPUT = (
    "This folder is outside /kaggle/working, so Kaggle deletes it when the session ends, even with file persistence on."
    " Choose a folder in /kaggle/working, or download or push your result before you leave."
)
LOSS_WARNINGS = (_NO_DRIVE, _KAGGLE_NEEDS_PERSISTENCE, _OUTSIDE_KAGGLE_OUTPUT)


class SecretError(Exception):
    pass


def in_notebook() -> bool:
    return hasattr(_shell(), "kernel")


def after_each_cell(callback: Callable[..., None]) -> None:
    if (shell := _shell()) and callback not in shell.events.callbacks["post_run_cell"]:
        shell.events.register("post_run_cell", callback)


def _shell() -> Any:
    return sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None


def on_kaggle() -> bool:
    return "KAGGLE_KERNEL_RUN_TYPE" in os.environ


def on_colab() -> bool:
    # Kaggle's image is built on Colab's, so it is ruled out first.
    return not on_kaggle() and ("COLAB_RELEASE_TAG" in os.environ or "google.colab" in sys.modules)


def keeps_only_output() -> bool:
    """Whether an ordinary output folder outlives the machine, and the cache does not."""
    return on_kaggle()


def on_windows() -> bool:
    return os.name == "nt"


def has_windows_driver() -> bool:
    """On Windows and WSL, a full card spills into RAM and crawls, and expandable segments can fail at once."""
    return on_windows() or "microsoft" in platform.release().lower()


def launched_processes() -> int:
    """How many processes `torchrun` or `accelerate launch` started; 0 outside them."""
    count = int(os.environ.get("WORLD_SIZE", 0)) if "LOCAL_RANK" in os.environ else 0
    return count if count > 1 else 0


def is_main_process() -> bool:
    return not launched_processes() or os.environ.get("RANK", "0") == "0"


def mount_of(path: Path) -> Path | None:
    """The Drive or network mount that `path` is on, if any."""
    import psutil

    path = Path(os.path.realpath(path))
    if path.is_relative_to(DRIVE_MOUNT):
        return DRIVE_MOUNT
    mounts = [mount for mount in psutil.disk_partitions(all=True) if path.is_relative_to(mount.mountpoint)]
    mount = max(reversed(mounts), key=lambda mount: len(mount.mountpoint), default=None)
    slow = mount and mount.fstype.startswith(_SLOW_FILE_SYSTEMS) and "overlay" not in mount.fstype
    return Path(mount.mountpoint) if mount and slow else None


def require_mounted(path: Path) -> None:
    """Writing under an unmounted Drive would make a local folder that only looks like it."""
    if not path.is_relative_to(DRIVE_MOUNT):
        return
    if not os.path.ismount(DRIVE_MOUNT):
        raise UserError(
            f"{path} is on Google Drive, which is not mounted. Run nbtrain.project(NAME) first, or choose another"
            " folder."
        )
    if path.relative_to(DRIVE_MOUNT).parts[:1] not in (
        ("MyDrive",),
        ("My Drive",),
        ("Shareddrives",),
        ("Shared drives",),
    ):
        raise UserError(f"{path} is not inside your Drive. Put it under {DRIVE_MOUNT / 'MyDrive'}.")


def loss_warning(output: Path) -> str | None:
    """Return a warning if the host may delete `output` along with the machine."""
    if on_colab() and mount_of(output) is None:
        return _NO_DRIVE
    if not on_kaggle():
        return None
    if not output.resolve().is_relative_to(KAGGLE_OUTPUT):
        return _OUTSIDE_KAGGLE_OUTPUT
    if os.environ["KAGGLE_KERNEL_RUN_TYPE"] == "Batch":  # a saved version keeps its output
        return None
    return _KAGGLE_NEEDS_PERSISTENCE


def project(name: str, drive: bool = True) -> Path:
    """A folder for a job, its photos and its run: on Google Drive in Colab, and in the working directory elsewhere."""
    refuse_tokens({"name": name})
    if not re.fullmatch(r"\w[\w .-]*", name):
        raise UserError(f"{name!r} cannot be a folder's name. Use letters, digits, spaces, dots and dashes.")
    on_drive = drive and on_colab() and _mount_drive()
    folder = (DRIVE_MOUNT / "MyDrive" / "nbtrain" if on_drive else Path.cwd()) / name
    with explaining_full_disk(folder):
        folder.mkdir(parents=True, exist_ok=True)
    if on_drive:
        _keep_wheels(folder.parent)
    if warning := loss_warning(folder):
        print(warning)
    return folder


def flush_drive(remount: bool = False) -> None:
    """Wait until Drive has uploaded everything. Call this before you end a Colab runtime; elsewhere it does nothing.

    Colab can only flush Drive by unmounting it. With `remount` it is then mounted again, so that you can work on.
    """
    if not (on_colab() and os.path.ismount(DRIVE_MOUNT)):
        return
    from google.colab import drive

    print("Waiting until Google Drive has uploaded everything. Keep this runtime open...", flush=True)
    try:
        drive.flush_and_unmount()
    except Exception as error:
        raise UserError(
            f"Drive has not confirmed the upload ({error}), so your latest files may be only on this machine. Check"
            " that Drive has room, and run this again, or download or push your result."
        ) from None
    print("Drive has finished uploading.")
    if remount and not _mount_drive():
        print("To work on, run the cell with nbtrain.project(...) again.")


def download_in_colab(file: Path) -> str:
    """Start the browser's download, or else say how to get the file."""
    from google.colab import files

    if file.stat().st_size <= LARGEST_COLAB_DOWNLOAD:
        files.download(str(file))
        return ""
    why = "Colab would hold all of it in this tab's memory, so take it from Google Drive."
    if file.is_relative_to(DRIVE_MOUNT):
        place = " > ".join(file.relative_to(DRIVE_MOUNT).parts).replace("MyDrive", "My Drive", 1)
        return f"{why} Run nbtrain.flush_drive(), which waits for the upload, and then find it at {place}."
    return f'{why} Put it there with: import shutil; shutil.copy({str(file)!r}, nbtrain.project("downloads"))'


def offline_advice() -> str:
    if on_kaggle():
        return "On Kaggle, turn on Internet under Settings; that needs a verified phone number."
    return "Check the connection."


def read_secret(name: str) -> str | None:
    """From Colab's or Kaggle's store. Raises `SecretError` if one may be there that cannot be read."""
    if on_kaggle():
        return _kaggle_secret(name)
    return _colab_secret(name) if on_colab() else None


def _kaggle_secret(name: str) -> str | None:
    try:
        from kaggle_secrets import UserSecretsClient

        return str(UserSecretsClient().get_secret(name))
    except ConnectionError:
        raise SecretError(f"Kaggle's secrets cannot be reached. {offline_advice()}") from None
    except Exception:  # no such secret, or it is not attached to this notebook
        return None


def _colab_secret(name: str) -> str | None:
    try:
        from google.colab import userdata

        return str(userdata.get(name))
    except Exception as error:
        match type(error).__name__:
            case "SecretNotFoundError":
                return None
            case "NotebookAccessError":
                raise SecretError(f"Turn on Notebook access for the secret {name}, under the key icon.") from None
        raise SecretError(
            f"Colab did not hand over the secret {name}. Do this from a Python cell, with the tab open."
        ) from None


def _mount_drive() -> bool:
    if not os.path.ismount(DRIVE_MOUNT):
        try:
            from google.colab import drive

            _clear_mount_point()
            drive.mount(str(DRIVE_MOUNT))
        except Exception as error:  # declined, timed out, or not offered on this runtime
            print(f"Drive could not be mounted: {error}")
    return os.path.ismount(DRIVE_MOUNT)


def _clear_mount_point() -> None:
    """Drive mounts only on an empty folder, and takes one that holds My Drive for itself."""
    if DRIVE_MOUNT.is_dir() and any(DRIVE_MOUNT.iterdir()):
        aside = Path(tempfile.mkdtemp(prefix="not-on-drive-", dir=DRIVE_MOUNT.parent))
        DRIVE_MOUNT.replace(aside)
        print(f"Files were saved in {DRIVE_MOUNT} while Drive was not mounted. They are now in {aside}.")


def _keep_wheels(folder: Path) -> None:
    """The tutorials' first cell looks there, so an uploaded wheel need not be uploaded again."""
    for wheel in Path.cwd().glob("nbtrain-*.whl"):
        kept = folder / wheel.name
        with suppress(OSError):
            if not (kept.exists() and filecmp.cmp(wheel, kept, shallow=False)):
                shutil.copyfile(wheel, kept)
