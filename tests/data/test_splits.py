"""Which segments can be held out, and which classes are trained on without being scored."""

from pathlib import Path

import numpy as np
import pytest
from support import read_clip_table, write_noise

from earmark.tasks.own import Own


def write_clips(*patterns):
    """Write six clips for each pattern, which is formatted with the clip's index."""
    for seed, name in enumerate(pattern.format(index) for pattern in patterns for index in range(6)):
        write_noise(Path("set", f"{name}.wav"), 0.3, seed=seed)


@pytest.mark.parametrize("pattern", ["rec1_00{}", "1-100032-A-{}", "20260601_063000_{}", "yard_part{}"])
def test_cuts_of_the_only_recording_of_a_class_are_never_held_out(pattern, capsys):
    write_clips(f"dog/{pattern}", "owl/{}")
    clips = read_clip_table("set")
    assert {split for name, split in zip(clips.names, clips.splits, strict=True) if "dog" in name} == {"train"}
    assert len(set(clips.splits)) > 2
    assert "cannot be scored: dog." in capsys.readouterr().err


def test_a_source_column_with_one_recording_for_each_class_leaves_nothing_to_score():
    write_clips("dog/{}", "owl/{}", "background/{}")
    rows = [f"{path},{path.parent.name},{path.parent.name}\n" for path in Path("set").glob("[do]*/*")]
    rows += [f"{path},background,{path.stem}\n" for path in Path("set").glob("background/*")]
    Path("labels.csv").write_text("file,label,src_file\n" + "".join(rows))
    dataset = Own.read(Path("labels.csv"))
    assert (dataset.stages, len(dataset.refit)) == ({}, 18)


def test_numbered_clips_that_are_split_across_folds_are_reported(capsys):
    write_clips("dog/bark_{}", "owl/hoot_{}")
    assert set(read_clip_table("set").splits) == set("12345")
    assert "Split across folds, although they share a name: bark (6), hoot (6)" in capsys.readouterr().err


def test_one_recording_with_rare_classes_is_scored_on_the_others():
    write_noise(Path("yard.wav"), 60, 2000)
    tags = ["dog", "door", "dog", "dog", "car", "dog"]
    Path("yard.txt").write_text("".join(f"{10 * n + 4}\t{10 * n + 5}\t{tag}\n" for n, tag in enumerate(tags)))
    stages = Own.read(Path("yard.txt")).stages.values()
    assert [stage.held_out.classes for stage in stages] == [["car", "dog", "door"]] * 2
    assert sum(np.nansum(stage.held_out.targets, 0) for stage in stages).tolist() == [0, 4, 0]


def test_a_mark_is_scored_only_for_the_tags_that_were_reviewed():
    rows = []
    for seed in range(3):
        path = write_noise(Path(f"{seed}.wav"), 9, 2000, seed)
        rows += [f"{path},1,2,dog,right\n", f"{path},3,4,dog,wrong\n", f"{path},5,6,owl,right\n"]
    Path("marks.csv").write_text("file,start,end,tag,mark\n" + "".join(rows))
    targets = Own.read(Path("marks.csv")).stages["fold1"].held_out.targets
    assert np.array_equal(targets, [[1, np.nan], [0, np.nan], [np.nan, 1]], equal_nan=True)
