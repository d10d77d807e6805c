import numpy as np
import pytest
import yaml
from support import ROOT, load_recipe

from earmark import EarmarkError, esc, task5
from earmark.runs.recipe_loader import RecipeLoader
from earmark.runs.run import Run
from earmark.utils.documents import parse_yaml
from earmark.utils.files import hash_values


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_recipe_file_accepts_any_encoding_key_spelling_and_decimal_comma(tmp_path, encoding):
    text = "# für später\r\nBase: paper\r\nLearning Rate: 0,002\r\nmicro-batch:\r\nweight_decay: 1e-4\r\n"
    (tmp_path / "mine.yaml").write_bytes(text.encode(encoding))
    expected = load_recipe("paper", task5.RECIPES, 10, ["learning_rate=0.002", "weight_decay=0.0001", "name=mine"])
    assert load_recipe("mine.yaml", task5.RECIPES, 10) == expected


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("stepz=5", "did you mean steps"),
        ("steps=0", "steps"),
        ("steps", "key=value"),
        ("weight_decay=0,1", "unclear"),
        ("model.widths=16,32", "unclear"),
        ("learning_rate=-1", "learning_rate"),
        ("learning_rate=nan", "learning_rate"),
        ("features.high_hz=20000", "half the rate"),
        ("model.decay=2", "decay"),
        ("model.widths=[20]", "multiple of 16"),
        ("augment.mask_bands=64", "leave some"),
    ],
)
def test_an_invalid_setting_is_rejected(setting, message):
    with pytest.raises(EarmarkError, match=message):
        load_recipe("paper", task5.RECIPES, 10, [setting])


def test_the_last_of_steps_and_epochs_sets_the_training_length():
    assert load_recipe("paper", task5.RECIPES, 10, ["epochs=2"]).count_steps(64) == 4
    assert load_recipe("fast", task5.RECIPES, 10, ["steps=7"], sample=True).count_steps(64) == 7


def test_a_duplicate_key_is_rejected():
    with pytest.raises(EarmarkError, match=r"line 2.*twice"):
        parse_yaml("steps: 1\nsteps: 2\n", "mine.yaml")


def test_a_partner_inherits_the_training_length_and_can_be_overridden():
    def load_partner(name, *settings):
        return load_recipe(name, task5.RECIPES, 10, settings).partner

    assert load_partner("transfer", "steps=7", "batch=4") == load_recipe("fast", task5.RECIPES, 10, ["steps=7"])
    assert load_partner("transfer", "partner=") is None
    assert load_partner("paper", "partner=fast", "partner.batch=4").batch == 4


@pytest.mark.parametrize("has_partner", [False, True])
def test_the_recipe_section_of_a_stored_run_is_a_recipe_file(tmp_path, has_partner):
    section = yaml.safe_load((ROOT / "tests/format-1/run.yaml").read_text())["recipe"]
    (tmp_path / "old.yaml").write_text(yaml.safe_dump(section | {"partner": section if has_partner else None}))
    stored = Run.open(ROOT / "tests/format-1").recipe
    expected = stored.model_copy(update={"partner": stored if has_partner else None})
    assert load_recipe("old.yaml", task5.RECIPES, 10) == expected


def test_an_ambiguous_thousands_separator_is_rejected_in_a_file(tmp_path):
    (tmp_path / "mine.yaml").write_text("base: fast\nepochs: 1,000\n")
    with pytest.raises(EarmarkError, match=r"write 1000 or 1\.000"):
        load_recipe("mine.yaml", task5.RECIPES, 10)


@pytest.mark.parametrize("clip_count", [20, 400, 2351])
@pytest.mark.parametrize("name", ["fast", "transfer"])
def test_the_step_count_is_monotonic_in_epochs_and_steps(name, clip_count):
    def count_steps(*settings):
        recipe = RecipeLoader(task5.RECIPES, 10, clip_count=clip_count).load(name, settings)
        return [model.count_steps(clip_count) for model in (recipe, recipe.partner) if model]

    default_epochs = load_recipe(name, task5.RECIPES, 10).epochs
    for key, default, values in (
        ("epochs", default_epochs, (1, 11, 13, 74, 76, 900)),
        ("steps", count_steps()[0], (5, 299, 900, 5000)),
    ):
        values = sorted([default, *values])
        step_counts = [count_steps(f"{key}={value}") if value != default else count_steps() for value in values]
        assert (np.diff(step_counts, axis=0) >= 0).all()
        assert max(step_counts[0]) < 100 < 500 < min(step_counts[-1])


def test_builtin_min_steps_applies_from_the_default_epochs_and_explicit_min_steps_always_applies(tmp_path):
    loader = RecipeLoader(task5.RECIPES, 10)
    (tmp_path / "mine.yaml").write_text("base: fast\nepochs: 10\n")
    assert loader.load("mine.yaml").count_steps(40) == 13
    assert loader.load("mine.yaml", ["epochs=75"]).count_steps(40) == 300
    assert loader.apply_overrides(loader.load("fast", ["epochs=74"]), ["epochs=90"]).count_steps(40) == 300
    assert loader.load("fast", ["min_steps=500", "epochs=20"]).count_steps(40) == 500


@pytest.mark.parametrize("settings", [{"steps": float("inf")}, {"fine_odds": float("nan")}, {"learning_rate": True}])
def test_python_values_are_validated_like_text(settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        load_recipe("fast", task5.RECIPES, 10, settings)


@pytest.mark.parametrize(
    ("task", "name", "expected"),
    [
        (task5, "fast", "7583fe701d7b20a707736202"),
        (task5, "transfer", "7adacfecbb8bde064c23d63b"),
        (esc, "paper", "9e66c61be0d6ac199248c689"),
        (esc, "audioset", "1c6b12bb9d9fe7de9fb79381"),
    ],
)
def test_new_recipe_keys_do_not_rename_runs(task, name, expected):
    """The hashes are those of release 0.2.0."""
    assert hash_values(load_recipe(name, task.RECIPES, 10).model_dump(mode="json")) == expected
