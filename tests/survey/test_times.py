"""Clock times from names and metadata, time zones, and timelines with skips."""

import shutil
from datetime import datetime
from pathlib import Path

import numpy as np
import pytest
from support import SHARED, needs_shared, run_cli, run_cli_expecting_error
from survey_support import (
    NAME,
    SAMPLE_RATE,
    TAG,
    append_chunk,
    generate_samples,
    get_rows,
    read_output,
    run_survey,
    write_recording,
)

from earmark.audio.metadata import Metadata, read_metadata, split_at_markers
from earmark.survey.clock import Clock, resolve_start_times
from earmark.survey.recording import Detection, Recording, Timeline
from earmark.survey.results import Activity

AWKWARD = SHARED / "awkward/recordings"
DAWN = "2026-06-12T06:30:00"


def create_recording(name, seconds=2, index=1, **metadata):
    metadata = {
        key: datetime.fromisoformat(value) if key.endswith("time") else value for key, value in metadata.items()
    }
    return Recording(f"/site/{name}", "", "", Timeline(seconds), Metadata(**metadata), Path(name).stem, id=index)


def resolve_times(*names, seconds=2, **metadata):
    recordings = [create_recording(name, seconds, index, **metadata) for index, name in enumerate(names)]
    return [start and start.time.isoformat() for start in resolve_start_times(recordings).values()]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("20260612_063000.WAV", DAWN),
        ("20260612_063000T.WAV", DAWN),
        ("20260612063000.wav", DAWN),
        ("S4A01234_20260612_063000.wav", DAWN),
        ("SM3_0+1_20260612$063000.wav", DAWN),
        ("20260612_063000_AM01.wav", DAWN),
        ("20260612_063000_000.wav", DAWN),
        ("20260612_0630-0700.wav", DAWN),
        ("20260612_063000-0030.wav", DAWN),
        ("Swift_20260612_063000-0400.wav", f"{DAWN}-04:00"),
        ("Swift_20260612_063000(-0400).wav", f"{DAWN}-04:00"),
        ("pond 2026-06-12T06-30-00.flac", DAWN),
        ("pond 2026-06-12 06h30m00s.flac", DAWN),
        ("2026_06_12_06_30_00.flac", DAWN),
        ("2026-06-12-birdnet-06:30:00.wav", DAWN),
        ("20260612_063000_20260612_063002.wav", DAWN),
        ("20260612T063000Z.wav", f"{DAWN}+00:00"),
        ("2026-06-12-06-30-00-UTC.wav", f"{DAWN}+00:00"),
        ("2026-06-12T06:30:00-03:30.wav", f"{DAWN}-03:30"),
        ("S20260612T063000250+1000_E20260612T063002250+1000.wav", f"{DAWN}.250000+10:00"),
        ("PXL_20260612_063000209.mp4", f"{DAWN}+00:00"),
        ("site_2024-05-01_2024-05-15_063000.wav", "2024-05-15T06:30:00"),
        ("plot_2023_10_20231015_063000.wav", "2023-10-15T06:30:00"),
        ("Recording 2026-06-12 at 10.30.00 PM.wav", "2026-06-12T22:30:00"),
        ("Recording 2026-06-12 at 6.30.00\u202fpm.wav", "2026-06-12T18:30:00"),
        ("Recording 2026-06-12 at 12.30.00 AM.wav", "2026-06-12T00:30:00"),
        ("7001.260612123000.wav", "2026-06-12T12:30:00"),
        ("20270104_2331.wav", "2027-01-04T23:31:00"),
        ("20260612_063000_copied_20260701_120000.wav", None),
        ("site_2024-05-01_2024-05-15.wav", None),
        ("20240501_20240515.wav", None),
        ("20260612_0001.wav", None),
        ("201106121230.wav", None),
        ("20261312_063000.wav", None),
        ("19700101_000012.wav", None),
        ("rec12_003.mp3", None),
    ],
)
def test_time_in_file_name(name, expected):
    assert resolve_times(name) == [expected]


@pytest.mark.parametrize(
    ("suffixes", "expected_seconds"),
    [
        (["_001", "_002", "_003"], [0, 2, 4]),
        (["-part1", "-part2"], [0, 2]),
        (["_001", "_003"], [0, None]),
        (["_002"], [None]),
        (["_1", "_2"], [0, None]),
        (["_Tr1", "_Tr2"], [0, 0]),
    ],
)
def test_split_parts_follow_each_other_or_have_no_time(suffixes, expected_seconds):
    expected = [None if seconds is None else f"2026-06-12T06:30:0{seconds}" for seconds in expected_seconds]
    assert resolve_times(*(f"20260612_063000{suffix}.wav" for suffix in suffixes)) == expected


def test_counters_are_not_times_unless_the_files_last_one_step():
    names = ["20260612_0001.wav", "20260612_0002.wav"]
    assert resolve_times(*names, seconds=600) == [None, None]
    assert resolve_times(*names, seconds=55) == ["2026-06-12T00:01:00", "2026-06-12T00:02:00"]


def test_numbered_files_with_their_own_times_keep_them():
    for suffix in ("00", "part"):
        names = [f"20260612_0{number}0000_{suffix}{number}.wav" for number in (1, 2, 3)]
        assert resolve_times(*names) == [f"2026-06-12T0{number}:00:00" for number in (1, 2, 3)]
    assert None not in resolve_times(*(f"20260612_000{minute}.wav" for minute in range(3)), seconds=10)


def test_parts_follow_their_own_site_through_silent_and_removed_parts(survey_run):
    for seed, (site, seconds) in enumerate({"north": 5, "south": 9}.items()):
        for part in range(1, 5):
            samples = generate_samples(10 * seed + part, seconds) * np.int16(part in (1, 4))
            write_recording(f"card/20260612_060000_00{part}.wav", 0, samples=samples)
        run_survey("card", "--site", site)
    run_survey("--remove", "card/20260612_060000_001.wav")
    expected = [("north", second) for second in (0, 5, 10, 15)] + [("south", second) for second in (9, 18, 27)]
    assert sorted((site, int(time[17:19])) for site, time in get_rows("recordings", "site", "time")) == expected


def test_recorder_metadata_outranks_the_name_unless_an_editor_copied_it():
    metadata = {"start_time": f"{DAWN}+02:00", "recorder": "24E1"}
    assert resolve_times("20260701_120000.wav", **metadata) == [f"{DAWN}+02:00"]
    copied = resolve_times("20260612_063000.wav", "20260612_063002.wav", "excerpt.wav", **metadata)
    assert copied == [f"{DAWN}+02:00", "2026-06-12T06:30:02+02:00", None]


@pytest.mark.parametrize(
    ("name", "metadata", "expected"),
    [
        ("VID_20260612_063000.mp4", {"creation_time": "2026-06-12T12:31:00Z"}, f"{DAWN}-06:00"),
        ("20260612_063000.mp4", {"creation_time": f"{DAWN}Z"}, DAWN),  # a camera's local time
        ("20260612_063000.m4a", {"creation_time": "2026-08-01T17:03:11Z"}, DAWN),  # the time of a conversion
        ("a.mp4", {"creation_time": "2026-06-12T06:31:00Z", "is_created_at_end": True}, f"{DAWN}+00:00"),
    ],
)
def test_container_creation_time(name, metadata, expected):
    assert resolve_times(name, seconds=60, **metadata) == [expected]


@pytest.mark.parametrize(
    ("name", "content", "offset"),
    [
        (b"LIST", b"INFOICMT8\0\0\0Recorded at 06:30:00 12/06/2026 (UTC) by AudioMoth 24E1", "+00:00"),
        (b"LIST", b"INFOICMT8\0\0\0Recorded at 06:30:00 12/06/2026 (UTC-3:30) by AudioMoth", "-03:30"),
        (b"guan", b"GUANO|Version: 1.0\nMake: Wildlife Acoustics\nTimestamp: 2026-06-12T06:30:00+02:00\n", "+02:00"),
        (b"bext", bytes(320) + b"2026-06-1206:30:00" + bytes(264), ""),
        (b"bext", bytes(320) + b"2026 06 1206 30 00" + bytes(264), ""),
    ],
)
def test_time_in_wave_metadata(name, content, offset):
    path = append_chunk(write_recording("a.wav", 0), name, content)
    assert read_metadata(path, SAMPLE_RATE).start_time.isoformat() == DAWN + offset


def compute_activity(recording, events=(), timezone=None):
    activity = Activity(Clock([recording], timezone))
    activity.add(recording, "site", [Detection(start, end, "dog", 1, 0) for start, end in events])
    columns = activity.event_counts, activity.event_seconds
    return [
        (hour.label[11:13], str(hour.utc_offset), seconds, *(column[site, hour].get("dog", 0) for column in columns))
        for (site, hour), seconds in activity.monitored_seconds.items()
    ]


def test_event_over_midnight_counts_once_and_its_seconds_are_divided():
    recording = create_recording("20261231_235000.wav", 1800)
    assert compute_activity(recording, [(590, 630)]) == [("23", "", 600, 1, 10), ("00", "", 1200, 0, 30)]


def test_hours_follow_daylight_saving_time_and_half_hour_zones():
    recording = create_recording("20261025T003000Z.wav", 7200)
    assert [row[:3] for row in compute_activity(recording, timezone="Europe/Berlin")] == [
        ("02", "+02:00", 1800),
        ("02", "+01:00", 3600),
        ("03", "+01:00", 1800),
    ]
    assert [row[:3] for row in compute_activity(recording, timezone="+5:30")] == [
        ("06", "+05:30", 3600),
        ("07", "+05:30", 3600),
    ]
    assert compute_activity(create_recording("20261025_023000.wav"), timezone="Europe/Berlin")[0][:2] == ("02", "")


def test_all_times_are_in_one_zone_which_persists(survey_run):
    for seed, name in enumerate(["20260613T060000+1000", "20260613T200000Z", "20260614_070000"]):
        write_recording(f"cards/{name}.wav", seed)
    run_survey("cards")
    assert get_rows("events", "time", "utc_offset", tag=TAG) == [
        ("2026-06-13 06:00:00.000", "+10:00"),
        ("2026-06-14 06:00:00.000", "+10:00"),
        ("2026-06-14 07:00:00.000", ""),
    ]
    for options in (["--timezone", "America/Denver"], []):
        run_survey(*options)
        hours = ["2026-06-12 14:00", "2026-06-13 14:00", "2026-06-14 07:00"]
        assert get_rows("hours", "hour", "utc_offset", tag=TAG) == [(hour, "-06:00") for hour in hours]
    error = run_cli_expecting_error("survey", "run", "--out", "out", "--timezone", "Mars/Base")
    assert "--timezone is 'Mars/Base'" in error


def create_marker(seconds):
    count = round(seconds * SAMPLE_RATE / 256)
    return np.int16([1 if count >> bit & 1 else -1 for bit in range(32)] + [0] * 224)


@pytest.mark.parametrize("block_size", [300, 1001, 100_000])
def test_trigger_markers_are_found_across_blocks(block_size):
    parts = [generate_samples(0, 0.1), create_marker(32), generate_samples(1, 0.111), create_marker(64)]
    samples = np.concatenate(parts)[:, None] / np.float32(2**15)
    blocks = [(samples[start : start + block_size], SAMPLE_RATE) for start in range(0, len(samples), block_size)]
    pieces = list(split_at_markers(blocks))
    ends = np.cumsum([len(block) for block, _, _ in pieces])
    assert np.array_equal(np.concatenate([block for block, _, _ in pieces]), samples)
    assert [(end, count) for end, (_, _, count) in zip(ends, pieces, strict=True) if count] == [
        (1056, 255_744),
        (2200, 511_744),
    ]


def test_triggered_events_keep_their_clock_times_and_file_positions(survey_run):
    parts = [part for seed in range(3) for part in (generate_samples(seed, 4), create_marker(3596))]
    write_recording("cards/20260612_060000T.WAV", 0, samples=np.concatenate(parts))
    run_survey("cards", "--threshold", 0)
    assert get_rows("events", "time", "start", "end", tag=TAG) == [
        ("2026-06-12 06:00:00.000", 0, 4.032),
        ("2026-06-12 07:00:00.000", 4.032, 8.064),
        ("2026-06-12 08:00:00.000", 8.064, 12.096),
    ]
    assert get_rows("hours", "events", "seconds", "recorded_seconds", tag=TAG) == [(1, 4, 3600)] * 3


@needs_shared
@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("phone/IMG*", [("2025-07-11 09:44:26.000", "-06:00")]),
        ("phone/VID*", [("2025-07-11 09:44:26.000", "-06:00")]),
        ("phone/PXL*", [("2025-07-11 15:44:26.000", "+00:00")]),
        ("utc-offsets/*", [("2026-06-12 20:00:00.000", "+00:00")] * 2),
        ("segments/*", [("2026-06-12 06:00:00.000", "+00:00"), ("2026-06-12 06:00:06.016", "+00:00")]),
        ("bext/*", [("2026-06-12 06:30:00.000", "")]),
    ],
)
def test_start_times_of_awkward_recordings(survey_run, pattern, expected):
    run_survey(*AWKWARD.glob(pattern))
    assert get_rows("recordings", "time", "utc_offset") == expected


@needs_shared
def test_awkward_triggered_recording(survey_run):
    run_survey(AWKWARD / "triggered", "--threshold", 0)
    assert get_rows("hours", "hour", "recorded_seconds", tag=TAG) == [
        ("2026-06-12 06:00", 30),
        ("2026-06-12 07:00", 25.3),
    ]
    assert [time[11:] for time in read_output("events", tag=TAG).time] == [
        "06:59:30.000",
        "06:59:50.465",
        "07:00:18.113",
    ]


@needs_shared
def test_awkward_time_expansion(audioset_weights):
    shutil.copy(AWKWARD / "time-expansion/bat.wav", NAME)
    run_cli("survey", "audioset", NAME, "--out", "out", "--review", 0)
    ((time, start),) = get_rows("events", "time", "start", tag="Beep, bleep")
    assert time[:17] == "2026-06-12 22:00:"
    assert (float(time[17:]), start) == (pytest.approx(0.8, abs=0.06), pytest.approx(8, abs=0.6))
    assert get_rows("recordings", "seconds") == [(1.2,)]
