"""What a job says about another trainer's settings, and about a rate that does not suit its method."""

import pytest
from support.helpers import Log, train

import nbtrain
from nbtrain import Job, UserError
from nbtrain.settings.other_names import OTHER_NAMES, Fate
from nbtrain.settings.rates import rate_warnings

PLAIN = {"model": "sd15", "images": "photos", "output": "run"}


@pytest.mark.parametrize(
    ("key", "hint"),
    [
        ("unet_lr", '"learning_rate"'),
        ("keep_tokens", '"keep_tags"'),
        ("max_token_length", '"caption_tokens"'),
        ("num_train_epoch", '"epochs"'),
        ("with_prior_preservation", '"class_prompt"'),
        ("use_8bit_adam", "The planner decides"),
        ("tokenizer_name", "Leave it out"),
        ("hub_token", "a token does not belong"),
        ("wandb_api_key", "a token does not belong"),
        ("favourite_colour", "docs/settings.md"),
    ],
)
def test_an_unknown_key_gets_its_hint(key, hint):
    with pytest.raises(UserError, match=hint):
        Job(**PLAIN, **{key: 1})


def test_the_table_names_only_real_settings():
    assert {one.setting for one in OTHER_NAMES.values() if one.fate is not Fate.DROPPED} <= Job.model_fields.keys()


def test_a_whole_foreign_recipe_is_sent_to_import():
    with pytest.raises(UserError, match="nbtrain import"):
        Job(pretrained_model_name_or_path="sd15", instance_data_dir="dog", learning_rate=5e-6)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({}, ""),
        ({"learning_rate": 1e-3}, ""),
        ({"method": "full", "learning_rate": 1e-6}, ""),
        ({"optimizer": "prodigy"}, ""),
        ({"model": "practice", "method": "full"}, ""),
        ({"learning_rate": 5e-6}, "little will be learned"),
        ({"learning_rate": 1}, "may wreck"),
        ({"method": "full", "learning_rate": 1e-4}, "may wreck"),
        ({"train_text_encoder": True, "text_encoder_learning_rate": 0.5}, "text_encoder_learning_rate is 0.5"),
        ({"optimizer": "prodigy", "learning_rate": 1e-4}, "Use 1"),
    ],
)
def test_rates(settings, words):
    warnings = rate_warnings(Job(**PLAIN | settings), "model" not in settings)
    assert [words in line for line in warnings] == [True] * bool(words)


def test_check_plan_and_train_each_warn_once(job, inline):
    job, log = job.replace(learning_rate=5e-6, steps=1), Log()
    train(job, log)
    assert [
        text.count("little will be learned") for text in (repr(nbtrain.check(job)), repr(nbtrain.plan(job)), log.text)
    ] == [1] * 3
