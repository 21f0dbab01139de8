"""The rest is in pyproject.toml, which cannot both find packages and name one that lives in another folder."""

from setuptools import find_packages, setup

setup(packages=[*find_packages(include=["nbtrain", "nbtrain.*"]), "nbtrain.notebooks", *find_packages("widgets")])
