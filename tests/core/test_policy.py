"""Each setting says itself how it is resumed, shared and shown."""

import tomllib
from pathlib import Path
from typing import Annotated

import pytest
from pydantic import BaseModel
from support.helpers import refused, train

from nbtrain import Concept, Job
from nbtrain.publishing import card
from nbtrain.resolving import changes
from nbtrain.settings.job import POLICIES
from nbtrain.settings.policy import Group, Policies, Policy, Resume

OTHER_VALUES = {
    "method": "full",
    "recipe": "fast",
    "prompt": "zwx ball",
    "class_prompt": "a ball",
    "targets": "all",
    "quantize": "nf4",
    "adapter": "lokr",
    "lokr_factor": 4,
    "training_adapter": "off",
    "embedding_start": "ball",
    "lr_schedule": "cosine",
    "ema_decay": 0.5,
    "caption_tokens": 75,
    "degrade": 2,
    "source_guidance": 2,
    "timestep_shift": 2,
    "sampler": "euler",
}


def another_value(job, name):
    value = getattr(job, name)
    if name in OTHER_VALUES or isinstance(value, bool):
        return OTHER_VALUES.get(name, not value)
    if value is None:
        return 1
    if isinstance(value, int):
        return value + 1
    return value / 2 or 0.5


def test_a_setting_without_a_policy_cannot_be_added():
    class Settings(BaseModel):
        old: Annotated[int, Policy(Group.TRAINING, Resume.FIXED)] = 0
        new: int = 0

    with pytest.raises(TypeError, match=r"Settings\.new\b.*Policy"):
        Policies(Settings)
    assert Concept.model_fields.keys() <= POLICIES.keys() == Job.model_fields.keys()


def test_each_rule_does_what_it_says_for_every_setting(job, inline):
    run = train(job, steps=1)
    job, record = run.job.replace(quantize="none"), run.record

    def resume(name, steps):
        needed = {"degrade": 2} if name.startswith("degrade_") else {}
        if name == "embedding_start":
            needed = {"embedding_vectors": 1}
        changed = job.replace(**{"steps": steps, name: another_value(job, name)}, **needed)
        return changes.accept_changes(
            record, record.model_copy(update={"job": changed.model_dump(mode="json")}), changed, 1
        )

    for name, policy in POLICIES.items():
        if policy.resume is Resume.FIXED:
            with refused("setting_changed", f" {name}: ", setting=name):
                resume(name, steps=2)
        elif policy.resume is Resume.ADJUSTABLE:
            assert any(line.startswith(f"{name}: ") for line in resume(name, steps=2))
            with refused("changes_have_no_effect"):
                resume(name, steps=1)
        elif policy.resume is Resume.LISTED:
            assert any(line.startswith(f"{name}: ") for line in resume(name, steps=1))


def test_every_path_is_anchored_and_none_is_shared(job, inline, tmp_path):
    paths = {name: f"./my-{name}" for name in POLICIES.where(lambda policy: policy.path)}
    concept = {"images": "./mine", "class_images": "./theirs", "class_prompt": "a cat"}
    paired = Job(model="sd15", images="./a", output="./b", sources=paths.pop("sources")).anchored()
    assert Path(paired.sources).parent == tmp_path
    anchored = Job(**paths, class_prompt="a dog", concepts=[concept], captions={"a.png": "a secret"}).anchored()
    assert {Path(getattr(anchored, name)).parent for name in paths} == {tmp_path}
    assert Path(anchored.concepts[0].class_images).parent == tmp_path
    shared = card.shared_job(train(job, steps=1).record.model_copy(update={"job": anchored.model_dump(mode="json")}))
    assert not any(words in shared for words in (tmp_path.name, "a secret"))
    assert Job(**tomllib.loads(shared)).concepts[0].images == "photos"
