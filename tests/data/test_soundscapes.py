from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
from support import PAPER, make_tone, read_segment_set, write_noise

from earmark.audio.segments import DecodedAudioCache, Excerpt, read_intervals
from earmark.data.annotations import Event, Segment
from earmark.data.soundscape import Layer, Soundscape, SoundscapeSettings
from earmark.data.soundscape_generator import generate_training_set
from earmark.models.heads import infer_frame_targets

SAMPLE_RATE = 16_000


def find_audible_frames(scene):
    ((samples, _),) = scene.iter_blocks()
    return np.flatnonzero(samples.reshape(20, -1).std(1) > 1e-3).tolist()


def test_a_clip_has_targets_where_it_is_audible_and_has_its_level():
    soundfile.write("a.wav", make_tone(4, SAMPLE_RATE), SAMPLE_RATE)
    segment = Segment("a", Excerpt(Path("a.wav"), 0, 4), tags=("owl",))
    scene = Soundscape((Layer(segment, start=3, level_db=-20, speed=2),), 10, SAMPLE_RATE)
    absent, present = scene.compute_targets(["dog", "owl"], 20)
    assert find_audible_frames(scene) == np.flatnonzero(present[1:] == 1).tolist() == [6, 7, 8, 9]
    assert np.flatnonzero(np.isnan(present[1:])).tolist() == [5, 10]
    assert (present[0], absent.any()) == (1, False)
    assert next(scene.iter_blocks())[0][3 * SAMPLE_RATE : 5 * SAMPLE_RATE].std() == pytest.approx(0.1, rel=0.02)


def test_a_cropped_recording_keeps_its_event_times():
    soundfile.write("a.wav", np.pad(make_tone(1, SAMPLE_RATE), (42 * SAMPLE_RATE, 20 * SAMPLE_RATE)), SAMPLE_RATE)
    whole = Segment("a", Excerpt(Path("a.wav"), 0, 63), events=(Event(42.1, 42.9, "dog"),))
    scene = Soundscape((Layer(whole.crop(40, 50), 0, -20),), 10, SAMPLE_RATE)
    (targets,) = scene.compute_targets(["dog"], 20)
    assert find_audible_frames(scene) == np.flatnonzero(targets[1:] == 1).tolist() == [4, 5]


@pytest.mark.parametrize("suffix", ["wav", "flac", "ogg", "mp3"])
def test_excerpts_are_cut_to_the_sample(suffix):
    path = write_noise(Path(f"a.{suffix}"), 45)
    whole, intervals = Excerpt(path, 0, 45).read_samples(SAMPLE_RATE), [(1, 3), (2, 4), (32, 33), (40.5, 44)]
    cache = DecodedAudioCache({path: intervals})
    for (start, end), (in_one_pass, _) in zip(intervals, read_intervals(path, intervals), strict=True):
        expected = whole[round(start * SAMPLE_RATE) : end * SAMPLE_RATE]
        assert np.array_equal(in_one_pass, expected)
        assert np.array_equal(Excerpt(path, start, end, cache).read_samples(SAMPLE_RATE), expected)
    cache.close()


def test_no_scene_has_audio_from_another_split():
    for seed in range(15):
        write_noise(Path(f"set/{('dog', 'owl', 'background')[seed % 3]}/{seed}.wav"), 1, seed=seed)
    segment_set = read_segment_set("set")
    scenes, used = generate_training_set(segment_set, list("12345"), SoundscapeSettings(fewest=100), PAPER, 20), set()
    for scene, split in zip(scenes.sources, scenes.splits, strict=True):
        used |= {(layer.source.name, split) for layer in scene.layers if isinstance(layer.source, Segment)}
    assert used == {(segment.name, segment.split) for segment in segment_set.segments}


def test_a_long_clip_with_several_tags_is_never_cropped_and_so_has_them_as_targets():
    rows = [f"{write_noise(Path(f'{seed}.wav'), 10, 4000, seed)},dog;owl\n" for seed in range(5)]
    Path("labels.csv").write_text("file,labels\n" + "".join(rows))
    segment_set = read_segment_set("labels.csv")
    scenes = generate_training_set(segment_set, list("12345"), SoundscapeSettings(fewest=50), PAPER, 20)
    has_clip = [any(isinstance(layer.source, Segment) for layer in scene.layers) for scene in scenes.sources]
    assert scenes.targets[:, 0, 0].tolist() == has_clip
    assert sum(has_clip) > 25


def test_a_class_with_no_known_time_is_positive_in_its_more_probable_frames():
    unknown, logits = [np.nan] * 6, torch.tensor([0.0, 9, 1, 5, 4, 0, 3, 2]).expand(1, 3, 8)
    targets = torch.tensor([[[1, 0, *unknown], [1, 1, *unknown], [np.nan, 0, *unknown]]])
    inferred = infer_frame_targets(targets, logits[..., 1:]).nan_to_num(-1)
    assert inferred[0, 0].tolist() == [0, -1, 1, 1, -1, 1, 1]
    assert torch.equal(inferred[0, 1:], targets[0, 1:, 1:].nan_to_num(-1))


def test_cropping_finds_the_events_that_a_linear_search_does():
    generator = np.random.default_rng(0)
    starts = np.sort(generator.uniform(0, 100, 200)) + generator.uniform(0, 1, 200)
    events = tuple(Event(start, start + generator.exponential(2), "dog") for start in starts)
    recording = Segment("a", Excerpt(Path("a.wav"), 0, 120), events=events)
    for start in generator.uniform(0, 115, 50):
        expected = tuple(event for event in events if event.start < start + 3 and event.end > start)
        assert recording.crop(start, start + 3).events == expected


def test_uncertain_time_is_an_unknown_target():
    audio = Excerpt(write_noise(Path("a.wav")), 0, 10)
    recording = Segment("a", audio, events=(Event(1.1, 1.9, "dog"),), uncertain_events=(Event(6.4, 6.6, "dog"),))
    (targets,) = Soundscape((Layer(recording, 0, -20),), 10, SAMPLE_RATE).compute_targets(["dog"], 10)
    assert np.array_equal(targets[1:], [np.nan, 1, np.nan, 0, 0, 0, np.nan, 0, 0, 0], equal_nan=True)


def test_the_settings_give_the_range_of_levels_and_the_fraction_of_distractors():
    for name in ("dog", "owl"):
        write_noise(Path(f"set/train/{name}/a.wav"), 1, seed=len(name) + ord(name[0]))
        write_noise(Path(f"set/validate/{name}/b.wav"), 1, seed=ord(name[1]))
    settings = SoundscapeSettings(fewest=300, snr_db=(7, 9), decoys=0.25)
    soundscapes = generate_training_set(read_segment_set("set"), ["train"], settings, PAPER, 20).sources
    with_background = [
        scene for scene in soundscapes if scene.layers and getattr(scene.layers[0].source, "is_steady", False)
    ]
    foregrounds = [(layer, scene.layers[0]) for scene in with_background for layer in scene.layers[1:]]
    ratios = [layer.level_db - background.level_db for layer, background in foregrounds]
    assert (min(ratios), max(ratios)) == pytest.approx((7, 9), abs=0.1)
    assert np.mean([not isinstance(layer.source, Segment) for layer, _ in foregrounds]) == pytest.approx(0.25, abs=0.07)
