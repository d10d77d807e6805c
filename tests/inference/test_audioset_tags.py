"""Tests of the pretrained `audioset` tagger."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
import soundfile
import soxr
import torch
from scipy.special import expit
from support import SHARED, make_alert_scene, run_cli

from earmark import load
from earmark.models.backbones.audioset import load_pretrained_efficientat
from earmark.models.backbones.efficientat import KaldiMel
from earmark.models.config import load_audioset_classes

ROOSTER = "Chicken, rooster"


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_scores_and_class_names_match_the_upstream_implementation(audioset_weights, device):
    tagger = load("audioset", device)
    assert tagger.classes == pd.read_csv(SHARED / "audioset/class_labels_indices.csv").display_name.tolist()
    for clip, logits in json.loads((SHARED / "audioset/expected-logits.json").read_text()).items():
        assert list(tagger.scores(SHARED / clip).values()) == pytest.approx(expit(logits), abs=1e-4)
        assert tagger.embeddings(SHARED / clip).shape == (384,)


def test_batched_clips_of_different_lengths_are_scored_without_padding(random_weights):
    """The expected scores come from the network on each clip alone, with no looping or zero padding."""
    waveform = soxr.resample(make_alert_scene(4, 0)[0].astype(np.float32), 16_000, 32_000)
    clips = [waveform, np.pad(waveform, (0, 6 * 32_000)), waveform[70_000:], waveform[::-1].copy()]
    for index, clip in enumerate(clips):
        soundfile.write(f"{index}.wav", clip, 32_000, "FLOAT")
    network, tagger = load_pretrained_efficientat("mn04_as"), load("audioset", "cpu")
    for clip, scores in zip(clips, tagger.score_each(f"{index}.wav" for index in range(4)), strict=True):
        with torch.no_grad():
            (feature_maps,) = network(KaldiMel().compute_power(torch.from_numpy(clip)[None]))
            expected = network.classifier(feature_maps.mean((2, 3))).sigmoid()[0].tolist()
        assert list(scores.values()) == pytest.approx(expected, abs=1e-4)


def test_an_event_in_a_short_clip_is_localized(audioset_weights):
    events = load("audioset", "cpu").timeline(SHARED / "awkward/audio/plain.wav", threshold=0.1)
    (event,) = (event for event in events if event.tag == ROOSTER)
    assert 1.5 < event.start < 2.5 < event.end <= 4


def test_there_are_527_distinct_class_names():
    names = load_audioset_classes()
    assert (len(set(names)), names[0], names[-1]) == (527, "Speech", "Field recording")


def test_an_event_is_localized_plotted_and_separated(audioset_weights, tmp_path):
    waveform, sample_rate = soundfile.read(SHARED / "awkward/audio/plain.wav")
    scene = 1e-3 * np.random.default_rng(0).standard_normal(25 * sample_rate)
    scene[14 * sample_rate : 16 * sample_rate] += waveform[2 * sample_rate :]
    soundfile.write("farm.wav", scene, sample_rate)
    options = ["--timeline", "--json", "--threshold", 0.2, "--plot", "out", "--separate", "out"]
    result = json.loads(run_cli("tag", "audioset", "farm.wav", *options).out)
    (event,) = (event for event in result["events"] if event["tag"] == ROOSTER)
    assert [event["start"], event["end"]] == pytest.approx([14, 16], abs=0.7)
    assert (tmp_path / "out/farm.png").stat().st_size > 50_000
    separated, output_rate = soundfile.read("out/farm.Chicken_rooster.wav")
    expected_std = waveform[2 * sample_rate :].std()
    assert separated[14 * output_rate : 16 * output_rate].std() == pytest.approx(expected_std, rel=0.2)


def test_silence_is_tagged_as_silence(audioset_weights):
    scores = load("audioset").scores(np.zeros(160_000), 16_000)
    assert max(scores, key=scores.get) == "Silence"


def test_a_run_directory_named_audioset_takes_precedence(trained_run):
    shutil.copytree(trained_run, "audioset")
    assert len(load("audioset").classes) == 37
