"""The `audioset` recipes, on random weights in the upstream layout."""

import shutil
import zipfile

import numpy as np
import pandas as pd
import pytest
import soundfile
import soxr
import torch
import yaml
from scipy.special import logit
from support import load_recipe, read_scores, read_weights, run_cli, run_cli_expecting_error, run_python
from upstream_weights import build_reference_network, serialize_upstream_weights

from earmark import esc, load, task5, train
from earmark.data.cache import FeatureStore
from earmark.inference.scorer import load_scorers
from earmark.models.backbones.audioset import AudioSetBackbone, _apply_view, load_pretrained_efficientat
from earmark.models.backbones.base import FrozenBackbones
from earmark.models.backbones.efficientat import AUDIOSET_FEATURES, KaldiMel
from earmark.models.backbones.loading import fetch_backbones, load_backbones
from earmark.models.config import View, load_audioset_classes
from earmark.models.heads import match_audioset_labels
from earmark.runs.manifest import Data, Manifest
from earmark.runs.recipe import Recipe
from earmark.runs.recipe_loader import RecipeLoader
from earmark.runs.run import Run
from earmark.tasks.own import Own
from earmark.utils.tensors import load_tensors, save_tensors

RATE = 16_000
TIMES = np.arange(2 * RATE) / RATE
FEW_SCENES, NO_SCENES = "--set=scenes={fewest: 60}", "--set=scenes="


def make_tone_in_noise(label, generator):
    pitch = {"hum": 180, "whine": 4000}[label] * generator.uniform(0.95, 1.05)
    return 0.1 * np.sin(2 * np.pi * pitch * TIMES) + 1e-3 * generator.standard_normal(len(TIMES))


@pytest.fixture
def clips(tmp_path):
    generator = np.random.default_rng(0)
    for label in ("hum", "whine"):
        (tmp_path / "clips" / label).mkdir(parents=True)
        for index in range(6):
            soundfile.write(tmp_path / "clips" / label / f"{index}.wav", make_tone_in_noise(label, generator), RATE)
    return tmp_path / "clips"


@pytest.fixture
def split_clips(clips):
    """A table with one held-out split, so that only one model is trained before the final one."""
    files = [file.relative_to(clips) for file in sorted(clips.glob("*/*"))]
    rows = {"file": files, "label": [file.parent for file in files], "split": (["train"] * 5 + ["validate"]) * 2}
    pd.DataFrame(rows).to_csv(clips / "split.csv", index=False)
    return clips / "split.csv"


def get_stored_and_tagged_scores(run, clips, device="cpu"):
    """Return a held-out clip's score as training stored it and as the scoring pass gives it with the same weights."""
    stored, tagger = pd.read_csv(f"{run}/predictions.csv").iloc[0], load(run, device)
    tagger.scorers = load_scorers(tagger.run, torch.device(device), "dev")
    return stored["score hum"], tagger.scores(clips / stored.file)["hum"]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_run_goes_from_dev_to_a_package_and_needs_nothing_else(random_weights, sonyc, tmp_path, device):
    run_cli("dev", "--data", sonyc, "--recipe", "audioset", "--set", "steps=5", "--device", device, "--out", "run")
    shutil.rmtree(tmp_path / "data")
    assert np.exp(read_weights(tmp_path / "run")["log_odds"]) == pytest.approx([4] * 29 + [2] * 8)
    assert "AudioSet (mn04_as)" in run_cli("compare", "run").out

    tagger, files = load("run", device), sorted(sonyc.glob("validate/*"))[:3]
    stored = pd.read_csv("run/validate.csv", index_col=0)
    for file, batched in zip(files, tagger.score_each(files), strict=True):
        assert batched == pytest.approx(stored.loc[file.name].to_dict(), abs=1e-5)
    if device == "cpu":
        samples = 0.1 * torch.randn(3, 320_000)
        batch = [({0: torch.export.Dim("clips")},)]
        exported = torch.export.export(tagger.scorers[0], (samples[:2],), dynamic_shapes=batch).module()(samples)
        assert exported.clip[2].tolist() == pytest.approx(list(tagger.scores(samples[2], 32_000).values()), abs=1e-5)

    run_cli("eval", "--reuse", "--device", device)
    author = "{lastname: A, firstname: B, email: a@example.org, corresponding: true, affiliation: {institution: C}}"
    (tmp_path / "team.yaml").write_text(f"institute: X\nauthors: [{author}]")
    meta = zipfile.ZipFile(run_cli("package").out.strip()).read("task5/A_X_task5_1/A_X_task5_1.meta.yaml")
    system = yaml.safe_load(meta)["system"]
    assert [entry["name"] for entry in system["external_datasets"]] == ["AudioSet", "EfficientAT mn04_as"]
    assert system["description"]["data_augmentation"] == "time stretching, pitch shifting, gain"


def test_train_uses_it_by_default_and_its_scores_ignore_the_input_gain(projection_backbone, clips):
    run_cli("train", clips, "--set", "steps=60", FEW_SCENES, "--out", "run")
    assert (Run.open(clips.parent / "run").recipe.name, read_scores("run")["top_class_accuracy"]) == ("audioset", 1)
    tagger, generator = load("run"), np.random.default_rng(1)
    both = make_tone_in_noise("hum", generator) + make_tone_in_noise("whine", generator)
    both[RATE:] *= 0.01  # a quiet end, which must not be taken for silence at one gain and for sound at another
    for gain in (0.003, 0.1, 4):
        assert tagger.embeddings(gain * both, RATE) == pytest.approx(tagger.embeddings(both, RATE), abs=1e-3)
    for extreme in (np.zeros(800), np.sign(both)):
        assert np.isfinite(list(tagger.scores(extreme, RATE).values())).all()
    code = "import sys, earmark; earmark.load('run'); print('transformers' in sys.modules, 'timm' in sys.modules)"
    assert run_python("-c", code).stdout.split() == ["False", "False"]


def train_and_separate(clips, overlap_count, *settings):
    """Train with `overlap_count` clips of both sounds, separate another such clip, and return each class's leakage.

    Leakage is the power in the other class's frequency range, relative to that in its own.
    """
    generator, name = np.random.default_rng(1), f"run{overlap_count}"
    rows = [
        {"file": f"{file.parent.name}/{file.name}", "label": file.parent.name} for file in sorted(clips.glob("*/*"))
    ]
    for index in range(7):
        soundfile.write(
            clips / f"both{index}.wav",
            make_tone_in_noise("hum", generator) + make_tone_in_noise("whine", generator),
            RATE,
        )
    rows += [{"file": f"both{index}.wav", "label": "hum; whine"} for index in range(overlap_count)]
    splits = ["validate" if row["file"].endswith("0.wav") else "train" for row in rows]
    pd.DataFrame(rows).assign(split=splits).to_csv(clips / "labels.csv", index=False)
    run_cli("train", clips / "labels.csv", *settings, "--out", name)
    run_cli("tag", name, clips / "both6.wav", "--separate", f"{name}-out", "--threshold", 0)
    leakages = []
    for label, is_low in (("hum", True), ("whine", False)):
        samples, sample_rate = soundfile.read(f"{name}-out/both6.{label}.wav")
        power = np.abs(np.fft.rfft(samples)) ** 2
        is_in_range = (np.fft.rfftfreq(len(samples), 1 / sample_rate) < 1000) == is_low
        leakages.append(power[~is_in_range].sum() / power[is_in_range].sum())
    return np.array(leakages)


@pytest.mark.parametrize("settings", [[NO_SCENES, "--set=features.seconds=2"], ["--set=scenes={fewest: 120}"]])
def test_separation_leaks_more_when_classes_overlap_in_training(projection_backbone, clips, settings):
    """The manual says that classes which often sound together in training keep some of each other's spectrum."""
    apart, together = (train_and_separate(clips, count, *settings, "--set=steps=100") for count in (0, 6))
    assert apart.max() < 0.1
    assert together.sum() > 2 * apart.sum()


def test_class_spectra_change_neither_scores_nor_timelines(random_weights, split_clips):
    settings = {"steps": 20, "scenes": None, "features.seconds": 2}
    runs = [train(split_clips, settings=settings | {"model.spectrum_bands": count}) for count in (1, 32)]
    samples = np.concatenate([make_tone_in_noise(label, np.random.default_rng(3)) for label in ("hum", "whine")])[
        RATE:-RATE
    ]
    flat, shaped = map(load, runs)
    assert shaped.scores(samples, RATE) == pytest.approx(flat.scores(samples, RATE), abs=1e-6)
    events = [[tuple(event) for event in tagger.timeline(samples, RATE, threshold=0.1)] for tagger in (flat, shaped)]
    assert events[0] and events[0] == events[1]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ([], "frame"),
        (["augment={shift: true, masks: 1, mask_frames: 2}", "scenes.most=900"], "frame"),
        (["head=clip", "scenes.most=900"], "clip"),
        (["scenes="], "clip"),
        (["model.frozen=false"], "clip"),
    ],
)
def test_the_head_changes_only_when_it_is_named_or_impossible(settings, expected):
    recipe = load_recipe("audioset", Own.recipes, 10, settings)
    assert recipe.head == Recipe.model_validate(recipe.model_dump(mode="json")).head == expected


def test_a_stored_recipe_with_augmentation_and_no_head_keeps_its_clip_head():
    stored = load_recipe("audioset", Own.recipes, 10).model_dump(mode="json")
    assert "head" not in stored
    stored["augment"]["shift"] = True
    assert Recipe.model_validate(stored).head == "clip"
    with pytest.raises(ValueError, match="head: frame needs scenes"):
        load_recipe("audioset", Own.recipes, 10, ["head=frame", "model.frozen=false"])
    with pytest.raises(ValueError, match="unknown key foo") as error:
        load_recipe("fast", Own.recipes, 10, ["augment.foo=1"])
    assert "head" not in str(error.value)


@pytest.mark.parametrize(("setting", "key"), [("head=clip", "head"), ("scenes=", "scenes")])
def test_a_directory_is_not_reused_for_a_recipe_that_omits_a_stored_key(setting, key, tmp_path):
    data = Data(name="clips", release="unknown", path="clips", fingerprint="0")
    recipes = [load_recipe("audioset", Own.recipes, 10, settings) for settings in ([], [setting])]
    manifests = [
        Manifest(track="own", data=data, seed=0, recipe=recipe, classes=["a"], multilabel=True) for recipe in recipes
    ]
    for index, (first, second) in enumerate([manifests, manifests[::-1]]):
        Run.start(tmp_path / str(index), first)
        with pytest.raises(ValueError, match=f"differs in {key}"):
            Run.start(tmp_path / str(index), second)


def test_an_augmented_detector_is_still_frame_level(projection_backbone, split_clips):
    augment = "--set=augment={shift: true, crop: 0.8, tempo: 0.1, mixup: 0.4, masks: 1, mask_frames: 2}"
    run_cli("train", split_clips, FEW_SCENES, "--set=steps=60", augment, "--out", "run")
    assert load("run").scorers[0].is_frame_level
    assert read_scores("run")["top_class_accuracy"] == 1


def test_without_weights_train_says_so_and_uses_fast_unless_audioset_was_named(clips, tmp_path):
    assert "weights are missing" in run_cli_expecting_error("train", clips, "--recipe", "audioset")
    assert "weights are missing" in run_cli_expecting_error("train", clips, "--set", "model.hidden=8")
    assert "add --recipe fast" in run_cli_expecting_error("train", clips, "--set", "model.widths=[16]")
    assert "are mn04_as, mn10_as" in run_cli_expecting_error("train", clips, "--set", "model.trunks=mn04")
    command = ["train", clips, "--set", "steps=2", "--set", "batch=2", "--set=scenes={fewest: 1}", "--out", "run"]
    assert "uses the recipe fast instead" in run_cli(*command).err
    (tmp_path / "data/weights/mn04_as.pt").write_bytes(serialize_upstream_weights(build_reference_network(0.4)))
    assert "Recipe: fast" in run_cli(*command).err  # the same command still means the same run
    command[-1] = "second"
    assert "Recipe: audioset" in run_cli(*command).err
    shutil.rmtree(tmp_path / "data")
    assert "Recipe: audioset" in run_cli(*command).err


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_fine_tuning_moves_every_layer_a_little(random_weights, split_clips, tmp_path, device):
    settings = ["model.frozen=false", "steps=4", "batch=4", "scenes={fewest: 1}"]
    run_cli("train", split_clips, *(f"--set={setting}" for setting in settings), "--device", device, "--out", "run")
    tuned = read_weights(tmp_path / "run")
    for name, before in load_tensors(tmp_path / "run/trunks.safetensors")[0].items():
        change = torch.from_numpy(tuned[name.replace("0.", "trunk.", 1)]) - before
        assert 0 < change.norm() < 0.01 * before.norm(), name
    stored, tagged = get_stored_and_tagged_scores("run", split_clips.parent, device)
    assert tagged == pytest.approx(stored, abs=1e-5)


def test_a_wider_backbone_is_chosen_by_name_and_another_rate_is_converted(esc_data, tmp_path):
    (tmp_path / "data/weights").mkdir(parents=True)
    (tmp_path / "data/weights/mn10_as_mAP_471.pt").write_bytes(serialize_upstream_weights(build_reference_network(1)))
    settings = ["model.trunks=mn10_as", "steps=2", "features.rate=16000", "features.high_hz=8000", "features.seconds=1"]
    command = ["esc", "esc10", "--data", esc_data, "--recipe", "audioset", "--folds", 1, "--out", "run"]
    run_cli(*command, *(f"--set={setting}" for setting in settings), "--set=model.views=[{}, {tempo: 2}]")
    assert read_weights(tmp_path / "run", "fold1")["mean"].shape == (
        240 + 200 + 2 * 184 + 480 + 2 * 672 + 3 * 960 + 527,
    )


@pytest.mark.parametrize(("context", "is_local"), [(None, False), (1.3, True)])
def test_with_a_short_context_a_burst_does_not_affect_distant_frames(random_weights, context, is_local):
    backbone, quiet = (
        AudioSetBackbone.from_pretrained("mn04_as", AUDIOSET_FEATURES, context),
        torch.randn(1, 2000, 128) - 35,
    )
    burst = quiet.clone()
    burst[:, :100] += 30
    with torch.no_grad():
        before, after = (
            backbone.compute_frame_features(levels, 20, False, [View()])[0, -1] for levels in (quiet, burst)
        )
    assert torch.allclose(before, after, atol=1e-4) == is_local


def test_a_context_that_covers_every_frame_equals_the_upstream_gates(random_weights):
    network, power = load_pretrained_efficientat("mn04_as"), torch.rand(2, 100, 128)
    (local,), (whole,) = network(power, context_radius=128), network(power)
    assert (local - whole).norm() < 1e-4 * whole.norm()


def test_recipes_whose_features_have_one_shape_do_not_share_a_cache(random_weights, split_clips):
    for name, settings in (("apart", []), ("merged", ["model.merge_views=true", "model.deviations=true"])):
        settings += ["steps=3", "model.views=[{}, {gain_db: 20}]"]
        run_cli("train", split_clips, *(f"--set={setting}" for setting in settings), NO_SCENES, "--out", name)
        stored, tagged = get_stored_and_tagged_scores(name, split_clips.parent)
        assert tagged == pytest.approx(stored, abs=1e-5)


def test_the_input_covers_only_the_recipes_frequency_range():
    both = torch.sin(2 * torch.pi * torch.tensor([[100], [4000]]) * torch.arange(32_000) / 32_000)
    whole, limited = (
        KaldiMel(AUDIOSET_FEATURES.model_copy(update={"low_hz": hz})).compute_power(both)[:, 50].sum(1)
        for hz in (0, 300)
    )
    assert (limited / whole).tolist() == pytest.approx([0, 1], abs=1e-4)


def test_views_stretch_shift_and_scale_the_spectrogram():
    power = torch.zeros(1, 100, 128)
    power[0, 40:60, 30] = 1
    viewed = _apply_view(power, View(tempo=2, pitch_bands=6, gain_db=20))
    assert viewed.shape == (1, 50, 128)
    assert viewed[0, 21:29, 36].tolist() == pytest.approx([100] * 8)
    assert viewed.sum().item() == pytest.approx(1000)
    assert _apply_view(power, View(pitch_bands=-6))[0, 50].argmax() == 24


def test_a_matched_tag_shifts_its_class_and_does_not_affect_training(random_weights, split_clips, tmp_path):
    settings = ["--set=steps=20", NO_SCENES, "--set=features.seconds=2", "--set=model.views=[{}, {}, {gain_db: 20}]"]
    for name, matches in (("plain", ""), ("matched", "{Whine: sine WAVE}")):
        run_cli("train", split_clips, *settings, f"--set=model.matches={matches}", "--out", name)
    plain, matched = read_weights(tmp_path / "plain", "final"), read_weights(tmp_path / "matched", "final")
    for name in plain:
        assert matched[name] == pytest.approx(plain[name], abs=1e-6), name

    samples, tag = (
        make_tone_in_noise("whine", np.random.default_rng(2)),
        load_audioset_classes().index("Sine wave") - 527,
    )
    before, after = (load(name).scores(samples, RATE) for name in ("plain", "matched"))
    window = torch.from_numpy(soxr.resample(samples, RATE, 32_000)).float()[None]
    roots = load("plain").scorers[0].models[0].extractor(window).numpy().reshape(4, 3, -1)[..., tag]
    expected = 0.4 * np.log(np.mean((roots / plain["mean"].reshape(3, -1)[:, tag]) ** 2))
    assert abs(expected) > 0.02
    assert logit(after["whine"]) - logit(before["whine"]) == pytest.approx(expected, abs=2e-3)


@pytest.mark.parametrize(
    ("matches", "cause"), [("{hum: Mains}", "did you mean 'Mains hum'"), ("{humm: Hum}", "the classes are hum, whine")]
)
def test_a_misspelt_match_is_rejected(random_weights, clips, matches, cause):
    assert cause in run_cli_expecting_error("train", clips, "--set", f"model.matches={matches}")


def test_only_urbansound8k_has_matches():
    loaders = {name: RecipeLoader(esc.RECIPES, 5, data_set=name) for name in ("esc50", "us8k")}
    assert loaders["esc50"].load("audioset").model.matches is None
    assert loaders["us8k"].load("audioset").model.matches["gun_shot"] == "Gunshot, gunfire"


def test_a_frequency_range_above_the_backbones_is_rejected():
    with pytest.raises(ValueError, match="use --recipe fast"):
        load_recipe("audioset", task5.RECIPES, 10, ["features.rate=192000", "features.high_hz=90000"])


def test_fine_tuning_takes_one_clip_of_one_frame_at_a_time(random_weights, split_clips):
    settings = ["model.frozen=false", "model.step_seconds=60", "steps=1", "batch=2", "micro_batch=1", "scenes="]
    run_cli("train", split_clips, *(f"--set={setting}" for setting in settings), "--device", "cpu", "--out", "run")
    assert pd.read_csv("run/history.csv").loss.between(0, 10).all()


def test_a_clips_features_do_not_depend_on_the_clips_cached_with_it(random_weights, sonyc, tmp_path):
    """A run that was killed while it filled the cache must end like an uninterrupted one."""
    recipe, paths = load_recipe("audioset", task5.RECIPES, 10), sorted(sonyc.glob("train/*"))[:4]
    save_tensors(tmp_path / "trunks", *fetch_backbones(recipe.model, recipe.features))
    backbones = load_backbones(tmp_path / "trunks", recipe.features)
    extractor = FrozenBackbones(*backbones, recipe.model, torch.float32, torch.device("cpu"), should_wrap=False)
    alone = FeatureStore(paths[3:], extractor).read([0])
    shutil.rmtree(tmp_path / "cache")
    assert torch.equal(FeatureStore(paths, extractor).read([3]), alone)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("car_horn", ["Vehicle horn, car horn, honking"]),
        ("crying_baby", ["Baby cry, infant cry"]),
        ("car", ["Car"]),
        ("cat", ["Cat"]),
        ("dog_bark", ["Dog", "Bark", "Whimper (dog)", "Canidae, dogs, wolves"]),
        ("XC7", []),
    ],
)
def test_a_class_matches_only_audioset_labels_with_its_words(name, expected):
    labels = load_audioset_classes()
    assert [labels[index] for index in match_audioset_labels(name, labels)] == expected
