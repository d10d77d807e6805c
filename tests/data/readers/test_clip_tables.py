"""Label tables and class directories, as public data sets and people lay them out."""

import json
import shutil
from collections import Counter
from pathlib import Path

import pytest
from support import SHARED, TINY_TASK5, needs_shared, read_clip_table, run_cli, run_cli_expecting_error, write_noise

from earmark import EarmarkError, read_labels
from earmark.data.audio_index import AudioIndex
from earmark.data.readers.cells import split_cells

TAGS = ["dog", "rain"] * 4
EXPECTED_COUNTS = {"dog": 4, "rain": 4}


def write_data_set(table, header, row, clip="clips/{n}.wav", tags=TAGS):
    """Write a clip and a row for each tag, and return the table's path. Patterns take n, tag, fold and split."""
    lines = [header]
    for n, tag in enumerate(tags):
        fields = {"n": n, "tag": tag, "fold": n // 4 + 1, "split": "train" if n < 6 else "val"}
        write_noise(Path("set", clip.format(**fields)), 0.3, seed=n)
        lines.append(row.format(**fields))
    path = Path("set", table)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n".join(lines) + "\n", "utf-8")
    return path


def count_clips(source, audio=None):
    clips = read_clip_table(Path(source), audio)
    return dict(zip(clips.classes, clips.targets.sum(0).tolist(), strict=True))


PUBLIC_LAYOUTS = {
    "ESC-50": (
        "meta/esc50.csv",
        "filename,fold,target,category,esc10,src_file,take",
        "{fold}-{n}-A.wav,{fold},{n},{tag},True,{n},A",
        "audio/{fold}-{n}-A.wav",
    ),
    "UrbanSound8K": (
        "metadata/UrbanSound8K.csv",
        "slice_file_name,fsID,start,end,salience,fold,classID,class",
        "{n}-3.wav,{n},58.5,62.5,1,{fold},3,{tag}",
        "audio/fold{fold}/{n}-3.wav",
    ),
    "FSD50K": (
        "FSD50K.ground_truth/dev.csv",
        "fname,labels,mids,split",
        '6{n},{tag},"/m/02sgy,/m/0342h",{split}',
        "FSD50K.dev_audio/6{n}.wav",
    ),
    "DESED": (
        "metadata/train/weak.tsv",
        "filename\tevent_labels",
        "Y{n}_1.0.wav\t{tag}",
        "audio/train/weak/Y{n}_1.0.wav",
    ),
    "TAU": (
        "meta.csv",
        "filename\tscene_label\tidentifier\tsource_label",
        "audio/{tag}-{n}-a.wav\t{tag}\tlisbon-{fold}\ta",
        "audio/{tag}-{n}-a.wav",
    ),
    "BirdCLEF": (
        "train_metadata.csv",
        "primary_label,secondary_labels,type,time,common_name,filename",
        "{tag},[],\"['call', 'song']\",08:00,Some Bird,{tag}/XC{n}.ogg",
        "train_audio/{tag}/XC{n}.ogg",
    ),
}
PATH_STYLES = {
    "another machine": ("a.csv", "file,label", "/mnt/field/clips/{tag}/{n}.wav,{tag}", "clips/{tag}/{n}.wav"),
    "Windows": ("meta/a.csv", "file,label", "D:\\Survey\\CLIPS\\{n}.WAV,{tag}"),
    "name and path": ("meta/a.csv", "filename,path,label", "a.wav,../{n}/a.wav,{tag}", "{n}/a.wav"),
    "whole-clip times": ("a.csv", "file,start,end,label", "{n}.wav,30,30.3,{tag}"),
}


@pytest.mark.parametrize("name", PUBLIC_LAYOUTS)
def test_a_public_layout_is_read_from_its_table_or_its_directory(name):
    table = write_data_set(*PUBLIC_LAYOUTS[name])
    assert count_clips(table) == count_clips("set") == EXPECTED_COUNTS


@pytest.mark.parametrize("name", PATH_STYLES)
def test_paths_are_found_however_they_are_written(name):
    assert count_clips(write_data_set(*PATH_STYLES[name])) == EXPECTED_COUNTS


def test_a_location_of_the_tau_scenes_is_in_one_fold():
    assert read_clip_table(write_data_set(*PUBLIC_LAYOUTS["TAU"])).select_splits(["1"]).names in (
        ["audio/dog-0-a.wav", "audio/dog-2-a.wav", "audio/rain-1-a.wav", "audio/rain-3-a.wav"],
        ["audio/dog-4-a.wav", "audio/dog-6-a.wav", "audio/rain-5-a.wav", "audio/rain-7-a.wav"],
    )


def test_audio_in_another_directory_needs_the_option_and_classes_are_logged():
    table = write_data_set("a/b/labels.csv", "file,label", "{n}.wav,{tag}", tags=[*TAGS, "owl"])
    assert "--audio" in run_cli_expecting_error("train", table)
    output = run_cli("train", table, "--audio", "set/clips", *TINY_TASK5).err.partition("Data:")[0]
    assert all(line in output for line in ("- dog: 4", "- rain: 4", "- owl: 1", "cannot be scored: owl."))


def test_many_classes_of_one_clip_stay_in_training():
    clips = read_clip_table(write_data_set("a.csv", "file,label", "{n}.wav,{tag}", tags=[*TAGS * 2, *"abcdefghij"]))
    is_held_out = clips.select_splits(set(clips.splits) - {"train"}).targets.any(0)
    assert [name for name, is_present in zip(clips.classes, is_held_out, strict=True) if is_present] == ["dog", "rain"]


def test_a_missing_clip_is_never_replaced_by_a_file_of_the_same_name():
    table = write_data_set("a.csv", "file,label", "/mnt/{tag}/{n}.wav,{tag}", "{tag}/{n}.wav")
    Path("set/dog/0.wav").rename("set/rain/0.wav")
    assert "/mnt/dog/0.wav is missing" in run_cli_expecting_error("train", table)


def test_clips_that_share_a_name_are_located_in_linear_time(tmp_path, monkeypatch):
    for index in range(300):
        (tmp_path / str(index)).mkdir()
        (tmp_path / f"{index}/a.wav").touch()
    audio_index, calls = AudioIndex(tmp_path), []
    monkeypatch.setattr("unicodedata.normalize", lambda form, text: calls.append(text) or text)
    assert audio_index.locate([f"C:/x/{index}/a" for index in range(300)])["C:/x/7/a"] == tmp_path / "7/a.wav"
    assert len(calls) < 5 * 300


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["dog ", " dog", "big\u00a0 dog"], [{"dog"}, {"dog"}, {"big dog"}]),
        (["2", "2,0", "1,00"], [{"2"}, {"2"}, {"1"}]),
        (["2,0", "2,1", "1.200000e+01", "1e3"], [{"0", "2"}, {"1", "2"}, {"12"}, {"1e3"}]),
        (["1", "1.0", "007", "1.10"], [{"1"}, {"1"}, {"007"}, {"1.10"}]),
        (["['a', \"b's\"]", '["a", "\\u00e9"]', "['a' 'b']"], [{"a", "b's"}, {"a", "é"}, {"a", "b"}]),
        (["[]", "[1, 2.0]", "[a, b]", "['a, b']", "{'a', 'b'}"], [set(), {"1", "2"}, {"a", "b"}, {"a, b"}, {"a", "b"}]),
        (
            ["Chicken, rooster", "dog", "dog, Chicken, rooster"],
            [{"Chicken, rooster"}, {"dog"}, {"dog", "Chicken, rooster"}],
        ),
        (["dog, rain", "dog", "Bark,Animal"], [{"dog", "rain"}, {"dog"}, {"Bark", "Animal"}]),
        (["[1 2]"], [{"1", "2"}]),
        (["a, b; c", "a"], [{"a, b", "c"}, {"a"}]),
    ],
)
def test_label_cells_are_split_and_normalized(cells, expected):
    assert split_cells(cells, ["clips"] * len(cells)) == expected


def test_a_directory_name_is_one_class():
    table = write_data_set("a.csv", "file,label", '{n}.wav,"{tag}"', "{tag}/{n}.wav", ["dog,rain", "dog"] * 4)
    assert count_clips(table) == {"dog": 4, "dog,rain": 4}
    table.unlink()
    assert count_clips("set") == {"dog": 4, "dog,rain": 4}


@pytest.mark.parametrize("flags", [("1,0", "0,1"), ("1.0,0.0", "0.0,1.0"), ("TRUE,FALSE", "FALSE,TRUE"), ("x,", ",x")])
def test_one_hot_columns_are_read_as_classes(flags):
    table = write_data_set("a.csv", "file,dog,rain,site,gain", "{n}.wav,{tag},park,1", tags=flags * 4)
    assert count_clips(table) == EXPECTED_COUNTS
    assert not read_clip_table(table).multilabel


@pytest.mark.parametrize(
    ("header", "tags", "cause"),
    [
        ("file,label", [*TAGS, "#N/A", "dog", "#N/A"], "#N/A in place of a label, on line 10, 12"),
        ("file,label", [*TAGS, "nan"], "line 10"),
        ("file,label", [*TAGS, '""""'], "line 10"),
        ("file,dog,rain", ["1,0", "0,1", "1,0", "0,11"], "line 5.*rain is 11"),
        ("file,StartFrame,EndFrame,label", ["0,1,dog", "1,2,rain"] * 4, "StartFrame, EndFrame.*--column"),
        ("file,onset,level,label", ["0,0.1,dog", "0.1,0.1,rain"] * 4, "no known start and end"),
        ("file,dog,rain", ["1,0", "0,1", "1,0", "0"], "line 5.*rain is empty"),
        ("file,dog,rain,wind", ["1,0,0.3", "0,1,0.8"] * 2, "wind is 0.3"),
    ],
)
def test_invalid_clip_labels_are_rejected(header, tags, cause):
    with pytest.raises(EarmarkError, match=cause):
        read_clip_table(write_data_set("a.csv", header, "{n}.wav,{tag}", tags=tags))


def test_a_truncated_last_label_is_rejected():
    table = write_data_set("a.csv", "file,label", "{n}.wav,{tag}")
    content = table.read_bytes()
    table.write_bytes(content[:-1])
    assert count_clips(table) == EXPECTED_COUNTS
    table.write_bytes(content[:-2])
    assert "'rai', which may be 'rain'" in run_cli_expecting_error("train", table)


def test_a_directory_beside_the_splits_is_reported_and_skipped(capsys):
    write_data_set("a.txt", "", "", "{split}/{tag}/{n}.wav")
    write_noise(Path("set/unsorted/a.wav"), 1)
    assert count_clips("set") == EXPECTED_COUNTS
    assert "unsorted" in capsys.readouterr().err
    shutil.rmtree("set/val")
    assert "Give train/ itself" in run_cli_expecting_error("train", "set")


def test_train_may_be_a_class_name():
    write_data_set("a.txt", "", "", "{tag}/{n}.wav", ["train", "dog"] * 4)
    assert count_clips("set") == {"dog": 4, "train": 4}


def test_one_file_under_two_classes_is_reported():
    write_data_set("a.txt", "", "", "{tag}/{n}.wav")
    shutil.copy("set/dog/0.wav", "set/rain/copy.wav")
    assert "dog/0.wav and rain/copy.wav" in run_cli_expecting_error("train", "set")


@needs_shared
def test_every_awkward_table_gives_its_expected_result():
    causes = {"ditto-marks": "line 4", "not-available": "line 2, 8", "cut-off": "'roos'"}
    for name, expected in json.loads((SHARED / "awkward/expected.json").read_text()).items():
        path = SHARED / "awkward" / name
        if name.startswith("timed"):
            assert Counter(read_labels(path).tag) == expected, name
        elif isinstance(expected, dict):
            assert count_clips(path) == expected, name
        else:
            assert causes[path.stem] in run_cli_expecting_error("train", path)


def test_several_times_in_one_recording_are_events_and_one_is_not():
    table = write_data_set("a.csv", "file,time,label", "{n}.wav,08:0{n},{tag}")
    assert count_clips(table) == EXPECTED_COUNTS
    table.write_text(table.read_text() + "0.wav,08:30,rain\n")
    assert "may have times (time)" in run_cli_expecting_error("train", table)


@pytest.mark.parametrize(("pattern", "splits"), [("fold{fold}", {"1", "2"}), ("{split}_Set", {"train", "validate"})])
def test_fold_and_split_directories_are_not_classes(pattern, splits):
    write_data_set("a.txt", "", "", pattern + "/{tag}/{n}.wav")
    clips = read_clip_table(Path("set"))
    assert (clips.classes, set(clips.splits)) == (["dog", "rain"], splits)


def test_a_stray_table_does_not_replace_class_directories(capsys):
    write_data_set("todo.csv", "file,tag", "{n}.wav,noisy{fold}", "{tag}/{n}.wav")
    assert count_clips("set") == EXPECTED_COUNTS
    assert "To use the labels in set/todo.csv" in capsys.readouterr().err
    write_noise(Path("set/loose.wav"), 1)
    assert "loose.wav is in no class directory" in run_cli_expecting_error("train", "set")


def test_clips_without_a_row_are_reported(capsys):
    table = write_data_set("meta/a.csv", "file,label", "{n}.wav,{tag}")
    shutil.copy("set/clips/0.wav", "set/meta")
    write_noise(Path("set/clips/new.wav"), 1)
    assert count_clips(table) == EXPECTED_COUNTS
    assert "no row for them: new.wav" in capsys.readouterr().err
