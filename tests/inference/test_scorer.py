"""Tests of the scorer, and of the outputs that are derived from its single pass."""

import numpy as np
import pytest
import soundfile
import torch
from support import TINY_ESC, TINY_TASK5, run_cli, write_noise

from earmark import load
from earmark.audio.windows import Window, iter_windows
from earmark.inference.events import EventDecoder
from earmark.inference.scorer import Scores
from earmark.inference.stream import ScoredWindow
from earmark.models.tfsann import Tfsann


def train_run(sonyc, name, *overrides):
    run_cli("dev", "--data", sonyc, *TINY_TASK5, *(f"--set={override}" for override in overrides), "--out", name)
    return name


def test_every_output_of_tag_comes_from_one_pass_over_each_window(trained_run, tmp_path, monkeypatch):
    batch_sizes, encode = [], Tfsann.encode
    monkeypatch.setattr(Tfsann, "encode", lambda self, batch: batch_sizes.append(len(batch)) or encode(self, batch))
    files = [write_noise(tmp_path / "a.wav", 95), write_noise(tmp_path / "b.wav", 3)]
    run_cli("tag", trained_run, *files, "--timeline", "--plot", "out", "--separate", "out", "--threshold", 0.05)
    assert sum(batch_sizes) == 10 + 1
    assert {path.suffix for path in (tmp_path / "out").iterdir()} == {".png", ".wav"}
    assert {soundfile.info(path).duration for path in tmp_path.glob("out/a.*.wav")} == {95}


@pytest.mark.parametrize("kind", ["ensemble", "paper", "folds"])
def test_torch_export_with_a_dynamic_batch_matches_tag(trained_run, finished_run, sonyc, esc_data, kind):
    if kind == "ensemble":
        run_cli("ensemble", trained_run, finished_run, "--out", "run")
    elif kind == "paper":
        train_run(sonyc, "run", "model.lean=false", "steps=2")
    else:
        run_cli("esc", "esc10", "--data", esc_data, *TINY_ESC, "--out", "run")
    tagger = load("run", "cpu")
    (scorer,) = tagger.scorers
    clips = [next(iter_windows(path, scorer.inputs[0])).samples for path in sorted(sonyc.glob("validate/*"))[:3]]
    samples = torch.from_numpy(np.stack(clips))
    program = torch.export.export(scorer, (samples[:2],), dynamic_shapes=[({0: torch.export.Dim("clips")},)])
    exported = program.module()(samples)
    for clip, scores in zip(clips, exported.clip, strict=True):
        assert scores.tolist() == pytest.approx(list(tagger.scores(clip, 16_000).values()), abs=1e-5)
    if kind != "folds":
        with torch.no_grad():
            assert torch.allclose(exported.frames, scorer(samples).frames, atol=1e-4)
        assert exported.frames.shape == (3, 37, 100)


@pytest.mark.parametrize(
    "overrides", [("features.rate=32000", "features.window=2048", "features.hop=2000"), ("features.seconds=4",)]
)
def test_an_ensemble_with_different_input_formats_averages_its_members(trained_run, sonyc, overrides):
    run_cli("ensemble", trained_run, train_run(sonyc, "other", "steps=100", *overrides), "--out", "both")
    waveform = np.concatenate([soundfile.read(path)[0] for path in sorted(sonyc.glob("validate/*"))[:3]])
    taggers = [load(run, "cpu") for run in (trained_run, "other", "both")]
    # The first length rounds to two windows at 16 kHz, and to one at 32 kHz.
    for samples, sample_rate in ((waveform[:443_204], 44_100), (waveform[:370_000], 16_000)):
        first, second, ensemble = (np.array(list(tagger.scores(samples, sample_rate).values())) for tagger in taggers)
        assert ensemble == pytest.approx((first + second) / 2, abs=1e-6)
        first, second, ensemble = (tagger.embeddings(samples, sample_rate) for tagger in taggers)
        assert ensemble == pytest.approx(np.concatenate([first, second]), abs=1e-5)
    assert max(event.end for event in taggers[2].timeline(waveform[:370_000], 16_000, 0)) == pytest.approx(23.1)


def test_events_span_windows_and_merge_across_short_gaps(trained_run):
    (scorer,) = load(trained_run, "cpu").scorers
    decoder = EventDecoder(["a", "b"], [scorer], np.full(2, 0.5))
    envelopes = torch.full((2, 150), 0.2)
    envelopes[0, 10:20] = envelopes[0, 25:30] = envelopes[0, 90:120] = envelopes[1, 130:] = envelopes[1, :5] = 1
    for start, previous_end, clip_scores in ((0, 0, torch.tensor([0.9, 0.4])), (5, 10, torch.tensor([0.9, 0.6]))):
        window = Window(start, previous_end, start + 10, np.arange(2), 2)
        frame_scores = clip_scores[:, None] * envelopes[:, 10 * start :][:, :100]
        decoder.add(ScoredWindow(scorer, window, Scores(clip_scores, frame_scores, None, None, None)))
    assert decoder.get_events() == [(1, 3, "a"), (9, 12, "a"), (13, 15, "b")]


@pytest.mark.parametrize("frame_count", [20, 100, 640])
def test_frame_scores_follow_a_mask_of_any_resolution(trained_run, frame_count):
    """The masks of `paper` have 640 frames, so they are downsampled to the timeline's 100."""
    (scorer,) = load(trained_run, "cpu").scorers
    masks = torch.zeros(1, 2, frame_count, 8)
    masks[0, 1, frame_count // 2 : 3 * frame_count // 4, 5] = 0.4
    envelope = scorer._compute_envelopes(masks)[0, 1]
    assert (envelope >= 0.5).nonzero().flatten().tolist() == list(range(50, 75))
