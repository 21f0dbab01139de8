"""Real mounts, in the machine's own namespace."""

import os
import subprocess

from google.colab import account, errors, note


def mount(mountpoint, force_remount=False, timeout_ms=120000, readonly=False):
    if account().get("declines_drive"):
        raise errors.Error("credential propagation was unsuccessful")
    if os.path.isdir(os.path.join(mountpoint, "My Drive")):
        print(f"Drive already mounted at {mountpoint}")
        return
    if os.path.isdir(mountpoint) and os.listdir(mountpoint):
        raise ValueError("Mountpoint must not already contain files")
    os.makedirs(mountpoint, exist_ok=True)
    subprocess.run(["mount", "--bind", account()["drive"], mountpoint], check=True)


def flush_and_unmount(timeout_ms=None):
    note("flush")
    subprocess.run(["umount", "/content/drive"], check=True)
    os.rmdir("/content/drive")
