import csv
import io
import json
import os
import re
import resource
import tracemalloc

import numpy as np
import pandas as pd
import pytest
import soundfile
import soxr
from matplotlib.image import imsave
from support import ALERT, ROOT, make_alert_scene, run_cli, run_python, try_cli, write_noise

import earmark
from earmark.data.synthesis import SYNTHESIS_RATE


@pytest.fixture(scope="module")
def tagger(trained_run):
    return earmark.load(trained_run, "cpu")


def test_a_file_scores_the_same_alone_batched_and_stored(trained_run, sonyc, tagger, tmp_path):
    stored = pd.read_csv(trained_run / "validate.csv", index_col=0)
    offline_environment = {"HOME": str(tmp_path), "HF_HUB_OFFLINE": "1"}
    arguments = ["tag", trained_run, sonyc / "validate", "--json", "--device", "cpu"]
    process = run_python("-m", "earmark_cli", *arguments, env=offline_environment)
    records = [json.loads(line) for line in process.stdout.splitlines()]
    assert len(records) == len(stored)
    for record, (_, expected) in zip(records, stored.iterrows(), strict=True):
        assert record["scores"] == pytest.approx(expected.to_dict(), abs=1e-5)
        assert tagger.scores(record["file"]) == pytest.approx(record["scores"], abs=1e-5)


def test_an_event_in_the_last_window_is_localized(trained_run):
    soundfile.write("minute.wav", make_alert_scene(60, 54)[0], SYNTHESIS_RATE)
    events = [line.split("\t") for line in run_cli("tag", trained_run, "minute.wav", "--timeline").out.splitlines()]
    ((start, end),) = [(float(start), float(end)) for start, end, tag in events if tag == ALERT]
    assert (start, end) == pytest.approx((54, 58), abs=1)


def test_separation_improves_on_the_mixture(trained_run, tmp_path):
    mixture, alert = make_alert_scene(25, 16)
    soundfile.write("a.wav", mixture, SYNTHESIS_RATE)
    run_cli("tag", trained_run, "a.wav", "--separate", "out", "--plot", "out")
    separated = soundfile.read(f"out/a.{ALERT}.wav")[0]
    assert np.square(separated - alert).sum() < np.square(mixture - alert).sum() / 2
    assert (tmp_path / "out/a.png").read_bytes().startswith(b"\x89PNG")


def test_scores_do_not_depend_on_sample_rate_or_array_layout(tagger):
    waveform = soxr.resample(make_alert_scene(10, 3)[0], SYNTHESIS_RATE, 14_000)
    expected = tagger.scores(soxr.resample(waveform, 14_000, 16_000), 16_000)
    for sample_rate in (44_100, 48_000):
        mono = soxr.resample(waveform, 14_000, sample_rate)
        for samples in (mono, np.stack([mono, mono]), np.stack([mono, mono], 1), (mono * 2**31).astype(np.int32)):
            assert tagger.scores(samples, sample_rate) == pytest.approx(expected, abs=0.03)
    with pytest.raises(earmark.EarmarkError, match="sample rate"):
        tagger.scores(waveform)


def test_short_and_silent_audio_gives_finite_scores_and_events_within_its_duration(tagger):
    for samples in (np.full(800, 0.1), np.zeros(1), np.zeros(SYNTHESIS_RATE)):
        assert np.isfinite(list(tagger.scores(samples, SYNTHESIS_RATE).values())).all()
        assert np.isfinite(tagger.embeddings(samples, SYNTHESIS_RATE)).all()
    events = tagger.timeline(0.1 * np.sin(np.arange(800)), SYNTHESIS_RATE, threshold=0)
    assert events == [(0, 0.05, tag) for tag in sorted(tagger.classes)]
    assert tagger.timeline(np.zeros(60 * SYNTHESIS_RATE), SYNTHESIS_RATE, threshold=0.001) == []


def test_unreadable_files_are_reported_and_the_others_are_tagged(trained_run, tmp_path):
    write_noise(tmp_path / "=a.WAV", 1), write_noise(tmp_path / "犬 z.flac", 1)
    (tmp_path / "empty.wav").touch()
    soundfile.write("nan.wav", np.full(99, np.nan), SYNTHESIS_RATE, "FLOAT")
    result = try_cli("tag", trained_run, ".", "absent.wav", "--csv")
    assert result.status == 1
    assert all(name in result.err for name in ("empty.wav", "nan.wav", "absent.wav"))
    assert [row[0] for row in csv.reader(io.StringIO(result.out))] == ["file", "'=a.WAV", "犬 z.flac"]


def test_recordings_with_the_same_name_get_separate_outputs(trained_run, tmp_path):
    files = [write_noise(tmp_path / directory / "a.wav", 1) for directory in "xy"]
    run_cli("tag", trained_run, *files, "--plot", "out")
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["a-2.png", "a.png"]


@pytest.mark.parametrize("method", ["scores", "timeline"])
def test_memory_does_not_grow_with_the_recording_length(tagger, tmp_path, method):
    peak_bytes = []
    for seconds in (1000, 3000):
        path = write_noise(tmp_path / "long.wav", seconds)
        tracemalloc.start()
        getattr(tagger, method)(path)
        peak_bytes.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peak_bytes[1] < peak_bytes[0] + 1e6  # keeping the frame scores of the extra 2,000 s would take 3 MB


def test_the_manuals_python_examples_run(trained_run, tmp_path):
    (tmp_path / "runs").mkdir()
    (tmp_path / "runs/street").symlink_to(trained_run)
    soundfile.write("street.wav", make_alert_scene(20, 5)[0], SYNTHESIS_RATE)
    manual_text = "".join(page.read_text("utf-8") for page in [ROOT / "docs/own-data.md", ROOT / "docs/task5.md"])
    examples = re.findall(r"```python\n(.*?)```", manual_text, re.DOTALL)
    assert len(examples) >= 2
    for example in examples:
        exec(example, {})


def test_looping_over_trailing_silence_adds_no_events_or_audio(trained_run, tagger):
    soundfile.write("a.wav", np.pad(make_alert_scene(5, 0)[0], (0, 5 * SYNTHESIS_RATE)), SYNTHESIS_RATE)
    assert max(event.end for event in tagger.timeline("a.wav") if event.tag == ALERT) < 5.5
    run_cli("tag", trained_run, "a.wav", "--separate", "out")
    separated = soundfile.read(f"out/a.{ALERT}.wav")[0]
    assert separated[: 4 * SYNTHESIS_RATE].any()
    assert not separated[6 * SYNTHESIS_RATE :].any()


def test_tag_overwrites_its_own_outputs_but_never_user_files(trained_run, tmp_path):
    soundfile.write("a.wav", make_alert_scene(10, 3)[0], SYNTHESIS_RATE)
    user_files = [write_noise(tmp_path / f"out/a.{ALERT}.wav", 1), tmp_path / "out/a.png"]
    imsave(user_files[1], np.eye(2))
    original_contents = [path.read_bytes() for path in user_files]
    for _ in range(2):
        run_cli("tag", trained_run, "a.wav", "--plot", "out", "--separate", "out")
    assert [path.read_bytes() for path in user_files] == original_contents
    assert {"a-2.png", f"a.{ALERT}-2.wav"} == {path.name for path in tmp_path.glob("out/*-[23].*")}


def test_truncated_and_ultrasonic_recordings_are_tagged_with_one_warning_each(trained_run, tmp_path):
    os.truncate(write_noise(tmp_path / "cut.wav", 30), 44 + 2 * 12 * SYNTHESIS_RATE)
    soundfile.write("bats.wav", 0.5 * np.sin(np.arange(250_000)), 250_000)
    stderr = run_cli("tag", trained_run, "cut.wav", "bats.wav", "--timeline", "--plot", "out").err
    assert stderr.count("cut.wav is truncated. The 12.0 s") == stderr.count("bats.wav lies above 8 kHz") == 1


def test_an_open_file_and_its_path_give_the_same_scores(tagger, tmp_path):
    path = write_noise(tmp_path / "a.flac", 3)
    expected = pytest.approx(tagger.scores(path), abs=1e-6)
    with path.open("rb") as file:
        assert tagger.scores(file) == tagger.scores(file) == expected
    assert list(tagger.score_each([io.BytesIO(path.read_bytes()), path])) == [expected] * 2
    assert list(tagger.score_each("a.flac")) == [expected]


def test_a_full_disk_gives_an_error_without_a_traceback_for_every_output(trained_run, tmp_path):
    command = ["-B", "-m", "earmark_cli", "tag", trained_run, write_noise(tmp_path / "a.wav", 1)]

    def simulate_full_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (10, 10))
        os.dup2(os.open("stdout.txt", os.O_WRONLY | os.O_CREAT), 1)

    for options in ([], ["--plot", "out"], ["--separate", "out", "--threshold", 0]):
        process = run_python(*command, *options, preexec_fn=simulate_full_disk)
        assert process.returncode == 1
        assert re.fullmatch(r"Error: .*File too large.*", process.stderr.splitlines()[-1])
        assert "Traceback" not in process.stderr
    assert not list(tmp_path.glob("out/*"))
