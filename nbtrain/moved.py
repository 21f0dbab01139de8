"""Modules that a release's docs named, and that have since moved. They still import, and still run with -m."""

from __future__ import annotations

import sys
from importlib.abc import InspectLoader, MetaPathFinder
from importlib.machinery import ModuleSpec

MOVED = {
    "nbtrain.families": "nbtrain.core.families",
    "nbtrain.families.catalog": "nbtrain.core.families.catalog",
    "nbtrain.families.flow": "nbtrain.worker.families.flow",
    "nbtrain.families.flux1": "nbtrain.worker.families.flux1",
    "nbtrain.families.loading": "nbtrain.worker.families.loading",
    "nbtrain.families.protocol": "nbtrain.worker.families.family",
    "nbtrain.launch": "nbtrain.kernel",
    "nbtrain.launch.events": "nbtrain.events",
    "nbtrain.memory": "nbtrain.planning",
    "nbtrain.memory.fit": "nbtrain.worker.profiling.fit",
    "nbtrain.memory.profile": "nbtrain.planning.profile",
    "nbtrain.practice.make": "nbtrain.worker.practice.make",
    "nbtrain.results": "nbtrain.runs",
    "nbtrain.training": "nbtrain.worker.training",
}


class _Forwarder(MetaPathFinder, InspectLoader):
    def find_spec(self, fullname: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if fullname not in MOVED:
            return None
        return ModuleSpec(fullname, self, origin=__file__, is_package=self.is_package(fullname))

    def is_package(self, fullname: str) -> bool:
        return fullname.count(".") == 1

    def get_source(self, fullname: str) -> str:
        return f"from {MOVED[fullname]} import *\nif __name__ == '__main__':\n    main()\n"


def forward_old_names() -> None:
    # First in line, or the folders that an upgraded checkout leaves behind would be found in their place.
    sys.meta_path.insert(0, _Forwarder())
