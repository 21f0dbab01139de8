"""A stand-in for google.colab, with the refusals of the real one. What the user has set up is in a JSON file."""

import json
import os
from pathlib import Path


def account():
    return json.loads(Path(os.environ["STAND_IN_ACCOUNT"]).read_text())


def note(*what):
    with open(os.environ["STAND_IN_ACCOUNT"] + ".log", "a") as log:
        print(*what, file=log)
