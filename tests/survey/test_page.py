"""report.html in a real browser, and the path of its marks into `train`."""

import shutil
from datetime import datetime, timedelta
from pathlib import Path
from types import SimpleNamespace

import pandas as pd
import pytest
from support import read_marks, read_scores, read_segment_set, run_cli, run_cli_expecting_error, write_noise
from survey_support import NAME, TAG, convert_recording, run_survey, write_recording

from earmark.audio.fingerprint import Fingerprinter
from earmark.audio.io import decode_float_blocks
from earmark.survey.recording import Detection, Recording, Timeline
from earmark.survey.report import write_report
from earmark.survey.results import Activity, Results
from earmark.survey.snippets import SnippetSelection

HOSTILE_TAG, HOSTILE_NAME = "=</script><img src=x onerror=alert(1)>", '<b>犬 "a", #1 %20.wav'


def open_report(page, detections_by_hour, sites=("yard",)):
    """Open a report of one file, which is listed as a recording at each of the hours since 2026-06-12."""
    path, fingerprinter = write_noise(Path(HOSTILE_NAME).resolve(), 30), Fingerprinter()
    for block in decode_float_blocks(path):
        fingerprinter.add_block(*block)
    content_id, recordings = fingerprinter.finish([]).content_id, {}
    for index, hour in enumerate(detections_by_hour):
        stem = f"{datetime(2026, 6, 12) + timedelta(hours=hour):%Y%m%d_%H%M%S}"
        site = sites[index % len(sites)]
        recordings[hour] = Recording(
            str(path), content_id, "", Timeline(30), timed_stem=stem, explicit_site=site, id=hour
        )
    results = Results(SimpleNamespace(recordings=recordings, get_failures=list), None)
    activity, snippets = Activity(results.clock), SnippetSelection(Path("out"), 2, bool)
    for hour, detections in detections_by_hour.items():
        activity.add(recordings[hour], recordings[hour].explicit_site, detections)
        snippets.add(recordings[hour], recordings[hour].explicit_site, detections)
    snippets.write_files()
    tags = list(activity.tag_counts)
    write_report(Path("out"), "id", SimpleNamespace(name="model", classes=tags), tags, results, activity, snippets, [])
    page.goto(Path("out/report.html").resolve().as_uri())


def create_detections(tag, count=5):
    return [Detection(5 * index + 1, 5 * index + 2, tag, 0.5 + index / 10, -30) for index in range(count)]


def get_states(page):
    return [card.get_attribute("data-mark") for card in page.locator(".card").all()]


def press_keys(page, *keys):
    for key in keys:
        page.keyboard.press(key)


def save_marks(page):
    with page.expect_download() as download:
        page.click("#save")
    download.value.save_as("downloads/marks.csv")
    return Path("downloads/marks.csv")


def load_marks(page, text):
    page.evaluate("showMessage('')")
    page.set_input_files("#marks-file", {"name": "marks.csv", "mimeType": "text/csv", "buffer": text.encode()})
    page.wait_for_selector("#message")
    return page.inner_text("#message")


def test_events_are_played_and_marked_by_keyboard(page):
    open_report(page, {0: create_detections(HOSTILE_TAG)})
    assert page.locator("main h2").all_inner_texts() == [
        f"{end} scores: {HOSTILE_TAG}" for end in ("Lowest", "Highest")
    ]
    assert page.locator(".where").first.inner_text() == f"{HOSTILE_NAME} at 0:00:01"
    press_keys(page, "ArrowRight")
    page.wait_for_function("() => player.currentTime > 0 && document.images[0].naturalWidth > 0")
    assert page.evaluate("[player.duration, document.images.length]") == [3, 4]
    press_keys(page, "y", "n", "t", *"sunny", "Enter", "y", "u")
    page.reload()
    assert get_states(page) == ["right", "wrong", "other", ""]
    marks = read_marks(save_marks(page))
    assert {mark.audio.path.name for mark in marks} == {HOSTILE_NAME}
    assert [(mark.audio.start, mark.audio.end, mark.tags, mark.rejected_tags) for mark in marks] == [
        (1, 2, (HOSTILE_TAG,), ()),
        (6, 7, (), (HOSTILE_TAG,)),
        (21, 22, (), (HOSTILE_TAG,)),
        (21, 22, ("sunny",), ()),
    ]


def test_undo_double_click_and_typed_tags(page):
    open_report(page, {0: create_detections("dog") + create_detections("car_horn", 1)})
    page.locator(".wrong").nth(1).dblclick()
    press_keys(page, "ArrowLeft", "y", "u")
    assert get_states(page) == ["", "wrong", "", ""]
    press_keys(page, "t", *"Car horn", "Enter", "t", *"owl", "Enter")
    assert [field.input_value() for field in page.locator(".other").all()] == ["car_horn", "owl", "", ""]
    assert [notice.is_visible() for notice in page.locator(".new-tag").all()] == [False, True, False, False]
    page.click("#undo")
    assert get_states(page) == ["other", "wrong", "", ""]
    press_keys(page, "u")
    assert get_states(page) == ["other", "", "", ""]


def test_marks_file_loads_as_saved_or_as_a_spreadsheet_rewrites_it(page):
    open_report(page, {0: create_detections(HOSTILE_TAG)})
    press_keys(page, "ArrowRight", "y", "n", "t", *"owl", "Enter")
    text, table = save_marks(page).read_text(), pd.read_csv("downloads/marks.csv")
    rewritten = "Title\r\n" + table.astype({"start": float}).rename(columns=str.title).to_csv(
        sep=";", decimal=",", index=False
    )
    for variant in (text, rewritten, table.iloc[:, :5].to_csv(index=False)):
        page.evaluate("localStorage.clear()")
        page.reload()
        assert load_marks(page, variant) == "Loaded 3 marks from marks.csv."
        assert save_marks(page).read_text() == text
    assert "row 2 needs" in load_marks(page, text.replace('"right"', '"maybe"'))
    assert "no header" in load_marks(page, "a,b\n1,2\n")
    assert save_marks(page).read_text() == text


def test_tags_can_be_searched_and_are_reopened_by_name(page):
    detections = [event for index in range(75) for event in create_detections(f"tag_{index}", 1)]
    open_report(page, {0: detections})
    assert page.inner_text("#more-tags") == "Show 55 more tags"
    page.fill("#search", "TAG 74")
    page.locator("nav button").last.click()
    open_report(page, {0: create_detections("new") + detections})
    page.goto(f"{page.url.partition('#')[0]}#tag=tag_74")
    page.reload()
    assert page.inner_text("#activity-title") == "Activity: tag_74"
    page.click("#more-tags")
    assert page.locator("nav button").count() == 77


def test_chart_has_every_day_and_hour_and_filters_by_site(page):
    hours = {23: create_detections("dog", 2), 3 * 24: create_detections("dog", 4), 99 * 24: []}
    open_report(page, hours, ["north", "south"])
    days = ["All days", "2026-06-12", "2026-06-13", "2026-06-14", "2026-06-15", "2026-06-16", "2026-09-19"]
    assert page.locator("#activity tbody th").all_inner_texts() == days
    assert sorted(page.locator(".card .site").all_inner_texts()) == ["north", "north", "south", "south"]
    page.select_option("#site", "north")
    page.reload()
    assert page.locator(".card .site").all_inner_texts() == ["north", "north"]
    assert page.locator("nav small").all_inner_texts() == ["2", "2"]
    for width in (1400, 360):
        page.set_viewport_size({"width": width, "height": 800})
        cell = page.locator("#activity tbody tr").first.locator("td").last
        assert max(cell.bounding_box()["x"] + 5, page.evaluate("document.documentElement.scrollWidth")) <= width
    cell.click()
    assert "23:00: 2 events in 0.5 monitored minutes" in page.inner_text("#activity-detail")


def test_page_stays_small_with_100_000_events(page):
    detections = [
        Detection(index / 4, index / 4 + 1, ("dog", "owl")[index % 2], index / 100, -30) for index in range(100)
    ]
    open_report(page, dict.fromkeys(range(1000), detections))
    assert "100,000 events" in page.inner_text("header")
    assert page.locator("#activity tbody tr").first.locator("td").first.inner_text() == f"{42 * 50:,}"
    assert Path("out/report.html").stat().st_size < 200_000
    assert page.evaluate("document.querySelectorAll('*').length") < 2000


def test_page_has_no_paths_and_explains_missing_snippets(page, survey_run, tmp_path):
    write_recording("cards/a.wav", 1)
    Path("cards/broken.wav").write_text("no audio")
    run_cli_expecting_error("survey", survey_run, tmp_path / "cards", tmp_path / "absent", "--out", "out")
    assert tmp_path.name not in Path("out/report.html").read_text()
    page.goto(Path(shutil.copy("out/report.html", tmp_path)).as_uri())
    page.get_by_text("Keep the snippets directory").wait_for()


def test_marks_pass_through_a_second_survey_a_move_and_a_reused_card_into_train(page, survey_run):
    for seed, site in enumerate(["north", "south", "west"]):
        write_recording(f"cards/{site}/{NAME}", seed)
    run_survey("cards", review=3)
    page.goto(f"{Path('out/report.html').resolve().as_uri()}#tag={TAG}")
    for site, tag in {"north": "owl", "south": "dog", "west": "fox"}.items():
        page.locator(".card", has_text=site).locator(".other").fill(tag)
        press_keys(page, "Enter")

    Path("archive").mkdir()
    Path("cards/north").rename("archive/north")
    convert_recording(f"archive/north/{NAME}").rename("archive/north/renamed.flac")
    Path(f"archive/north/{NAME}").unlink()
    shutil.copytree("cards/south", "backup/south")
    for seed, site in enumerate(["south", "west"], 3):
        write_recording(f"cards/{site}/{NAME}", seed)
    run_survey("cards", "archive", review=0)
    page.reload()
    page.get_by_text("3 marked").click()
    assert get_states(page) == ["other"] * 3

    marks_path = save_marks(page)
    assert {tag: mark.audio.path for mark in read_marks(marks_path) for tag in mark.tags} == {
        "owl": Path("archive/north/renamed.flac").resolve(),
        "dog": Path(f"backup/south/{NAME}").resolve(),
    }
    for seed in range(8):
        write_recording(f"clips/{('dog', 'owl')[seed % 2]}/{seed}.wav", 10 + seed, 2)
    settings = ["--set", "steps=2", "--set", "scenes=", "--set", "model.widths=[4]", "--set", "model.strides=[[2, 2]]"]
    outcome = run_cli("train", "clips", marks_path, "--recipe", "fast", *settings, "--out", "retrained")
    assert "2 of the 6 rows are not used" in outcome.err
    assert "8 clips, 2 marks" in outcome.err and "fox" not in read_scores("retrained")["events"]
    page.locator(".unmark").first.click()
    assert page.inner_text("#marked") == "2 marked"


def test_marked_tags_join_classes_that_differ_in_separators():
    for seed in range(6):
        write_recording(f"clips/{('dog', 'car_horn')[seed % 2]}/{seed}.wav", seed, 1)
    write_recording("a.wav", 9)
    Path("marks.csv").write_text("file,start,end,tag,mark\na.wav,1,2,Car horn,right\n")
    assert read_segment_set("clips", "marks.csv").classes == ["car_horn", "dog"]


def test_marks_whose_audio_is_all_gone_are_an_error():
    write_recording("a.wav", 9)
    Path("marks.csv").write_text("file,start,end,tag,mark,recording\na.wav,1,2,dog,right,00000000-000000000000-3\n")
    with pytest.raises(ValueError, match="was not found, or has been overwritten"):
        read_marks("marks.csv")
