"""Each format's signature, --column, and what must never be guessed."""

import io
import json
import os
import random
from pathlib import Path

import pandas as pd
import pytest
from support import SHARED, needs_shared, read_segment_set, run_cli, try_cli, write_noise

from earmark import EarmarkError, read_labels
from earmark.utils.text import format_csv_line, quote_label

RAVEN = "Selection\tView\tBegin Time (s)\tEnd Time (s)"
DOG_AND_OWL = [("a.wav", 1, 2, "dog"), ("a.wav", 4, 5.5, "owl")]


@pytest.fixture(autouse=True)
def write_recordings():
    for seed, name in enumerate("abc"):
        write_noise(Path(f"{name}.wav"), 20, 2000, seed)


def write_lines(name, *lines):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text("".join(f"{line}\n" for line in lines), "utf-8")
    return name


def write_raven(titles, *rows, name="selections.txt"):
    rows = ["\t".join(map(str, [number, "Spectrogram 1", *row])) for number, row in enumerate(rows, 1)]
    return write_lines(name, "\t".join([RAVEN, *titles]), *rows)


def read_events(*sources, **options):
    return [(Path(file).name, *rest) for file, *rest in read_labels(*sources, **options).values.tolist()]


def list_awkward_sources():
    path = SHARED / "awkward/labels/expected.json"
    return list(json.loads(path.read_text()).items()) if path.exists() else [("", {})]


@needs_shared
@pytest.mark.parametrize(("source", "expected"), list_awkward_sources())
def test_an_awkward_source_gives_its_expected_result(source, expected):
    outcome = try_cli("train", SHARED / "awkward/labels" / source, "--dry-run")
    if outcome.status:
        message = outcome.err.partition("Error:")[2]
        assert expected["or_error_names"] in message
        assert "error_avoids" not in expected or expected["error_avoids"] not in message
        return
    rows = pd.read_csv(io.StringIO(outcome.out))
    if "classes" in expected:
        assert sorted(set(rows.tag)) == expected["classes"]
    else:
        assert [[Path(file).name, *rest] for file, *rest in rows.values.tolist()] == expected["events"]


@needs_shared
@pytest.mark.parametrize(
    ("source", "columns"),
    [
        ("soft-label-column/yard.txt", {"label": 3, "score": 4}),
        ("sonic-visualiser-boxes/yard.csv", {"label": 5}),
        ("sonic-visualiser-regions/yard.txt", {"start": 1, "duration": 3, "label": 4}),
        ("elan-export/yard.txt", {"start": 3, "end": 5, "label": 9}),
    ],
)
def test_column_reads_the_awkward_sources_that_ask_for_it(source, columns):
    events = read_events(SHARED / "awkward/labels" / source, columns=columns)
    assert list(map(list, events)) == dict(list_awkward_sources())[source]["events"]


def test_dry_run_prints_weak_and_strong_labels_and_trains_nothing():
    write_lines("clips.csv", "file,label", "b.wav,dog;=owl", "c.wav,background")
    write_lines("a.txt", "1\t2\tdog")
    outcome = run_cli("train", "clips.csv", "a.txt", "--dry-run")
    assert outcome.out == "file,start,end,tag\na.wav,1.0,2.0,dog\nb.wav,,,'=owl\nb.wav,,,dog\n"
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("lines", "cause", "columns"),
    [
        (["von,bis,art", "1,2,dog", "4,5.5,owl"], "von, bis, art.*--column", ["start=von", "end=2", "label=ART"]),
        (["start,end,species,class", "1,2,dog,x", "4,5.5,owl,x"], "class, species.*--column", ["label=species"]),
        (["1 2 dog 0.9", "4 5.5 owl 0.8", "7 8 owl 0.1"], "column 4.*--column", ["label=3", "score=4"]),
        (["start,end,label,score", "1,2,dog,1", "4,5.5,owl,0.5", "7,8,owl,0.1"], "score=score", ["score=score"]),
        (["start,end,label,score", "1,2,dog,0.2", "4,5.5,owl,0.1"], "--column score= to use", ["score="]),
        (["file,st,et,label", "a.wav,1,2,dog", "a.wav,4,5.5,owl"], "st, et.*--column", ["start=2", "end=3"]),
        (["1 2 dog 500 4000", "4 5.5 owl 300 900"], "column 4.*--column", ["label=3"]),
        (["start,end,sound,faint,far", "1,2,dog,1,0", "4,5.5,owl,0,1"], "sound, faint, far", ["label=sound"]),
        (["start,end,label,label2", "1,2,dog,x", "4,5.5,owl,"], "label, label2", ["label=label"]),
        (["start,end,label,correct", "1,2,dog,yes", "4,5.5,owl,Y", "7,8,owl,no"], "score=correct", ["score=correct"]),
        (["Begin - ss.msec,End - ss.msec,label", "1,2,dog", "4,5.5,owl"], "--column", ["start=1", "end=2"]),
        (["file,from,to,label", "a.wav,1,2,dog", "a.wav,4,5.5,owl"], "from, to", ["start=from", "end=to"]),
    ],
)
def test_an_ambiguous_table_names_its_columns_and_is_read_with_column(lines, cause, columns):
    with pytest.raises(EarmarkError, match=cause):
        read_labels(write_lines("a.csv", *lines))
    assert read_events("a.csv", columns=columns) == DOG_AND_OWL


@pytest.mark.parametrize(
    "lines",
    [
        ["start,end,label,annotation", "1,2,dog,0", "4,5.5,owl,0"],
        ["startms,end time in ms,label", "1000,2000,dog", "4000,5500,owl"],
        ["file,start,end,tag", "a.wav,1,2,['dog']", "a.wav,4,5.5,owl", "a.wav,7,8,[]"],
        ["b.wav", "a.wav\t1\t2\tdog", "a.wav\t4\t5.5\towl"],
        ["start,end,dog,owl", "1,2,1,0", "4,5.5,0,1", "7,8,0,0"],
        ["audio/a.wav\tstreet\t1\t2\tdog", "audio/a.wav\tstreet\t4\t5.5\towl"],
        ["Start (s),End (s),Common name,Confidence", "1,2,dog,0.3", "4,5.5,owl,0.9", "7,8,nocall,1"],
    ],
)
def test_no_class_is_invented_or_merged(lines):
    assert read_events(write_lines("a.csv", *lines)) == DOG_AND_OWL


def test_events_are_of_one_class_only_if_no_column_could_name_it():
    assert read_labels(write_lines("a.csv", "start,end", "1,2")).tag.tolist() == ["event"]
    with pytest.raises(EarmarkError, match=r"class_id.*--column"):
        read_labels(write_lines("a.csv", "start,end,class_id", "1,2,3", "4,5,7"))
    assert read_labels("a.csv", columns={"label": "class_id"}).tag.tolist() == ["3", "7"]
    assert read_labels("a.csv", columns={"label": None}).tag.tolist() == ["event"] * 2


@pytest.mark.parametrize(
    ("lines", "columns", "cause"),
    [
        (["start,end,label", "1,2,dog", "10,1250,dog"], [], r"line 3: end gives 1250 s, but a\.wav lasts 20\.0 s"),
        (["start,end,label", "1,2,dog"], ["label=speceis"], "No column matches --column label=speceis"),
        (["start,end,label", "1,2,dog"], ["class=label"], "not ROLE=COLUMN"),
        (["a,b,label", "1,2,dog"], ["start=a", "end=Frames"], "No column matches --column end=Frames"),
        (["StartFrame,end,label", "1,2,dog"], ["start=StartFrame"], "counts StartFrame in frame"),
        (["file,labels", "a.wav,dog;owl", "b.wav,", "c.wav,[]"], [], r"no label for b\.wav, on line 3\."),
        (["file,label", 'a.wav,"[{""start"": 1, ""labels"": [""dog""]}]"'], [], "line 2.*not a class name"),
        (["start (min),end,label", "0.1,0.2,dog"], ["start=1"], r"counts start \(min\) in min"),
        (["recording,start,end,label", "a,1,2,dog", "b,1,2,dog"], [], "recording. Give --column file"),
        (["file,start,label", "a.wav,3,dog", "b.wav,4,owl"], [], r"may have times \(start\)"),
        (["site,file,start,end,label", "north,a.wav,1,2,dog", "south,a.wav,3,4,dog"], [], "several sites"),
        (["1\t2\t0.93", "3\t4\t0.71"], [], "column 3.*--column"),
        (["1\t2\tdog", "3\t4\t#N/A"], [], "#N/A in place of a label, on line 2"),
        (["clip,animal", "a.wav,dog"], [], "columns are: clip, animal. Give --column file"),
        (["file,start,end,label", "a.wav,1,2,dog", "b.wav,3,4,"], [], r"line 3: label is empty\. Label the event"),
    ],
)
def test_an_error_names_its_true_cause(lines, columns, cause):
    with pytest.raises(EarmarkError, match=cause):
        read_labels(write_lines("a.csv", *lines), columns=columns)


def test_classes_that_differ_only_in_punctuation_get_a_warning(capsys):
    read_labels(write_lines("a.txt", "1\t2\tdog", "3\t4\tdog.", "5\t6\towl"))
    assert "spelt in two ways: dog and dog.." in capsys.readouterr().err


def test_an_end_that_is_far_too_late_but_within_the_recording_gets_a_warning(capsys):
    write_noise(Path("long.wav"), 200, 1000)
    read_labels(write_lines("long.txt", "1\t2\tdog", "3\t4\tdog", "10\t125\tdog"))
    assert "dog from 10 to 125 s in long.wav" in capsys.readouterr().err


@pytest.mark.parametrize("header", ["file,start,end,tag,verdict", "file,start,end,label,mark", "path,begin,end,tag,ok"])
def test_wrong_marks_are_never_positives_under_other_titles(header):
    write_lines("marks.csv", header, "a.wav,1,2,dog,right", "a.wav,7,8,dog,wrong")
    assert read_events("marks.csv") == DOG_AND_OWL[:1]


def test_marks_without_their_verdicts_are_rejected():
    with pytest.raises(EarmarkError, match="no column named mark"):
        read_labels(write_lines("marks.csv", "file,start,end,tag,site,recording,survey", "a.wav,1,2,dog,x,,out"))


def test_unk_time_is_neither_an_event_nor_background():
    write_lines("a.csv", "Audiofilename,Starttime,Endtime,Q", "a.wav,1,2,POS", "a.wav,4,5,NEG", "a.wav,12,14,UNK")
    segment_set = read_segment_set("a.csv")
    assert segment_set.segments[0].find_gaps() == [(0, 1), (2, 12), (14, 20)]
    assert segment_set.split_into_clips().get_unannotated().tolist() == [[False], [True]]


def test_a_raven_selection_across_two_files_is_divided():
    expected = [("a.wav", 19, 20, "dog"), ("b.wav", 0, 1.5, "dog")]
    write_raven(["Begin File", "End File", "File Offset (s)", "Annotation"], (19, 21.5, "a.wav", "b.wav", 19, "dog"))
    assert read_events("selections.txt") == expected
    write_raven(
        ["Begin File", "File Offset (s)", "Annotation"], (19, 21.5, "a.wav", 19, "dog"), (25, 26, "b.wav", 5, "dog")
    )
    assert read_events("selections.txt") == [*expected, ("b.wav", 5, 6, "dog")]


def test_raven_times_that_cannot_be_of_a_sequence_count_from_each_file():
    write_raven(["Begin File", "Annotation"], (1, 2, "a.wav", "dog"), (4, 5, "b.wav", "dog"))
    assert read_events("selections.txt") == [("a.wav", 1, 2, "dog"), ("b.wav", 4, 5, "dog")]


@pytest.mark.parametrize(
    ("titles", "row", "cause"),
    [
        (["File Offset (s)"], (15, 16, 5), "Add the measurement Begin File"),
        (["Begin File"], (15, 16, "b.wav"), "Add the measurement File Offset"),
        (["Begin File", "End File", "File Offset (s)"], (19, 45, "a.wav", "c.wav", 19), "line 2: End Time"),
        (["Begin File", "File Offset (s)"], (1, 2, "other.wav", 1), "names other.wav"),
        (["Bird"], (1, 2, "owl"), "Bird. Give --column label"),
    ],
)
def test_raven_selections_never_pass_to_the_wrong_audio(titles, row, cause):
    write_raven(titles, row, name="a.Table.1.selections.txt")
    for source in ("a.wav", "a.Table.1.selections.txt"):
        with pytest.raises(EarmarkError, match=cause):
            read_labels(source)


@pytest.mark.parametrize("source", ["labels", "labels/north/dawn.txt"])
@pytest.mark.parametrize("has_north_directory", [False, True])
def test_a_label_file_is_not_paired_with_a_recording_of_another_site(source, has_north_directory):
    write_noise(Path("cards/south/dawn.wav"), 5)
    if has_north_directory:
        write_noise(Path("cards/north/dusk.wav"), 5)
    write_lines("labels/north/dawn.txt", "1\t2\tdog")
    write_lines("labels/south/dawn.txt", "3\t4\tdog")
    with pytest.raises(EarmarkError, match="another site's recording"):
        read_labels(source, audio="cards")
    assert read_events("labels/south/dawn.txt", audio="cards") == [("dawn.wav", 3, 4, "dog")]


@pytest.mark.parametrize(
    ("source", "lines", "cause"),
    [
        ("cards/north/events.csv", ["file,start,end,label", "dawn.wav,1,2,dog"], "another site's recording"),
        ("cards/north/dawn.txt", [f"{RAVEN}\tBegin File", "1\tS\t1\t2\tdawn.wav"], "another site's recording"),
        ("labels/east/dawn.txt", ["1\t2\tdog"], "another site's recording"),
        (
            "events.csv",
            ["file,start,end,label", "east/dawn.wav,1,2,dog", "south/dawn.wav,3,4,dog"],
            "east/dawn.wav is missing",
        ),
    ],
)
def test_events_do_not_pass_to_the_only_recording_of_their_name_at_another_site(source, lines, cause):
    write_noise(Path("cards/south/dawn.wav"), 5)
    write_noise(Path("cards/north/dusk.wav"), 5)
    with pytest.raises(EarmarkError, match=cause):
        read_labels(write_lines(source, *lines), audio="cards")


def test_labels_in_a_directory_beside_the_recordings_do_not_make_that_a_class():
    write_noise(Path("project/Recordings/dawn.wav"), 5)
    write_lines("project/Selections/dawn.txt", "1\t2\tdog")
    write_noise(Path("project/Recordings/dusk.wav"), 5, seed=1)
    write_lines("project/Selections/dusk.csv", "start,end,label", "3,4,owl")
    with pytest.raises(EarmarkError, match="Give project/Selections with --audio project/Recordings"):
        read_labels("project")
    assert read_labels("project/Selections", audio="project/Recordings").tag.tolist() == ["dog", "owl"]


def test_events_from_several_sources_for_one_recording_are_combined_with_a_warning(capsys):
    write_noise(Path("cards/dawn.wav"), 5)
    write_lines("first/dawn.txt", "1\t2\tdog")
    write_lines("second/dawn.txt", "3\t4\towl")
    assert read_labels("first", "second", audio="cards").tag.tolist() == ["dog", "owl"]
    assert "several label files, whose events are combined: cards/dawn.wav." in capsys.readouterr().err


def test_a_detector_table_is_not_used_unless_it_is_named():
    write_noise(Path("set/dawn.wav"), 5)
    write_lines("set/all.csv", "File,Start (s),End (s),Common name,Confidence", "dawn.wav,0,3,Wren,0.2")
    with pytest.raises(EarmarkError, match="no label file"):
        read_labels("set")
    write_lines("set/dawn.txt", "1\t2\tdog")
    write_lines("set/dawn.BirdNET.results.txt", "0\t3\tWren\t0.2")
    assert (read_labels("set").tag.tolist(), read_labels("set/all.csv").tag.tolist()) == (["dog"], ["Wren"])


def test_a_one_hot_class_may_be_named_like_a_time():
    write_lines("clips.csv", "file,go,stop,left", "a.wav,1,0,0", "b.wav,0,1,0", "c.wav,0,0,1")
    assert read_labels("clips.csv").tag.tolist() == ["go", "stop", "left"]


def test_a_mark_that_is_both_right_and_wrong_is_not_used():
    rows = ["a.wav,1,2,dog,right", "a.wav,4,5,dog,right", "a.wav,4,5,dog,wrong"]
    assert read_events(write_lines("marks.csv", "file,start,end,tag,mark", *rows)) == DOG_AND_OWL[:1]


@pytest.mark.parametrize(
    ("directories", "classes"),
    [
        ("dog -dog Noise silence", ["background", "dog"]),
        ("dog noise", ["background", "dog"]),
        ("dog nocall other", ["background", "dog"]),
        ("dog owl dog,owl", ["dog", "owl"]),
        ("background dog noise", ["background", "dog", "noise"]),
        ("5dB -5dB", ["-5dB", "5dB"]),
    ],
)
def test_birdnet_negative_directories_are_background(directories, classes):
    for seed, name in enumerate(directories.split()):
        write_noise(Path("set", name, f"{seed}.wav"), 1, seed=seed)
    assert read_segment_set("set").classes == classes


def test_label_files_with_audio_do_not_list_directories_for_each_file(monkeypatch):
    for number in range(30):
        write_noise(Path(f"cards/r{number}.wav"), 3, 1000, number)
        write_lines(f"labels/r{number}.txt", "1\t2\tdog")
    listed, scandir, glob = [], os.scandir, Path.glob
    monkeypatch.setattr("os.scandir", lambda path: listed.append(Path(path).name) or scandir(path))
    monkeypatch.setattr(
        Path, "glob", lambda path, *args, **options: listed.append(path.name) or glob(path, *args, **options)
    )
    assert len(read_labels("labels", audio="cards")) == 30
    assert listed.count("cards") == 1 and listed.count("labels") < 10


CLASS_NAMES = ["dog", "Inside, small room", "a;b", "x|y", "[c]", "犬 é", '"hi" there', '12" pipe', "it's", "=1+1"]
CLASS_NAMES += ["-x", "007", "#1", "start", "a.wav", "\\o"]


def format_raven_row(index, start, end, tag):
    return f"{index}\tSpectrogram 1\t{start}\t{end}\t{quote_label(tag)}"


WRITERS = {
    "a.txt": ([], lambda index, start, end, tag: f"{start:.6f}\t{end:.6f}\t{quote_label(tag)}"),
    "a.Table.1.selections.txt": ([f"{RAVEN}\tAnnotation"], format_raven_row),
    "list.txt": ([], lambda index, start, end, tag: f"a.wav\t{start}\t{end}\t{quote_label(tag)}"),
    "a.ann": ([], lambda index, start, end, tag: f"audio/a.wav\tpark\t{start}\t{end}\t{quote_label(tag)}\tmixture\ta"),
    "dcase.tsv": (
        ["filename\tonset\toffset\tevent_label"],
        lambda index, start, end, tag: f"a.wav\t{start}\t{end}\t{quote_label(tag)}",
    ),
    "events.csv": (
        ["file,start,end,tag,score,level_db"],
        lambda index, *event: format_csv_line(["a.wav", *event, 0.3, -40]),
    ),
    "marks.csv": (["file,start,end,tag,mark"], lambda index, *event: format_csv_line(["a.wav", *event, "right"])),
}


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("seed", range(6))
def test_random_events_are_read_back_from_each_format(name, seed):
    generator, (header, format_row) = random.Random(seed), WRITERS[name]
    starts = generator.sample(range(170), generator.randint(1, 25))
    events = [(start / 10, (start + generator.randint(1, 30)) / 10, generator.choice(CLASS_NAMES)) for start in starts]
    lines = [*header, *(format_row(index, *event) for index, event in enumerate(events, 1)), ""]
    newline, encoding = generator.choice(["\n", "\r\n"]), generator.choice(["utf-8", "utf-8-sig", "utf-16"])
    Path(name).write_text("\n".join(lines), encoding, newline=newline)
    assert read_events(name) == [("a.wav", *event) for event in sorted(events)]
