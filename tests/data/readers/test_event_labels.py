"""Strong labels, review marks from a survey, and the grouping of segments into folds."""

from pathlib import Path

import pytest
from support import read_clip_table, read_segment_set, write_noise

from earmark import EarmarkError, read_labels

EVENTS = [(1.5, 2.25, "dog"), (4, 5, "owl"), (62.5, 64, "dog"), (70, 71.5, "owl")]
RAVEN = "Selection\tView\tChannel\tBegin Time (s)\tEnd Time (s)\tLow Freq (Hz)\tHigh Freq (Hz)\tAnnotation\n"


def format_lines(pattern, header=""):
    return header + "".join(pattern(start, end, label) + "\n" for start, end, label in EVENTS)


def format_clock(seconds):
    return f"{int(seconds // 60)}:{seconds % 60:05.2f}"


FORMATS = {
    "yard.txt": format_lines(lambda a, b, label: f"{a:.6f}\t{b:.6f}\t{label}\n\\\t300.0\t4000.0"),
    "yard_labels.txt": format_lines(lambda a, b, label: f"{a}\t{b}\t{label}\r".replace(".", ",")),
    "yard.lab": format_lines(lambda a, b, label: f"{a} {b} {label}"),
    "yard.Table.1.selections.txt": format_lines(
        lambda a, b, label: "\n".join(f"1\t{view} 1\t1\t{a}\t{b}\t0\t900\t{label}" for view in ("Wave", "Spectrogram")),
        RAVEN,
    ),
    "dcase.tsv": format_lines(
        lambda a, b, label: f"yard.wav\t{a}\t{b}\t{label}", "filename\tonset\toffset\tevent_label\n"
    ),
    "list.txt": format_lines(lambda a, b, label: f"yard.wav\t{a}\t{b}\t{label}"),
    "clock.csv": format_lines(
        lambda a, b, label: f"yard;{format_clock(a)};{format_clock(b)};{label}", "File;Start;End;Label\n"
    ),
    "ms.csv": format_lines(
        lambda a, b, label: f"yard.wav,{1000 * a},{1000 * b},{label}", "file,start_ms,end_ms,label\n"
    ),
    "librosa.csv": format_lines(lambda a, b, label: f"yard.wav,{a},{b - a},{label}", "file,offset,duration,label\n"),
    "praat.csv": format_lines(lambda a, b, label: f"{a},{b},{label}", "xmin,xmax,label\n"),
}


def write_labels(name, text, recording="yard.wav", seed=0):
    write_noise(Path("set", recording), 80, 4000, seed)
    Path("set", name).write_text(text, newline="")
    return Path("set", name)


def read_events(*sources):
    return list(read_labels(*sources).drop(columns="file").itertuples(index=False, name=None))


@pytest.mark.parametrize("name", FORMATS)
def test_every_format_gives_the_same_events(name):
    assert read_events(write_labels(name, FORMATS[name])) == EVENTS


def test_labels_are_found_beside_their_recordings_and_repeats_count_once(capsys):
    for name in ("yard.txt", "yard.Table.1.selections.txt"):
        write_labels(name, FORMATS[name])
    write_labels("quiet.txt", "", "quiet.wav", 1)
    write_noise(Path("set/unlabelled.wav"), 5)
    assert read_events("set") == read_events("set/yard.wav") == EVENTS
    assert "no labels (an empty label file means no events): unlabelled.wav" in capsys.readouterr().err
    clips = read_clip_table("set")
    assert sum(name.startswith("quiet") for name in clips.names) == 8
    assert not clips.targets[[name.startswith("quiet") for name in clips.names]].any()


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("1\t2\tdog\n3\tdog\n", "line 2: column 2 is dog, not a time"),
        ("1\t2\tdog\n5\t3\tdog\n", "line 2.*a time after the start"),
        ("1\t2\tdog\n3\t4\t\n", "line 2.*is empty"),
        ("1000\t2000\tdog\n3000\t4000\tdog\n", "line 1: column 1 gives 1000 s, but .* lasts 80.0 s"),
        ("start,end,bird\n1,2,owl\n3,4,owl\n", "other columns are: bird. Give --column label="),
    ],
)
def test_invalid_event_labels_raise_with_their_cause(text, cause):
    with pytest.raises(EarmarkError, match=cause):
        read_events(write_labels("yard.txt", text))


def test_a_wrong_mark_annotates_only_its_own_tag_and_interval():
    labels = write_labels("yard.txt", FORMATS["yard.txt"])
    rows = ["file,start,end,tag,mark", "new.wav,3,4,dog,wrong", "new.wav,9,11,dog,wrong", "new.wav,9,11,owl,right"]
    marks = write_labels("marks.csv", "\n".join(rows) + "\n", "new.wav", 1)
    segments = [segment for segment in read_segment_set(labels, marks).segments if segment.is_review_mark]
    assert [(mark.audio.start, mark.audio.end, mark.tags, mark.unknown_tags) for mark in segments] == [
        (3, 4, (), ("owl",)),
        (9, 11, ("owl",), ()),
    ]


def test_a_labelled_recording_is_in_one_fold():
    for index in range(3):
        write_labels(f"{index}.txt", FORMATS["yard.txt"], f"{index}.wav", index)
    clips = read_clip_table("set")
    assignments = {(name[0], split) for name, split in zip(clips.names, clips.splits, strict=True)}
    assert len(set(clips.splits)) == len(assignments) == 3


@pytest.mark.parametrize("pattern", ["rec{0}_00{1}", "2026060{0}_063000_{1}", "9{0}-3-0-{1}", "site{0} ({1})"])
def test_cuts_of_one_recording_are_in_one_fold_and_are_reported(pattern, capsys):
    recordings = {}
    for seed in range(24):
        name = f"{'ab'[seed // 12]}/{pattern.format(1 + seed // 3, seed % 3)}.wav"
        write_noise(Path("set", name), 0.3, seed=seed)
        recordings[name] = seed // 3
    clips = read_clip_table("set")
    assert len({(recordings[name], split) for name, split in zip(clips.names, clips.splits, strict=True)}) == 8
    assert "24 clips in 8 groups" in capsys.readouterr().err


def test_clips_that_are_only_numbered_are_not_taken_for_cuts():
    for seed in range(10):
        kind = ("dog", "owl")[seed % 2]
        write_noise(Path(f"set/{kind}/{kind}_{seed}.wav"), 0.3, seed=seed)
    assert sorted(read_clip_table("set").splits) == sorted("12345" * 2)


def test_raven_file_offsets_are_used_and_its_tags_column_is_ignored():
    header = "Begin Time (s)\tEnd Time (s)\tBegin Path\tBegin File\tFile Offset (s)\tTags\tAnnotation\n"
    text = format_lines(lambda a, b, label: f"{a + 600}\t{b + 600}\tD:/r01.wav\tr01.wav\t{a}\tfaint\t{label}", header)
    assert read_events(write_labels("r01.selections.txt", text, "r01.wav")) == read_events("set") == EVENTS


def test_a_detectors_output_beside_a_recording_is_not_taken_for_labels():
    write_labels("yard.txt", FORMATS["yard.txt"])
    write_labels(
        "yard.BirdNET.selection.table.txt", "Begin Time (s)\tEnd Time (s)\tSpecies\tConfidence\n9\t12\tWren\t0.1\n"
    )
    assert read_events("set") == EVENTS


def test_an_invalid_first_line_does_not_hide_a_label_file():
    write_labels("yard.txt", "-1\t2\tdog\n" + FORMATS["yard.txt"])
    with pytest.raises(EarmarkError, match=r"yard\.txt, line 1: column 1 is -1"):
        read_events("set")


def test_directories_of_labelled_recordings_may_be_splits_and_are_never_classes():
    for seed, name in enumerate(["train/a", "train/b", "test/a"]):
        write_labels(f"{name}.txt", FORMATS["yard.txt"], f"{name}{seed}.wav", seed).rename(f"set/{name}{seed}.txt")
    clips = read_clip_table("set")
    assert {name.split("/")[0] for name in clips.select_splits(["validate"]).names} == {"test"}
    for seed in range(3, 7):
        write_noise(Path(f"set/test/{seed}.wav"), 1, seed=seed)
    with pytest.raises(EarmarkError, match="may be classes, and also events labelled dog, owl"):
        read_clip_table("set")


def test_a_directory_of_exported_labels_finds_recordings_that_share_a_name():
    for seed, (card, text) in enumerate({"A": FORMATS["yard.txt"], "B": ""}.items()):
        write_noise(Path(f"cards/{card}/dawn.wav"), 80, 4000, seed)
        Path(f"audacity/{card}").mkdir(parents=True)
        Path(f"audacity/{card}/dawn.txt").write_text(text)
    assert read_labels("audacity", audio="cards").file.tolist() == ["cards/A/dawn.wav"] * 4
    segments = read_segment_set("audacity", audio="cards").segments
    assert Path("cards/B/dawn.wav") in {segment.audio.path for segment in segments}


def test_marks_stay_with_their_recording_and_never_pass_to_a_file_of_the_same_name(tmp_path):
    labels = write_labels("yard.txt", FORMATS["yard.txt"])
    marked = [write_noise(tmp_path / f"card/000{seed}.wav", 30, 4000, seed) for seed in (1, 2)]
    rows = [f"{path},{start},{start + 1},dog,right\n" for path in (*marked, "set/yard.wav") for start in (1, 9, 20)]
    (marks := Path("marks.csv")).write_text("file,start,end,tag,mark\n" + "".join(rows))
    segments = read_segment_set(labels, marks).segments
    assignments = {(segment.audio.path.name, segment.split) for segment in segments if segment.is_review_mark}
    assert sorted(name for name, _ in assignments) == ["0001.wav", "0002.wav"]
    marked[0].rename("set/0001.wav")
    with pytest.raises(EarmarkError, match=r"0001\.wav, which is missing"):
        read_labels(labels, marks)
