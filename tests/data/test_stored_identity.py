"""Fingerprints and scenes as release 55e34e7 made them. A stored run continues only while they are unchanged."""

from pathlib import Path

import numpy as np
import pytest
from support import PAPER, write_noise

from earmark.data.soundscape import SoundscapeSettings
from earmark.data.soundscape_generator import EVALUATION_SEED, SoundscapeGenerator, generate_training_set
from earmark.tasks.own import Own
from earmark.utils.files import hash_values

LABELS = "0\t2.25\tdog\n4\t5\tOwl\n9\t9\tdog\n12.5\t14.1234\towl\n16\t17\tbackground\n21\t22\tdog\n28\t30.04\towl\n"
RAVEN = "Selection\tView\tBegin Time (s)\tEnd Time (s)\tBegin File\tFile Offset (s)\tAnnotation\n"


@pytest.fixture(autouse=True)
def write_sources():
    for seed in range(18):
        write_noise(Path(f"clips/{('dog', 'Owl', 'other')[seed % 3]}/rec{seed // 2}_{seed}.wav"), 1.5, 4000, seed)
    for seed in range(3):
        write_noise(Path(f"labelled/{seed}.wav"), 30, 4000, 20 + seed).with_suffix(".txt").write_text(LABELS)
    write_noise(Path("card/new.wav"), 30, 4000, 30)
    rows = [
        f"{path.name},{path.parent.name};wind,{seed % 3}" for seed, path in enumerate(sorted(Path().glob("clips/*/*")))
    ]
    Path("table.csv").write_text("\n".join(["file,labels,fold", *rows, ""]))
    rows = [f"1\tSpectrogram 1\t{30 * row + 3}\t{30 * row + 4.5}\t{row}.wav\t3\tdog\n" for row in range(3)]
    Path("selections.txt").write_text(RAVEN + "".join(rows))
    rows = ["card/new.wav,3,4,dog,wrong", "card/new.wav,9,11.5,owl,right", "card/new.wav,20,21,dog,right"]
    Path("marks.csv").write_text("\n".join(["file,start,end,tag,mark", *rows, ""]))


def hash_scenes(scenes):
    layers = [layer for scene in scenes for layer in scene.layers]
    numbers = [[layer.start, layer.level_db, layer.speed, layer.tilt, layer.seconds] for layer in layers]
    return hash_values(np.round(numbers, 4).tobytes())


@pytest.mark.parametrize(
    ("paths", "fingerprint", "training_hash", "evaluation_hash"),
    [
        ("clips", "636ccf2bf09be14a11680b68", "2d92d1ff968e94f65a8ae777", "11f78bf69417ccf5555c27a5"),
        ("table.csv", "d0b2a4e6c932b81c7cdc77ea", "ed3dd9d033eeab622ac5903b", "dae79c75acafd21590ccd769"),
        ("labelled", "8a0b94d4ef48efb481233b78", "e667cf517f9194ed02a6a2e8", "fbb665ca6e396f8ba660397f"),
        ("labelled/0.txt", "9a331eb9a81a917d723fd0b1", "edc3faeafa99e66b35106111", "a299376bf4a20fa9d16c772e"),
        ("selections.txt", "02e47970e9237f7d79d6f5cf", "56a7ac7f8806923d1ac19856", "2836ba137257ad128965e634"),
        (
            "clips labelled marks.csv",
            "b607d54bf58b51e62ce7dfb6",
            "9cb14a2a6742b749c442b8cf",
            "2b712e325593f22e469a6af6",
        ),
    ],
)
def test_fingerprints_and_scenes_are_those_of_the_release(paths, fingerprint, training_hash, evaluation_hash):
    dataset = Own.read(*map(Path, paths.split()))
    splits = sorted({segment.split for segment in dataset.segment_set.segments})
    scenes = generate_training_set(dataset.segment_set, splits, SoundscapeSettings(fewest=60), PAPER, 20)
    generator = SoundscapeGenerator(dataset.segment_set, splits[0], EVALUATION_SEED, PAPER)
    actual = (
        dataset.task.data.partial_fingerprint,
        hash_values(hash_scenes(scenes.sources), np.nan_to_num(scenes.targets, nan=-1).tobytes()),
        hash_scenes(generator.draw_evaluation_soundscapes()),
    )
    assert actual == (fingerprint, training_hash, evaluation_hash)
