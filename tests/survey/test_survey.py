"""The command's tables, sites, levels, errors and exported labels."""

import os
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import soundfile
from safetensors.numpy import load_file, save_file
from support import ALERT, make_alert_scene, read_segment_set, run_cli, run_cli_expecting_error
from survey_support import NAME, SAMPLE_RATE, TAG, generate_samples, get_rows, read_output, run_survey, write_recording

import earmark
from earmark import read_labels
from earmark.data.synthesis import SYNTHESIS_RATE
from earmark.runs.run import Run
from earmark.survey.levels import compute_a_weights

pytestmark = pytest.mark.usefixtures("survey_run")


def list_files(directory):
    return sorted(str(path.relative_to(directory)) for path in Path(directory).rglob("*") if path.is_file())


def test_tables_and_exports_agree_with_the_timeline(trained_run):
    Path("cards").mkdir()
    soundfile.write("cards/20260612_065940.WAV", make_alert_scene(40, 24)[0], SYNTHESIS_RATE)
    soundfile.write("cards/=no time.flac", make_alert_scene(20, 3)[0], SYNTHESIS_RATE)
    run_cli("survey", trained_run, "cards", "--out", "out", "--audacity", "--raven", "--scores")
    columns = ["file", "start", "end", "tag", "score", "time", "level_db", "site", "utc_offset", "unit", "recording"]
    assert list(read_output("events")) == columns
    timed, untimed = read_output("events", tag=ALERT).itertuples()
    assert (timed.start, timed.end, untimed.start, untimed.end) == pytest.approx((24, 28, 3, 7), abs=1)
    assert pd.Timestamp(timed.time) == pd.Timestamp("2026-06-12 06:59:40") + pd.Timedelta(seconds=timed.start)
    assert untimed.time == ""
    hours = get_rows("hours", "hour", "events", "recorded_seconds", tag=ALERT)
    assert hours == [("2026-06-12 06:00", 0, 20), ("2026-06-12 07:00", 1, 20), ("", 1, 20)]

    events = earmark.load(trained_run).timeline(timed.file)
    assert [event.score for event in events if event.tag == ALERT] == [pytest.approx(timed.score, abs=1e-4)]
    assert Path("out/audacity/20260612_065940.txt").read_text().split() == [
        cell for start, end, tag in events for cell in (f"{start:.6f}", f"{end:.6f}", tag)
    ]
    raven = pd.read_csv("out/raven/20260612_065940.Table.1.selections.txt", sep="\t")
    assert list(raven[["Begin Time (s)", "End Time (s)", "Annotation"]].itertuples(index=False, name=None)) == events
    assert pd.read_csv("out/scores/20260612_065940.csv", index_col="start")[ALERT].idxmax() == 20


def test_a_weights_equal_the_standards_table():
    decibels = 10 * np.log10(compute_a_weights(1000 * 10 ** np.array([-1.5, -1, -0.3, 0, 0.4, 1])))
    assert decibels == pytest.approx([-39.4, -19.1, -3.2, 0, 1.3, -2.5], abs=0.06)


def test_levels_are_a_weighted_and_calibrated_by_site():
    def write_tone(path, hertz, seconds=13):
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        soundfile.write(path, 0.1 * np.sin(2 * np.pi * hertz * np.arange(seconds * 44_100) / 44_100), 44_100)

    def assert_levels(*expected):
        rows = get_rows("events", "site", "level_db", "unit", tag=TAG)
        assert rows == [(site, pytest.approx(level, abs=0.15), unit) for site, level, unit in expected]

    write_tone(f"cards/north/{NAME}", 1000)
    write_tone(f"cards/south/{NAME}", 100)
    run_survey("cards", "--threshold", 0)
    run_survey("cards/north", "--threshold", 0, "--calibration", 120)
    assert_levels(("north", 97, "dB SPL"), ("south", -42.1, "dBFS"))
    run_survey("cards/south", "--threshold", 0, "--calibration", 100)
    write_tone("cards/north/20260613_060000.wav", 1000, seconds=11)
    run_survey(Path("cards").rename("archive"), "--threshold", 0)
    assert_levels(("north", 97, "dB SPL"), ("north", 97, "dB SPL"), ("south", 57.9, "dB SPL"))
    run_survey("--threshold", 0, "--site", "north", "--calibration", 110)
    assert_levels(("north", 87, "dB SPL"), ("north", 87, "dB SPL"), ("south", 57.9, "dB SPL"))


def test_second_visit_and_unerased_card_leave_earlier_sites_and_calibrations():
    write_recording(f"visit/{NAME}", 1)
    run_survey("visit", "--site", "north", "--calibration", 120)
    write_recording("card/20260712_060000.wav", 2)
    run_survey("card", "--site", "north", "--calibration", 110)
    write_recording("card/20260812_060000.wav", 3)
    for source in ("card", "card", shutil.copytree("card", "download")):
        assert "1 file(s) keep their earlier site" in run_survey(source, "--site", "south", "--calibration", 100).err
        assert get_rows("recordings", "site", "calibration_db") == [("north", 110), ("south", 100), ("north", 120)]


def test_sites_are_named_by_directory_without_dates():
    directories = ["a/Data", "b/Data", "north/2026-06-12", "2026-07-01/north", "south/2026/06/12"]
    directories += ["2024", "x_2026-06-12"]
    for seed, directory in enumerate(directories):
        write_recording(f"cards/{directory}/{NAME}", seed, 6)
    assert "At north, 1 recording(s)" in run_survey("cards", "--audacity", "--threshold", 0).out
    hours = get_rows("hours", "site", "recorded_seconds", tag=TAG)
    assert hours == [("2024", 6), ("a/Data", 6), ("b/Data", 6), ("north", 12), ("south", 6), ("x", 6)]
    labelled_directories = ["2024", "a/Data", "b/Data", "north/2026-06-12", "north", "south/2026/06/12", "x"]
    assert list_files("out/audacity") == [f"{name}/20260612_060000.txt" for name in labelled_directories]
    Path("out/audacity/x/20260612_060000.txt").unlink()
    segments = read_segment_set("out/audacity", audio="cards").segments
    expected = {Path("cards", directory, NAME) for directory in directories[:-1]}
    assert {segment.audio.path for segment in segments} == expected


def test_train_reads_the_events_table():
    for seed in range(3):
        write_recording(f"cards/2026061{seed}T060000+1000.wav", seed)
    run_survey("cards")
    segments = read_segment_set("out/events.csv").segments
    assert sum(len(segment.events) for segment in segments) == len(read_output("events"))


def test_constant_signal_is_a_dead_microphone():
    samples = generate_samples(1, 30)
    samples[8 * SAMPLE_RATE : 20 * SAMPLE_RATE] = 0
    write_recording("cards/20260612_060000.wav", 0, samples=samples)
    write_recording("cards/20260612_070000.wav", 0, samples=np.zeros(5 * SAMPLE_RATE, np.int16))
    write_recording("cards/20260612_080000.wav", 0, samples=np.full((5 * SAMPLE_RATE, 2), 99, np.int16))
    assert "Dead microphone: 3 recording(s)" in run_survey("cards", "--threshold", 0).out
    assert get_rows("recordings", "status", "seconds", "recorded_seconds") == [
        ("dead microphone in part", 30, 18),
        ("dead microphone", 5, 0),
        ("dead microphone", 5, 0),
    ]
    assert get_rows("hours", "hour", "recorded_seconds", tag=TAG) == [("2026-06-12 06:00", 18)]
    assert get_rows("events", "start", "end", tag=TAG) == [(0, 8), (20, 30)]


def test_gap_keeps_the_timeline_and_is_not_monitored():
    path = write_recording("cards/20260612_060000.flac", 1, 40)
    content = path.read_bytes()
    path.write_bytes(content[:100_000] + bytes(100_000) + content[200_000:])
    assert "corrupt or missing audio" in run_survey("cards", "--threshold", 0).err
    (start, gap_start), (gap_end, end) = get_rows("events", "start", "end", tag=TAG)
    assert (start, end, gap_end - gap_start) == (0, 40, pytest.approx(40 * 100_000 / len(content), abs=2))
    assert get_rows("recordings", "status", "recorded_seconds") == [
        ("damaged", pytest.approx(40 - gap_end + gap_start))
    ]
    path.write_bytes(content)
    run_survey("cards", "--threshold", 0)
    assert get_rows("recordings", "status", "recorded_seconds") == [("ok", 40)]


def test_failures_are_listed_until_they_are_read_or_removed(monkeypatch):
    write_recording("cards/locked/a.wav", 1)
    write_recording("cards/b.wav", 2)
    Path("cards/broken.wav").write_text("no audio")
    Path("empty").mkdir()
    scandir = os.scandir

    def deny_access(path):
        if str(path).endswith("locked"):
            raise PermissionError(13, "Permission denied", str(path))
        return scandir(path)

    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", deny_access)
        errors = run_survey("cards", "absent", expected_status=1).err
        assert "locked cannot be listed: Permission denied" in run_cli_expecting_error("train", "cards")
        assert "locked cannot be listed" in run_cli_expecting_error("tag", "run", "cards")
    assert "absent is missing" in errors and "absent is missing" in Path("out/report.html").read_text()
    run_survey("empty")
    for text in (errors, Path("out/report.html").read_text(), Path("out/recordings.csv").read_text()):
        assert "broken.wav" in text and "cannot be listed" in text
    run_survey(Path("cards").rename("moved"), expected_status=1)
    failed = [Path(file).name for file, status in get_rows("recordings", "file", "status") if status == "failed"]
    assert failed == ["locked", "broken.wav"]
    run_survey("--remove", "cards/locked", "--remove", "moved/broken.wav")
    assert get_rows("recordings", "status") == [("ok",), ("ok",)]


def test_empty_directory_is_not_an_error():
    Path("empty").mkdir()
    assert "No audio files were found" in run_survey("empty").err
    assert read_output("recordings").empty
    assert "absent is missing" in run_cli_expecting_error("survey", "run", "absent", "--out", "other")


def test_unfinished_runs_are_rejected():
    write_recording("a.wav", 1)
    Run.open(Path("run")).update(evaluated_with=None)  # as `train` is after its last model, until it has thresholds
    assert "unfinished run" in run_cli_expecting_error("survey", "run", "a.wav", "--out", "out")
    assert "unfinished run" in run_cli_expecting_error("tag", "run", "a.wav", "--timeline")
    Run.open(Path("run")).update(thresholds={TAG: 0.4})
    run_survey("a.wav")
    Path("run/scores.json").unlink()
    assert "unfinished run" in run_cli_expecting_error("survey", "run", "a.wav", "--out", "other", "--threshold", 0.5)


def test_nan_scores_are_an_error():
    weights = load_file("run/final.safetensors")
    weights |= {name: array * np.nan for name, array in weights.items() if name.endswith("bias")}
    save_file(weights, "run/final.safetensors")
    assert "NaN scores" in run_survey(write_recording("a.wav", 1), expected_status=1).err
    assert get_rows("recordings", "status") == [("failed",)]
    assert read_output("hours").empty


def test_other_files_and_other_surveys_are_never_replaced(finished_run):
    write_recording("cards/a.wav", 1)
    assert "holds other files" in run_cli_expecting_error("survey", "run", "cards", "--out", "cards")
    run_survey("cards")
    assert "by another model" in run_cli_expecting_error("survey", finished_run, "cards", "--out", "out")
    error = run_cli_expecting_error("survey", "run", "cards", "--out", "out", "--threshold", 0.9)
    assert "another --threshold" in error
    with closing(sqlite3.connect("out/.survey/survey.sqlite")) as connection:
        connection.execute("PRAGMA user_version = 3")
    assert "Upgrade" in run_cli_expecting_error("survey", "run", "cards", "--out", "out")
    Path("out/.survey/survey.sqlite").write_text("corrupt" * 99)
    assert "survey.sqlite cannot be used" in run_cli_expecting_error("survey", "run", "cards", "--out", "out")


def test_stale_labels_are_replaced_unless_edited():
    for seconds in (12, 25):
        for seed, name in enumerate(["edited", "unedited"]):
            write_recording(f"cards/{name}.wav", seed, seconds)
        outcome = run_survey("cards", "--audacity", "--raven", "--scores", "--threshold", 0)
        if seconds == 12:
            Path("out/audacity/edited.txt").write_text("1\t2\tdog\n")
    assert "edited.txt was edited, so it is kept" in outcome.err
    assert list_files("out/audacity") == ["edited.txt", "unedited.txt"]
    assert Path("out/audacity/edited.txt").read_text() == "1\t2\tdog\n"
    assert f"0.000000\t25.000000\t{TAG}" in Path("out/audacity/unedited.txt").read_text()
    assert list(pd.read_csv("out/scores/edited.csv").end) == [10, 20, 25]
    raven = pd.read_csv("out/raven/edited.Table.1.selections.txt", sep="\t")
    assert set(raven["High Freq (Hz)"]) == {SAMPLE_RATE / 2}


def test_reused_cards_usual_label_file_describes_the_audio_now_at_its_path():
    for seed, seconds in enumerate([12, 13]):
        write_recording("card/a.wav", seed, seconds)
        run_survey("card", "--audacity", "--threshold", 0)
    earlier, usual = (Path("out/audacity", name).read_text() for name in list_files("out/audacity"))
    assert f"12.000000\t{TAG}" in earlier and f"13.000000\t{TAG}" in usual


def test_edited_labels_follow_their_recording():
    write_recording("cards/north/a.wav", 1)
    run_survey("cards", "--audacity")
    Path("out/audacity/a.txt").write_text("1\t2\tdog\n")
    write_recording("cards/south/a.wav", 2)
    run_survey("cards", "--audacity")
    assert Path("out/audacity/north/a.txt").read_text() == "1\t2\tdog\n"
    write_recording("cards/north/a.wav", 3)
    run_survey("cards", "--audacity")
    (earlier,) = Path("out/audacity/north").glob("a-*.txt")
    assert earlier.read_text() == "1\t2\tdog\n" != Path("out/audacity/north/a.txt").read_text()


def test_snippets_are_the_same_from_wav_and_flac():
    for suffix in ("wav", "flac"):
        run_survey(write_recording(f"a.{suffix}", 3, 30), "--threshold", 0.3, output=suffix, review=1)
    assert len(names := list_files("wav/snippets")) > 4
    assert [Path("flac/snippets", name).read_bytes() for name in names] == [
        Path("wav/snippets", name).read_bytes() for name in names
    ]


def test_long_and_unusual_file_names_are_exported():
    names = ["x" * 240, "x" * 239 + "y", "犬" * 83, os.fsdecode(b"caf\xe9")]
    for seed, name in enumerate(names):
        shutil.move(write_recording("cards/temporary.wav", seed, 3), f"cards/{name}.wav")
    for _ in range(2):
        run_survey("cards", "--audacity", "--raven", "--scores", "--site", "../=north", review=1)
        assert [len(list_files(f"out/{kind}/_north")) for kind in ("audacity", "raven", "scores")] == [4, 4, 4]
    assert set(read_output("recordings").site) == {"../=north"}


@pytest.mark.parametrize("source", ["out/audacity", "out/raven", "out/events.csv", "a.txt"])
def test_every_class_name_survives_export_and_reading(source):
    names = ["Inside, small room", "a;b", "x|y", "['c']", '"hi"', '12" pipe', "NA", "?", "=1+1", "'=x", "007", "wrong"]
    run = Run.open(Path("run"))
    classes = [*names, *run.manifest.classes[len(names) :]]
    run.update(classes=classes)
    path = write_recording("cards/card 1/a.wav", 1)
    run_survey("cards", "--audacity", "--raven", "--threshold", 0, "--site", "Town hall")
    Path("a.txt").write_text(run_cli("tag", "run", path, "--timeline", "--threshold", 0).out)
    assert set(read_labels(source, audio="cards").tag) == set(classes)
