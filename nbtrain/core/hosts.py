"""Everything that differs between hosts: Colab, Kaggle, Windows, and launchers such as torchrun."""

from __future__ import annotations

import os
import platform
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from nbtrain.core.errors import UserError
from nbtrain.core.secrets import refuse_tokens

DRIVE_MOUNT = Path("/content/drive")
_SLOW_FILE_SYSTEMS = ("fuse.", "nfs", "cifs", "smb", "afpfs", "webdav", "davfs")
_NO_DRIVE = (
    "Google Drive is not in use. Everything on this machine, uploads included, is lost when it disconnects: "
    "download or push your result as soon as it is ready."
)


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
    if on_colab() and mount_of(output) is None:
        return _NO_DRIVE
    if on_kaggle():
        return (
            "Kaggle keeps /kaggle/working only with file persistence on, or in a saved version. Turn one on, or push"
            " your result."
        )
    return None


def project(name: str, drive: bool = True) -> Path:
    """A folder for a job, its photos and its run: on Google Drive in Colab, and in the working directory elsewhere."""
    refuse_tokens({"name": name})
    if not re.fullmatch(r"\w[\w .-]*", name):
        raise UserError(f"{name!r} cannot be a folder's name. Use letters, digits, spaces, dots and dashes.")
    on_drive = drive and on_colab() and _mount_drive()
    folder = (DRIVE_MOUNT / "MyDrive" / "nbtrain" if on_drive else Path.cwd()) / name
    folder.mkdir(parents=True, exist_ok=True)
    if warning := loss_warning(folder):
        print(warning)
    return folder


def flush_drive() -> None:
    """Wait until Drive has uploaded everything, and unmount it. Call this before you end a Colab runtime."""
    if on_colab() and os.path.ismount(DRIVE_MOUNT):
        from google.colab import drive

        drive.flush_and_unmount()


def download_in_colab(file: Path) -> None:
    from google.colab import files

    files.download(str(file))


def _mount_drive() -> bool:
    if not os.path.ismount(DRIVE_MOUNT):
        try:
            from google.colab import drive

            drive.mount(str(DRIVE_MOUNT))
        except Exception as error:  # declined, timed out, or not offered on this runtime
            print(f"Drive could not be mounted: {error}")
    return os.path.ismount(DRIVE_MOUNT)


def hub_token() -> str | None:
    """The Hub client's token, which covers Colab's secret, or else Kaggle's secret HF_TOKEN."""
    from huggingface_hub import get_token

    if (token := get_token()) or not on_kaggle():
        return token
    try:
        from kaggle_secrets import UserSecretsClient

        return str(UserSecretsClient().get_secret("HF_TOKEN"))
    except Exception:  # no such secret, or it is not attached to this notebook
        return None
