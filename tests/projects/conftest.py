import pytest
from support.helpers import noise_png, write_files

from nbtrain.projects.project import Project


@pytest.fixture
def project():
    write_files("my corgi/photos", {"a.png": noise_png(1), "b.png": noise_png(2), "b.txt": "sks dog, asleep"})
    made = Project("my corgi")
    made.settings.take_arguments({"model": "practice", "category": "dog"})
    made.look()
    return made
