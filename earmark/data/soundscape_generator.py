"""Draws soundscapes from labelled audio: sounds at random times and levels, over a background, among distractors.

A stored run continues only if the same random numbers are drawn in the same order.
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import batched

import numpy as np

from earmark.data.annotations import Segment, SegmentSet, sort_tags
from earmark.data.clips import Clips
from earmark.data.soundscape import Layer, Noise, Soundscape, SoundscapeSettings, trim_silence
from earmark.data.synthesis import NOISE_LOOP_COUNT, NOISE_LOOP_SECONDS
from earmark.models.config import FeatureSettings
from earmark.utils.files import hash_values

TRAINING_SEED, EVALUATION_SEED = "lessons", "trials"  # their hashes seeded the soundscapes of stored runs
MEAN_SECONDS_PER_SOUND = 4
EVALUATION_SOUND_COUNT, EVALUATION_SNR_DB = 3, (10, 25)  # in each soundscape
EVALUATION_EVENT_COUNT, MAX_REPEATS = 300, 8  # over all splits; clips are repeated to balance the classes


def _divide_clip(clip: Segment, max_seconds: float) -> list[Segment]:
    """Return equal segments of about `max_seconds` at most, each with the clip's labels."""
    count = math.ceil(clip.audio.seconds / max_seconds - 0.05) or 1
    bounds = (clip.audio.start + clip.audio.seconds * np.arange(count + 1) / count).tolist()
    return [clip.crop(*bounds[index : index + 2]) for index in range(count)]


def _extract_events(recording: Segment) -> Iterator[Segment]:
    """Yield each event as a clip, in which the classes of overlapping events are unknown."""
    for start, end, tag in recording.events or ():
        clip = recording.crop(start, end)
        other_tags = sort_tags({*clip.tags, *(event.tag for event in clip.uncertain_events)} - {tag})
        yield replace(clip, events=None, uncertain_events=(), tags=(tag,), unknown_tags=other_tags)


class _SegmentPool:
    """Segments from which intervals are drawn uniformly over their total duration."""

    def __init__(self, segments: list[Segment]) -> None:
        self.segments = segments
        durations = np.array([segment.audio.seconds for segment in segments])
        self._cumulative = (durations / durations.sum()).cumsum()

    def __len__(self) -> int:
        return len(self.segments)

    def draw_interval(self, seconds: float, generator: np.random.Generator) -> Segment:
        index = int(self._cumulative.searchsorted(generator.random() * self._cumulative[-1], "right"))
        segment = self.segments[index]
        start = segment.audio.start + round(generator.uniform(0, max(0, segment.audio.seconds - seconds)), 1)
        return segment.crop(start, start + seconds)


class SoundscapeGenerator:
    """Draws from one split only, so that no soundscape mixes training audio with held-out audio."""

    def __init__(self, segment_set: SegmentSet, split: str, seed: str, features: FeatureSettings) -> None:
        self._generator = np.random.default_rng(int(hash_values(split, seed), 16))
        self._seconds, self._sample_rate = features.seconds, features.rate
        segments = segment_set.select_splits([split]).segments
        recordings = [segment for segment in segments if segment.events is not None]
        clips = [segment for segment in segments if segment.events is None]
        events = [clip for recording in recordings for clip in _extract_events(recording)]
        backgrounds = [clip for clip in clips if not clip.tags and not clip.is_review_mark]
        gaps = [item.crop(start, end) for item in recordings for start, end in item.find_gaps() if end - start > 1]
        self._sounds = [clip for clip in clips if clip.tags] + events
        self._false_positives = [clip for clip in clips if not clip.tags and clip.is_review_mark]
        self._recordings, self._gaps = _SegmentPool(recordings), _SegmentPool(gaps)
        self._backgrounds, self._negatives = _SegmentPool(backgrounds), _SegmentPool(gaps + backgrounds)
        self._sound_cycle = self._cycle_sounds()
        self._class_counts = Counter(
            tag for segment in segment_set.segments if not segment.is_review_mark for tag in segment.tags
        )

    @property
    def size(self) -> float:
        """The number of its clips and events, plus its minutes of background between events."""
        gap_seconds = sum(gap.audio.seconds for gap in self._gaps.segments)
        return len(self._sounds) + len(self._false_positives) + len(self._backgrounds) + gap_seconds / 60

    def _choose[T](self, choices: Sequence[T]) -> T:
        return choices[int(self._generator.integers(len(choices)))]

    def _draw_sound(self, clip: Segment, max_seconds: float) -> Segment:
        return trim_silence(self._choose(_divide_clip(clip, max_seconds)), self._sample_rate)

    def _cycle_sounds(self) -> Iterator[Segment]:
        """Yield every sound once in each pass, and those of rare classes up to three times."""
        counts = Counter(sound.tags[0] for sound in self._sounds)
        max_count = max(counts.values())
        repeats = [min(3, round(math.sqrt(max_count / counts[sound.tags[0]]))) for sound in self._sounds]
        while True:
            for index in self._generator.permutation(np.repeat(np.arange(len(repeats)), repeats)):
                yield self._draw_sound(self._sounds[index], self._seconds)

    def _draw_background(self, level_db: float, seconds: float, allows_events: bool) -> list[Layer]:
        variate = self._generator.random()
        if variate < 0.1:
            return []
        noise = Noise(int(self._generator.integers(NOISE_LOOP_COUNT)), NOISE_LOOP_SECONDS, True)
        noise_layer = Layer(noise, -self._generator.uniform(0, NOISE_LOOP_SECONDS), level_db, is_looped=True)
        pools = [pool for pool in (self._recordings if allows_events else self._gaps, self._backgrounds) if pool]
        if variate < 0.35 or not pools:
            return [noise_layer]
        segment = self._choose(pools).draw_interval(seconds, self._generator)
        is_looped = not (segment.events or segment.uncertain_events)
        recorded_layer = Layer(segment, 0, level_db, tilt=self._draw_tilt(), is_looped=is_looped)
        return [recorded_layer, noise_layer._replace(level_db=level_db - self._generator.uniform(5, 50))]

    def _draw_tilt(self) -> float:
        return self._generator.uniform(-0.9, 0.8) if self._generator.random() < 0.5 else 0

    def _draw_distractor(self) -> tuple[Segment | Noise, float]:
        """Return a sound of no class, and its speed. Cuts of background show that an onset alone is no event."""
        generator = self._generator
        seconds, variate = 2 ** generator.uniform(-1.5, 2.3), generator.random()
        if self._false_positives and variate < 0.4:
            return self._choose(_divide_clip(self._choose(self._false_positives), self._seconds)), 1
        if self._backgrounds and variate > 0.7:
            return self._draw_sound(self._choose(self._backgrounds.segments), self._seconds), 1
        if self._negatives and variate > 0.5:
            segment = self._negatives.draw_interval(seconds, generator)
            return replace(segment, events=None), 2 ** generator.uniform(-1, 1)
        return Noise(int(generator.integers(1 << 31)), seconds, False), 1

    def _fit_layer(self, layer: Layer) -> Layer:
        """Return `layer` sped up and moved so that it is not cropped: a clip with several tags has no event times."""
        layer = layer._replace(speed=layer.speed * max(1, layer.seconds / self._seconds))
        return layer._replace(start=self._generator.uniform(0, max(0, self._seconds - layer.seconds)))

    def draw_training_soundscape(self, settings: SoundscapeSettings) -> Soundscape:
        uniform, seconds, layers = self._generator.uniform, self._seconds, []
        background_db = uniform(-60, -35)
        for _ in range(self._generator.poisson(seconds / MEAN_SECONDS_PER_SOUND + 0.5)):
            is_distractor = uniform() < settings.decoys or not self._sounds
            source, speed = self._draw_distractor() if is_distractor else (next(self._sound_cycle), 1)
            speed *= math.exp(uniform(-settings.speed, settings.speed)) if isinstance(source, Segment) else 1
            layer = Layer(source, 0, background_db + uniform(*settings.snr_db), speed, self._draw_tilt())
            if isinstance(source, Segment) and len(source.tags) > 1:
                layers.append(self._fit_layer(layer))
                if layer.seconds > seconds / 2:
                    break  # it is a mixture already
            elif isinstance(source, Segment) and layer.seconds > 3 and uniform() < 0.1:  # a continuous sound
                layers.append(layer._replace(start=-uniform(0, layer.seconds), is_looped=True))
            else:
                layers.append(layer._replace(start=uniform(-layer.seconds / 2, seconds - min(layer.seconds / 2, 1))))
        cutoff_hz = self._choose([3800, 7600, 7600, 10_500]) if uniform() < 0.25 else None
        background = self._draw_background(background_db, seconds, allows_events=True)
        return Soundscape((*background, *layers), seconds, self._sample_rate, cutoff_hz)

    def _draw_repeat_count(self, clip: Segment) -> int:
        expected = EVALUATION_EVENT_COUNT / len(self._class_counts) / self._class_counts[clip.tags[0]]
        return min(max(int(expected + self._generator.random()), 1), MAX_REPEATS)

    def draw_evaluation_soundscapes(self) -> list[Soundscape]:
        """Return soundscapes with each clip unaltered, clearly audible and without overlap, among distractors."""
        clips = [clip for clip in self._sounds if not clip.is_review_mark]
        counts = list(zip(clips, map(self._draw_repeat_count, clips), strict=True))
        sounds = [self._draw_sound(clip, 10) for index in range(MAX_REPEATS) for clip, count in counts if index < count]
        uniform, soundscapes = self._generator.uniform, []
        for batch in batched(sounds, EVALUATION_SOUND_COUNT, strict=False):
            background_db, start, layers = uniform(-60, -40), uniform(1, 4), []
            for source, speed in [*((sound, 1.0) for sound in batch), self._draw_distractor()]:
                layers.append(Layer(source, start, background_db + uniform(*EVALUATION_SNR_DB), speed))
                start += layers[-1].seconds + uniform(2, 4)
            background = self._draw_background(background_db, start, allows_events=False)
            soundscapes.append(Soundscape((*background, *layers), start, self._sample_rate))
        return soundscapes


def generate_training_set(
    segment_set: SegmentSet,
    splits: list[str],
    settings: SoundscapeSettings,
    features: FeatureSettings,
    frame_count: int,
) -> Clips:
    """Return each split's soundscapes. They do not depend on the run's seed, so that runs share their features."""
    generators = {split: SoundscapeGenerator(segment_set, split, TRAINING_SEED, features) for split in splits}
    total_size = sum(generator.size for generator in generators.values())
    ratio = settings.count_soundscapes(math.ceil(total_size)) / total_size
    row_splits = [split for split in splits for _ in range(math.ceil(ratio * generators[split].size))]
    soundscapes = [generators[split].draw_training_soundscape(settings) for split in row_splits]
    targets = np.stack([soundscape.compute_targets(segment_set.classes, frame_count) for soundscape in soundscapes])
    names = [f"scene {index}" for index in range(len(soundscapes))]
    return Clips(names, soundscapes, row_splits, targets, segment_set.classes, multilabel=True)
