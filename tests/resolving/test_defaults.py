"""There is one default for each setting, and it has a source."""

from pathlib import Path

import pytest
from nbtrain_widgets import JobForm
from support.helpers import codes, noise_png, train, write_files

import nbtrain
from nbtrain import Job
from nbtrain.core.families.catalog import HUB_PRESETS
from nbtrain.reference import settings_page
from nbtrain.resolving.resolver import resolve


def resolved(model, **settings):
    return resolve(Job(**{"model": model, "images": "photos", "prompt": "sks dog", "output": "run"} | settings))


def photos(count):
    return write_files("photos", {f"{seed}.png": noise_png(seed) for seed in range(count)})


def test_the_form_a_job_and_a_job_file_start_on_the_same_recipe():
    Path("job.toml").write_text('model = "sd15"\nimages = "photos"\nprompt = "sks dog"\noutput = "run"')
    jobs = [JobForm("project", name="sks", category="dog").job, resolved("sd15").job, Job.load("job.toml")]
    assert {(job.recipe, job.first_optimizer, job.learning_rate) for job in jobs} == {("classic", "adamw", 1e-4)}


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        ("sdxl", {"rank": 16, "targets": "attention_ff"}),
        ("anima", {"rank": 32, "learning_rate": 2e-5}),
        ("z-image", {"rank": 32, "timestep_shift": 2}),
        ("noobai-vpred", {"sampler": "euler", "sample_steps": 28, "guidance": 4.5}),
    ],
)
@pytest.mark.parametrize("recipe", ["classic", "fast"])
def test_a_models_own_values_hold_in_every_recipe(model, expected, recipe):
    assert resolved(model, recipe=recipe).job.model_dump().items() >= expected.items()


@pytest.mark.parametrize("preset", HUB_PRESETS)
def test_each_default_has_its_source_on_the_settings_page(preset):
    page = settings_page()
    defaults = resolved(preset).defaults
    assert [name for name, default in defaults.items() if default.reason not in page] == []


def test_a_preset_and_its_hub_id_get_the_same_schedule_and_defaults(hub, models):
    repo = HUB_PRESETS["noobai-vpred"].repo
    hub.publish(repo, models["sdxl"])  # whose files say nothing of v-prediction
    by_name, by_id = resolved("noobai-vpred"), resolved(repo)
    for one in (by_name, by_id):
        assert (one.base.prediction_type, one.base.configs["scheduler"]["rescale_betas_zero_snr"]) == (
            "v_prediction",
            True,
        )
    assert by_name.job.model_dump(exclude={"model"}) == by_id.job.model_dump(exclude={"model"})


@pytest.mark.parametrize(
    ("repeats", "classic", "fast"), [(1, 500, 300), (20, 1000, 300), (200, 3000, 1000), (1000, 5000, 5000)]
)
def test_the_length_follows_the_data_set(repeats, classic, fast):
    photos(5)
    lengths = [resolved("sd15", repeats=repeats, recipe=recipe).job.steps for recipe in ("classic", "fast")]
    assert lengths == [classic, fast]


def test_epochs_are_counted_with_the_batch_that_training_uses():
    photos(4)
    job = resolved("sd15", degrade=2, epochs=3).job
    assert job.steps * job.batch_size == 3 * 4


@pytest.mark.parametrize("setting", [{"rank": 64}, {"dora": True}, {"targets": "all"}, {"recipe": "fast"}])
def test_a_setting_that_a_full_fine_tune_ignores_is_shown_as_unused_and_is_no_change(job, inline, setting):
    job = job.without("rank").replace(method="full", optimizer="adamw", steps=1)
    [finding] = nbtrain.check(job.replace(**setting)).findings
    assert (finding.code, finding.setting) == ("unused_setting", *setting)
    assert codes(nbtrain.check(job).findings) == []
    train(job)
    assert train(job, steps=2, **setting).resumed_from == 1
