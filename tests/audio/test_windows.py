import numpy as np
import pytest
from support import PAPER, make_tone

from earmark.audio.io import Waveform
from earmark.audio.windows import iter_windows


@pytest.mark.parametrize(
    ("seconds", "expected_starts"), [(0.05, [0]), (10.02, [0]), (25, [0, 10, 15]), (80, range(0, 80, 10))]
)
def test_windows_cover_the_recording(seconds, expected_starts):
    samples = np.random.default_rng(0).standard_normal(round(seconds * 32_000)).astype(np.float32)
    windows = list(iter_windows(Waveform.from_array(samples, 32_000), PAPER))
    assert [window.start for window in windows] == list(expected_starts)
    for window in windows:
        expected = samples[round(window.start * 32_000) :][: PAPER.sample_count]
        assert np.array_equal(window.samples, np.pad(expected, (0, PAPER.sample_count - len(expected))))
    joined = np.hstack([window.drop_overlap(window.samples[None], 32_000) for window in windows])[0]
    assert np.array_equal(joined, samples[: len(joined)])
    assert len(samples) - len(joined) < 0.05 * 32_000


def test_repeat_fill_loops_audio_over_trailing_silence():
    padded = np.pad(make_tone(1, 32_000), (0, 9 * 32_000))
    (window,) = iter_windows(Waveform.from_array(padded, 32_000), PAPER.model_copy(update={"fill": "repeat"}))
    assert window.samples[-32_000:].std() == pytest.approx(0.5**1.5, rel=0.01)
