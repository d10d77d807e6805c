"""`train` with its defaults, scored by the events that it then detects."""

import numpy as np
import pytest
import soundfile
from support import SHARED, needs_shared, read_scores, run_cli

import earmark
from earmark.data.synthesis import SYNTHESIS_RATE, synthesize_voice

EVENTS = [(4 + 9 * index, ("bark", "siren")[index % 2]) for index in range(10)]


def make_recording(voices, seed):
    generator = np.random.default_rng(seed)
    waveform = 0.002 * generator.standard_normal(95 * SYNTHESIS_RATE)
    for start, name in EVENTS:
        waveform[start * SYNTHESIS_RATE :][: 2 * SYNTHESIS_RATE] += generator.uniform(0.02, 0.1) * synthesize_voice(
            voices[name], 1, 2, generator
        )
    return waveform


@pytest.mark.parametrize(("weights", "step_count"), [("projection_backbone", 250), ("audioset_weights", 120)])
def test_one_labelled_recording_trains_a_detector_that_rejects_other_audio(weights, step_count, request, tmp_path):
    request.getfixturevalue(weights)
    trained_voices = {"bark": 7, "siren": 4}
    soundfile.write("yard.wav", make_recording(trained_voices, 0), SYNTHESIS_RATE)
    (tmp_path / "yard.txt").write_text("".join(f"{start}\t{start + 2}\t{name}\n" for start, name in EVENTS))
    output = run_cli(
        "train", "yard.wav", "--set=scenes={fewest: 150}", f"--set=steps={step_count}", "--set=batch=16", "--out", "run"
    ).out
    assert "[100, 100]" not in output and "[1.000, 1.000]" not in output
    bark = read_scores("run")["events"]["bark"]
    assert (bark["events"], bark["found"], bark["in"], bark["hours"]) == (5, 5, "recordings", pytest.approx(95 / 3600))

    tagger = earmark.load("run")
    assert (tagger.run.list_inference_stages(), set(tagger.run.manifest.thresholds)) == (["final"], set(trained_voices))
    events = tagger.timeline(make_recording(trained_voices, 1), SYNTHESIS_RATE)
    assert [event.tag for event in events] == [name for _, name in EVENTS]
    assert [event.start for event in events] == pytest.approx([start for start, _ in EVENTS], abs=0.7)
    steady = 0.1 * np.random.default_rng(2).standard_normal(30 * SYNTHESIS_RATE)
    for negative in (np.zeros(30 * SYNTHESIS_RATE), steady):
        assert tagger.timeline(negative, SYNTHESIS_RATE) == []
    if weights == "audioset_weights":  # rejecting unfamiliar sounds needs a pretrained backbone
        assert tagger.timeline(make_recording({"bark": 0, "siren": 2}, 3), SYNTHESIS_RATE) == []


@needs_shared
def test_a_few_real_events_are_detected(audioset_weights):
    directory = SHARED / "awkward/timed"
    run_cli("train", directory / "yard.txt", "--out", "run")
    events = earmark.load("run").timeline(directory / "yard.ogg")
    assert [event.tag for event in events] == ["dog", "rooster"] * 4
    assert [event.start for event in events] == pytest.approx(1 + 2.75 * np.arange(8), abs=0.7)
