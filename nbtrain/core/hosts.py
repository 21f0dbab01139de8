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
_DRIVE_ROOTS = ("MyDrive", "My Drive", "Shareddrives", "Shared drives")
# A name that is safe as a folder on every system, such as "my-dog 2".
_PROJECT_NAME = re.compile(r"\w[\w .-]*")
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
    """Raised when the host may have a secret, but does not hand it over. The message says what to do."""


def in_notebook() -> bool:
    """Return whether this process is a Jupyter kernel."""
    return hasattr(_shell(), "kernel")


def after_each_cell(callback: Callable[..., None]) -> None:
    """Have IPython call `callback` after every cell. Outside IPython, or if it is registered already, do nothing."""
    shell = _shell()
    if shell and callback not in shell.events.callbacks["post_run_cell"]:
        shell.events.register("post_run_cell", callback)


def _shell() -> Any:
    """Return the running IPython shell, or None, without importing IPython."""
    if "IPython" not in sys.modules:
        return None
    return sys.modules["IPython"].get_ipython()


def on_kaggle() -> bool:
    """Return whether this is a Kaggle notebook."""
    return "KAGGLE_KERNEL_RUN_TYPE" in os.environ


def on_colab() -> bool:
    """Return whether this is a Google Colab runtime."""
    # Kaggle's image is built on Colab's, so it is ruled out first.
    return not on_kaggle() and ("COLAB_RELEASE_TAG" in os.environ or "google.colab" in sys.modules)


def keeps_only_output() -> bool:
    """Return whether the host keeps an ordinary output folder after the session, but not the cache."""
    return on_kaggle()


def on_windows() -> bool:
    """Return whether this is Windows itself, and not WSL."""
    return os.name == "nt"


def has_windows_driver() -> bool:
    """Return whether the GPU runs under Windows' driver, as it does on WSL too.

    With that driver, a full card spills into RAM and becomes very slow, and expandable segments can fail at once.
    """
    return on_windows() or "microsoft" in platform.release().lower()


def launched_processes() -> int:
    """Return how many processes `torchrun` or `accelerate launch` started, or 0 unless they started several."""
    if "LOCAL_RANK" not in os.environ:
        return 0
    count = int(os.environ.get("WORLD_SIZE", 0))
    return count if count > 1 else 0


def is_main_process() -> bool:
    """Return whether this is the only process, or the first of those that a launcher started."""
    return not launched_processes() or os.environ.get("RANK", "0") == "0"


def mount_of(path: Path) -> Path | None:
    """Return the Drive or network mount that `path` is on, or None if it is on a local disk."""
    import psutil

    path = Path(os.path.realpath(path))
    if path.is_relative_to(DRIVE_MOUNT):
        return DRIVE_MOUNT
    mounts = [mount for mount in psutil.disk_partitions(all=True) if path.is_relative_to(mount.mountpoint)]
    if not mounts:
        return None
    # The deepest mount point counts. Of several at the same point, the last one hides the others.
    mount = max(reversed(mounts), key=lambda mount: len(mount.mountpoint))
    if mount.fstype.startswith(_SLOW_FILE_SYSTEMS) and "overlay" not in mount.fstype:
        return Path(mount.mountpoint)
    return None


def require_mounted(path: Path) -> None:
    """Raise `UserError` if `path` looks like a place on Google Drive, but would not reach Drive.

    Writing under an unmounted Drive would create a local folder of the same name.
    """
    if not path.is_relative_to(DRIVE_MOUNT):
        return
    if not os.path.ismount(DRIVE_MOUNT):
        raise UserError(
            f"{path} is on Google Drive, which is not mounted. Run nbtrain.project(NAME) first, or choose another"
            " folder.",
            code="drive_not_mounted",
        )
    parts = path.relative_to(DRIVE_MOUNT).parts
    if not parts or parts[0] not in _DRIVE_ROOTS:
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
    """Create a folder for a job, its photos and its run, and return its path. An existing folder is reused.

    In Colab, this mounts Google Drive and uses `MyDrive/nbtrain/NAME`. Elsewhere, with `drive=False`, or if Drive
    cannot be mounted, the folder is in the working directory. A warning is printed if the host may delete the folder.

    `name` may hold letters, digits, spaces, dots and dashes. Any other name raises `UserError`.
    """
    refuse_tokens({"name": name})
    if not _PROJECT_NAME.fullmatch(name):
        raise UserError(f"{name!r} cannot be a folder's name. Use letters, digits, spaces, dots and dashes.")
    on_drive = drive and on_colab() and _mount_drive()
    parent = DRIVE_MOUNT / "MyDrive" / "nbtrain" if on_drive else Path.cwd()
    folder = parent / name
    with explaining_full_disk(folder):
        folder.mkdir(parents=True, exist_ok=True)
    if on_drive:
        _keep_wheels(folder.parent)
    if warning := loss_warning(folder):
        print(warning)
    return folder


def has_mounted_drive() -> bool:
    """Return whether this is Colab, with Google Drive mounted."""
    return on_colab() and os.path.ismount(DRIVE_MOUNT)


def flush_and_unmount_drive(remount: bool) -> None:
    """Wait for Drive's upload, which unmounts it. Raise `UserError` if Drive does not confirm the upload."""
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
    """Start the browser's download and return "". For a file that is too large, return how to get it instead."""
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
    """Return a sentence that says how to get a network connection on this host."""
    if on_kaggle():
        return "On Kaggle, turn on Internet under Settings; that needs a verified phone number."
    return "Check the connection."


def read_secret(name: str) -> str | None:
    """Return a secret from Colab's or Kaggle's store, or None. Raises `SecretError` if the store cannot be read."""
    if on_kaggle():
        return _kaggle_secret(name)
    if on_colab():
        return _colab_secret(name)
    return None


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
    """Mount Google Drive unless it is mounted already, and return whether it is mounted afterwards."""
    if not os.path.ismount(DRIVE_MOUNT):
        try:
            from google.colab import drive

            _clear_mount_point()
            drive.mount(str(DRIVE_MOUNT))
        except Exception as error:  # declined, timed out, or not offered on this runtime
            print(f"Drive could not be mounted: {error}")
    return os.path.ismount(DRIVE_MOUNT)


def _clear_mount_point() -> None:
    """Move local files out of the mount point, because Drive mounts only on an empty folder."""
    if DRIVE_MOUNT.is_dir() and any(DRIVE_MOUNT.iterdir()):
        aside = Path(tempfile.mkdtemp(prefix="not-on-drive-", dir=DRIVE_MOUNT.parent))
        DRIVE_MOUNT.replace(aside)
        print(f"Files were saved in {DRIVE_MOUNT} while Drive was not mounted. They are now in {aside}.")


def _keep_wheels(folder: Path) -> None:
    """Copy uploaded nbtrain wheels to `folder`, where the tutorials' first cell finds them in later sessions."""
    for wheel in Path.cwd().glob("nbtrain-*.whl"):
        kept = folder / wheel.name
        with suppress(OSError):
            if not (kept.exists() and filecmp.cmp(wheel, kept, shallow=False)):
                shutil.copyfile(wheel, kept)
