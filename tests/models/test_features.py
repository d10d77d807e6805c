"""Log-mel features, compared with librosa's."""

import librosa
import numpy as np
import pytest
import torch
from support import PAPER, SHARED, load_recipe, needs_shared, open_feature_store, write_noise

from earmark import esc
from earmark.models.features import LogMel


def assert_agrees_with_librosa(path, settings):
    samples = librosa.load(path, sr=settings.rate)[0]
    power = librosa.feature.melspectrogram(
        y=samples,
        sr=settings.rate,
        n_fft=settings.window,
        hop_length=settings.hop,
        window=np.hanning(settings.window) if settings.symmetric else "hann",
        pad_mode="reflect",
        n_mels=settings.bands,
        fmin=settings.low_hz,
        fmax=settings.high_hz,
    )
    expected = librosa.power_to_db(power, top_db=None).T[: settings.frame_count]
    actual = open_feature_store([path], settings).read([0])[0].numpy()
    is_above_floor = expected > expected.max() - 80
    assert np.abs(actual - expected)[is_above_floor].max() < 0.01


@pytest.mark.parametrize("sample_rate", [32_000, 44_100, 48_000])
@pytest.mark.parametrize("settings", [PAPER, load_recipe("paper-text", esc.RECIPES, 5).features])
def test_features_agree_with_librosa(tmp_path, sample_rate, settings):
    assert_agrees_with_librosa(write_noise(tmp_path / "clip.wav", settings.seconds, sample_rate), settings)


def test_unit_scale_spans_0_to_1_in_each_clip_at_any_gain():
    settings = load_recipe("paper", esc.RECIPES, 5).features
    noise = torch.randn(settings.sample_count)
    loud, quiet, silent = LogMel(settings)(torch.stack([noise, noise / 100, 0 * noise]))
    (levels,) = LogMel(settings.model_copy(update={"scale": "db"}))(noise[None])
    assert torch.allclose(loud, (levels - levels.min()) / (levels.max() - levels.min()), atol=1e-5)
    assert torch.allclose(quiet, loud, atol=1e-4)
    assert not silent.any()


@needs_shared
def test_real_clips_agree_with_librosa():
    assert_agrees_with_librosa(SHARED / "sonyc/clips/00_000066.wav", PAPER)
