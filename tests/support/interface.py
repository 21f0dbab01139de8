"""The public interface as data, so that a release's can be stored and held against today's."""

import argparse
import dataclasses
import inspect
import json

import nbtrain_widgets

import nbtrain
from nbtrain import cli


def signatures():
    """Every exported name and public member, with its parameters if it can be called."""
    found = {
        f"{package.__name__}.{name}": getattr(package, name)
        for package in (nbtrain, nbtrain_widgets)
        for name in package.__all__
    }
    found |= {f"nbtrain.events.{kind.__name__}": kind for kind in nbtrain.events.Event.__subclasses__()}
    for path, value in list(found.items()):
        own = [kind for kind in getattr(value, "__mro__", []) if kind.__module__.startswith("nbtrain")]
        members = {name: member for kind in own for name, member in vars(kind).items()}
        found |= {
            f"{path}.{name}": getattr(member, "__func__", member)
            for name, member in members.items()
            if not name.startswith(("_", "model_"))
        }
    return {path: _parameters(value) for path, value in sorted(found.items())}


def settings():
    """A plain job's values."""
    return nbtrain.Job(model="sd15", images="photos", output="run").model_dump(mode="json")


def commands():
    [choice] = [action for action in cli._parser()._actions if isinstance(action, argparse._SubParsersAction)]
    return {
        name: {" ".join(action.option_strings) or action.dest: repr(action.default) for action in parser._actions}
        for name, parser in choice.choices.items()
    }


def as_json():
    sections = {"signatures": signatures(), "settings": settings(), "commands": commands()}
    rows = {
        name: ",\n".join(json.dumps({key: value})[1:-1] for key, value in part.items())
        for name, part in sections.items()
    }
    return "{" + ",\n".join(f'"{name}": {{\n{text}\n}}' for name, text in rows.items()) + "}\n"


def _parameters(value):
    if inspect.isclass(value):
        value = value.__init__ if dataclasses.is_dataclass(value) or "__init__" in vars(value) else None
    if not inspect.isfunction(value):
        return None
    return [str(one.replace(annotation=one.empty)) for one in inspect.signature(value).parameters.values()]
