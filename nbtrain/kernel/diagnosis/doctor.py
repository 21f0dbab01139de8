"""`nbtrain doctor`: check the installation. The report holds no token, no path, and no user or host name."""

from __future__ import annotations

import html
import platform
import re
import shutil
import time
from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from nbtrain import events
from nbtrain.core import hosts
from nbtrain.core.files import GIB, cache_folder, free_name, nearest_existing, write_text
from nbtrain.core.secrets import without_tokens
from nbtrain.kernel import process, versions
from nbtrain.kernel.diagnosis.device_checks import check_device
from nbtrain.kernel.progress import or_progress_bar
from nbtrain.planning import hardware
from nbtrain.planning.search import usual_precision
from nbtrain.planning.setup import Setup
from nbtrain.settings.private import with_short_paths
from nbtrain.tasks import CheckInstallation

REPORT = Path("nbtrain-doctor.md")
_CREDENTIAL = re.compile(r"hf_\w{8,}|(?<=://)[^/\s@]+@")  # a Hub token, or the "user:password@" of a URL


@dataclass(frozen=True, repr=False)
class Checkup:
    """The results of the doctor's checks."""

    checks: list[events.Diagnosis]

    @property
    def ok(self) -> bool:
        """Whether no check failed. Warnings and skipped checks do not count."""
        return all(check.status != "failed" for check in self.checks)

    def to_json(self) -> dict[str, Any]:
        """Return what `nbtrain doctor --json` prints."""
        return {"ok": self.ok, "checks": [asdict(check) | {"ok": check.status != "failed"} for check in self.checks]}

    def as_markdown(self) -> str:
        """Return the checks as a table, to paste into a bug report."""
        rows = [f"| {check.status} | {check.name} | {_table_cell(check.detail)} |" for check in self.checks]
        return "\n".join(["### nbtrain doctor", "", "| Status | Check | Detail |", "|---|---|---|", *rows, ""])

    def __repr__(self) -> str:
        return "\n".join(f"{check.status:<9}{check.name:<18}{check.detail}" for check in self.checks)


def doctor(full: bool = False, on_event: events.Listener | None = None) -> Checkup:
    """Check the installed versions, the card and the torch build, and try a real training step.

    Args:
        full: Also train, resume and time real jobs, and write nbtrain-doctor.md in the working directory.
        on_event: A function that receives the progress events of those jobs. By default, a progress bar is shown.

    Returns:
        The results. `ok` says whether all passed, and `checks` lists them.
    """
    checkup = _checkup(_check_installation())
    if not full:
        return checkup
    began = time.monotonic()
    report = free_name(REPORT)
    # The report is written as the checks go, in case one of them takes the machine down.
    write_text(report, checkup.as_markdown())
    further_checks: Iterable[events.Diagnosis]
    if checkup.ok:
        further_checks = check_device(or_progress_bar(on_event))
    else:
        further_checks = [events.Diagnosis("full checks", "skipped", "Mend what failed above first.")]
    for check in further_checks:
        checkup = _checkup([*checkup.checks, check])
        write_text(report, checkup.as_markdown())
    minutes = (time.monotonic() - began) / 60
    done = events.Diagnosis("report", "ok", f"The checks took {minutes:.1f} min. Paste {report} into an issue.")
    checkup = _checkup([*checkup.checks, done])
    write_text(report, checkup.as_markdown())
    return checkup


def _checkup(checks: list[events.Diagnosis]) -> Checkup:
    return Checkup([replace(check, detail=_without_secrets(check.detail)) for check in checks])


def _check_installation() -> list[events.Diagnosis]:
    machine = hardware.probe()
    installed = {}
    for package in versions.REPORTED:
        version = versions.installed(package)
        if version:
            installed[package] = version
    listed = ", ".join(f"{package} {version}" for package, version in installed.items())

    checks = [_describe_system(machine), events.Diagnosis("versions", "ok", listed)]
    checks += [events.Diagnosis("versions", "failed", clash) for clash in versions.clashes()]
    checks.append(_describe_device(machine))

    def collect(event: events.Event) -> None:
        if isinstance(event, events.Diagnosis):
            checks.append(event)

    setup = Setup(resolution=64, device=machine.device, precision=usual_precision(machine))
    with process.Worker(machine.device) as worker:
        outcome = worker.run(CheckInstallation(setup, list(installed)), collect)
    if isinstance(outcome, events.Failed):
        checks.append(events.Diagnosis("worker", "failed", outcome.message.splitlines()[0]))
    return checks


def _describe_system(machine: hardware.Hardware) -> events.Diagnosis:
    if hosts.on_colab():
        host = "Colab"
    elif hosts.on_kaggle():
        host = "Kaggle"
    else:
        host = platform.machine()
    disk_gib = shutil.disk_usage(nearest_existing(cache_folder())).free / GIB
    detail = (
        f"Python {platform.python_version()} on {platform.system()} ({host}); {machine.ram_gib:.1f} GiB of RAM and"
        f" {disk_gib:.0f} GiB of disk free"
    )
    return events.Diagnosis("system", "ok", detail)


def _describe_device(machine: hardware.Hardware) -> events.Diagnosis:
    if machine.device == "cpu":
        detail = f"No GPU, so only the practice model trains at a useful speed. {hardware.NO_GPU_ADVICE}"
        return events.Diagnosis("device", "warning", detail)
    detail = machine.name
    if machine.device == "cuda":
        detail = f"{machine.count} x {machine.name}, capability {machine.capability}, {machine.free_gib:.1f} GiB free"
    return events.Diagnosis("device", "ok", detail)


def _table_cell(text: str) -> str:
    return html.escape(" ".join(text.split()), quote=False).replace("|", "\\|")


def _without_secrets(text: str) -> str:
    if Path.home().name:  # in some containers, the home is the root
        text = text.replace(str(Path.home()), "~")
    text = _CREDENTIAL.sub("", text)
    return with_short_paths(without_tokens(text))
