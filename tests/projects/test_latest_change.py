"""Whatever is done to a project's settings, and in whichever of the three places, a plain dict says what holds."""

import shutil
import tempfile
import tomllib
from pathlib import Path

import tomlkit
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from nbtrain.projects.project import Project

VALUES = {
    "steps": [150, 222, 400],
    "rank": [2, 8],
    "flip": [True, False],
    "learning_rate": [1e-4, 5e-4],
    "resolution": [256, 512],
    "model": ["practice", "sd15"],
}
WRONG = "many"
a_change = st.sampled_from([(name, value) for name, values in VALUES.items() for value in values])
a_name = st.sampled_from([name for name in VALUES if name != "model"])


class LatestChangeWins(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.folder = Path(tempfile.mkdtemp())
        self.file = self.folder / "job.toml"
        self.holding = {"model": "sd15"}
        self.cell = {}
        self.before_fitting = {}
        self.comments = []
        self.run_the_cell({})

    def teardown(self):
        shutil.rmtree(self.folder)

    def change(self, changes):
        if changes.get("model", self.holding["model"]) != self.holding["model"]:
            self.holding |= self.before_fitting
            self.before_fitting = {}
        self.holding = {name: value for name, value in (self.holding | changes).items() if value is not None}
        self.before_fitting = {name: value for name, value in self.before_fitting.items() if name not in changes}

    def edit_the_file(self, name, value):
        self.project.settings.draft  # noqa: B018 (the user opens the file as the form last left it)
        document = tomlkit.parse(self.file.read_text())
        if document.get(name) == value:
            return
        if value is None:
            del document[name]
        else:
            document[name] = value
        self.comments.append(f"# note {len(self.comments)}.")
        self.file.write_text(f"{self.comments[-1]}\n{tomlkit.dumps(document)}")
        self.change({name: value})

    @rule(arguments=st.lists(a_change, max_size=3).map(dict))
    def run_the_cell(self, arguments):
        self.project = Project(self.folder)
        self.project.settings.take_arguments(arguments)
        self.change({name: value for name, value in arguments.items() if self.cell.get(name) != value})
        self.cell = arguments

    @rule()
    def run_the_same_cell_again(self):
        self.run_the_cell(self.cell)

    @rule(change=a_change | st.tuples(a_name, st.sampled_from([None, WRONG])))
    def change_a_field(self, change):
        self.project.update(**dict([change]))
        self.change(dict([change]))

    @rule(change=a_change | st.tuples(a_name, st.sampled_from([None, WRONG])) | st.just(("flipp", True)))
    def edit_by_hand(self, change):
        self.edit_the_file(*change)

    @precondition(lambda self: "flipp" in self.holding)
    @rule()
    def mend_the_misspelt_name(self):
        self.edit_the_file("flipp", None)

    @rule(change=st.sampled_from([{"resolution": 256}, {"rank": 2}]))
    def take_the_nearest_job_that_fits(self, change):
        self.project.fit(change)
        before = {name: self.holding.get(name) for name in change} | self.before_fitting
        self.change(change)
        self.before_fitting = before

    @invariant()
    def the_dict_holds(self):
        wrong = {name for name, value in self.holding.items() if value == WRONG or name == "flipp"}
        right = {name: value for name, value in self.holding.items() if name not in wrong}
        for project in (self.project, Project(self.folder)):
            validated = project.settings.validated
            assert {mistake.setting for mistake in validated.mistakes} == wrong
            assert {name: value for name, value in validated.job.given().items() if name in VALUES} == right
        text = self.file.read_text()
        in_file = tomllib.loads(text)
        assert {name: value for name, value in in_file.items() if name in VALUES.keys() - wrong} == right
        assert all(comment in text for comment in self.comments)


TestLatestChangeWins = LatestChangeWins.TestCase
TestLatestChangeWins.settings = settings(
    max_examples=40, stateful_step_count=20, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck)
)
