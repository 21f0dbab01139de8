"""`nbtrain doctor`: what to paste into a bug report. It holds no token, no path, and no user or host name."""

from __future__ import annotations

import html
import platform
import re
import shutil
import time
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from nbtrain import events
from nbtrain.core import hosts
from nbtrain.core.files import GIB, cache_folder, free_name, nearest_existing, write_text
from nbtrain.core.secrets import without_tokens
from nbtrain.kernel import process, versions
from nbtrain.kernel.device_proof import prove_device
from nbtrain.kernel.progress import or_progress_bar
from nbtrain.planning import hardware
from nbtrain.planning.search import usual_precision
from nbtrain.planning.setup import Setup
from nbtrain.settings.private import with_short_paths
from nbtrain.tasks import CheckInstallation

REPORT = Path("nbtrain-doctor.md")


@dataclass(frozen=True, repr=False)
class Checkup:
    checks: list[events.Diagnosis]

    @property
    def ok(self) -> bool:
        return all(check.status != "failed" for check in self.checks)

    def to_json(self) -> dict[str, Any]:
        return {"ok": self.ok, "checks": [asdict(check) | {"ok": check.status != "failed"} for check in self.checks]}

    def as_markdown(self) -> str:
        rows = [f"| {check.status} | {check.name} | {_table_cell(check.detail)} |" for check in self.checks]
        return "\n".join(["### nbtrain doctor", "", "| Status | Check | Detail |", "|---|---|---|", *rows, ""])

    def __repr__(self) -> str:
        return "\n".join(f"{check.status:<9}{check.name:<18}{check.detail}" for check in self.checks)


def doctor(full: bool = False, on_event: events.Listener | None = None) -> Checkup:
    """Check the versions, the card and the torch build, and try a real training step.

    `full` also trains, resumes and times real jobs, and writes nbtrain-doctor.md in the working directory.
    """
    checkup = _checkup(_check_installation())
    if not full:
        return checkup
    listener, began = or_progress_bar(on_event), time.monotonic()
    report = free_name(REPORT)
    # The report is written as the checks go, in case one of them takes the machine down.
    write_text(report, checkup.as_markdown())
    skipped = events.Diagnosis("full checks", "skipped", "Mend what failed above first.")
    for check in prove_device(listener) if checkup.ok else [skipped]:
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
    found = {package: version for package in versions.REPORTED if (version := versions.installed(package))}
    host = "Colab" if hosts.on_colab() else "Kaggle" if hosts.on_kaggle() else platform.machine()
    disk = shutil.disk_usage(nearest_existing(cache_folder())).free / GIB
    card = (
        f"{machine.count} x {machine.name}, capability {machine.capability}, {machine.free_gib:.1f} GiB free"
        if machine.device == "cuda"
        else machine.name
    )
    checks = [
        events.Diagnosis(
            "system",
            "ok",
            f"Python {platform.python_version()} on {platform.system()} ({host}); {machine.ram_gib:.1f} GiB of RAM and"
            f" {disk:.0f} GiB of disk free",
        ),
        events.Diagnosis("versions", "ok", ", ".join(f"{package} {version}" for package, version in found.items())),
        *(events.Diagnosis("versions", "failed", clash) for clash in versions.clashes()),
        (
            events.Diagnosis(
                "device",
                "warning",
                f"No GPU, so only the practice model trains at a useful speed. {hardware.NO_GPU_ADVICE}",
            )
            if machine.device == "cpu"
            else events.Diagnosis("device", "ok", card)
        ),
    ]
    setup = Setup(resolution=64, device=machine.device, precision=usual_precision(machine))
    with process.Worker(machine.device) as worker:
        outcome = worker.run(
            CheckInstallation(setup, list(found)),
            lambda event: checks.append(event) if isinstance(event, events.Diagnosis) else None,
        )
    if isinstance(outcome, events.Failed):
        checks.append(events.Diagnosis("worker", "failed", outcome.message.splitlines()[0]))
    return checks


def _table_cell(text: str) -> str:
    return html.escape(" ".join(text.split()), quote=False).replace("|", "\\|")


def _without_secrets(text: str) -> str:
    if Path.home().name:  # in some containers, the home is the root
        text = text.replace(str(Path.home()), "~")
    text = re.sub(r"hf_\w{8,}|(?<=://)[^/\s@]+@", "", text)
    return with_short_paths(without_tokens(text))
