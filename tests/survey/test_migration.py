"""A survey of format 1 is migrated without loss, and can be continued."""

import json
from pathlib import Path

import pandas as pd
import pytest
from support import read_marks, run_cli_expecting_error
from survey_support import NAME, TAG, assert_same_tables, get_rows, read_output, run_survey, write_recording

pytestmark = pytest.mark.usefixtures("format_1_survey")


def write_cards(directory="cards"):
    write_recording(f"{directory}/north/{NAME}", 2)
    write_recording(f"{directory}/south/{NAME}", 3, 36)
    write_recording(f"{directory}/south/untimed.flac", 4)


def test_every_recording_opens_once_without_its_audio():
    current, replaced = read_output("events"), read_output("replaced")
    expected = pd.concat(
        [current[~current.file.str.endswith("untimed.wav")], replaced[replaced.file.str.contains("north/")]]
    )
    snippets = set(Path("out/snippets").iterdir())
    assert "another --threshold" in run_cli_expecting_error("survey", "run", "--out", "out", "--threshold", 0.2)
    run_survey(review=1)
    columns = list(expected.columns[1:])
    assert sorted(get_rows("events", *columns)) == sorted(expected[columns].itertuples(index=False, name=None))
    assert get_rows("recordings", "site", "seconds") == [("north", 12), ("north", 12), ("south", 36), ("south", 12)]
    assert set(read_output("events").unit) == {"dB SPL"}
    assert snippets >= set(Path("out/snippets").iterdir()) != set()
    assert not Path("out/replaced.csv").exists()


@pytest.mark.parametrize("directory", ["cards", "moved"])
def test_migrated_survey_continues_as_a_fresh_one(directory):
    write_cards(directory)
    write_recording(f"{directory}/north/2026-06-12/{NAME}", 1)  # the first card's recording, from a backup
    write_recording(f"{directory}/south/20260613_060000.wav", 5)
    run_survey(directory, "--audacity")
    assert "0 new" in run_survey(directory).err
    run_survey(directory, "--calibration", 100, output="fresh")
    assert_same_tables("out", "fresh")
    assert Path("out/audacity/south/20260612_060000.txt").read_text() == "1\t2\towl\n"
    assert [len(list(Path("out", kind).rglob("*.*"))) for kind in ("audacity", "raven", "scores")] == [5, 4, 4]


def test_recordings_with_equal_events_at_other_times_stay_distinct():
    path = next(path for path in Path("out/.survey/recordings").iterdir() if "north" in path.read_text())
    path.with_stem("1" * 24).write_text(path.read_text().replace(path.stem, "1" * 24).replace("20260612", "20260613"))
    run_survey()
    assert list(read_output("recordings").site).count("north") == 3


def test_marks_that_were_saved_before_the_audio_was_found_train():
    run_survey()
    marks = read_output("events", tag=TAG).assign(mark="right")
    marks.to_csv("out/marks.csv", index=False)
    write_cards("moved")
    run_survey("moved")
    assert len({mark.name for mark in read_marks("out/marks.csv")}) == 3


def test_format_1_marks_file_still_trains():
    write_cards()
    assert [(mark.audio.path.name, mark.tags, mark.rejected_tags) for mark in read_marks("marks.csv")] == [
        (NAME, (), (TAG,)),
        ("untimed.flac", (TAG,), ()),
        (NAME, (), (TAG,)),
        (NAME, ("owl",), ()),
    ]


def test_marks_in_the_browser_are_attached_to_their_audio(page):
    page.goto(Path("out/report.html").resolve().as_uri())
    page.evaluate("items => Object.assign(localStorage, items)", json.loads(Path("local-storage.json").read_text()))
    write_cards()
    write_recording("cards/backup/first card.wav", 1)
    run_survey("cards", review=1)
    page.reload()
    page.get_by_text("3 marked").click()
    assert [card.get_attribute("data-mark") for card in page.locator(".card").all()] == ["wrong", "right", "other"]
    with page.expect_download() as download:
        page.click("#save")
    marks = {mark.name: mark for mark in read_marks(download.value.path())}
    assert [mark.audio.path.name for mark in marks.values()] == ["first card.wav", "untimed.flac", NAME]
