"""Computes features in parallel, stores one file per recording and feature extractor, and reads them in batches."""

from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from functools import partial
from itertools import batched
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from earmark.audio.io import AudioSource
from earmark.audio.windows import iter_windows
from earmark.data.cache_entries import evict_entries, get_entry_paths, get_entry_size
from earmark.data.clips import reject_damaged_clips
from earmark.models.features import FeatureExtractor
from earmark.models.runtime import open_thread_pool, use_float32_inference
from earmark.utils.errors import EarmarkError
from earmark.utils.files import get_home_directory, write_atomically
from earmark.utils.logging import create_progress_bar

MAX_FILL_ATTEMPTS = 5

Preprocessed = list[Tensor]  # the output of `FeatureExtractor.preprocess`
EntryWriter = Generator[Preprocessed, Tensor | None]


class FeatureStore:
    """The cached features of clips, one row per window. Clip `i` has `window_counts[i]` rows from `first_rows[i]`."""

    def __init__(self, sources: Sequence[AudioSource], extractor: FeatureExtractor) -> None:
        self.shape, self._window_bytes = extractor.shape, _get_window_bytes(extractor)
        self._sources, self._extractor = sources, extractor
        self._fill_cache()
        self.first_rows = np.cumsum(self.window_counts) - self.window_counts
        self.clip_indexes = np.repeat(np.arange(len(sources)), self.window_counts)

    def _fill_cache(self) -> None:
        self._entries = get_entry_paths(self._sources, self._extractor.key)
        self.window_counts = _count_windows(self._entries, self._extractor)
        for attempt in range(MAX_FILL_ATTEMPTS):
            if self.window_counts.all():
                return
            # Eviction removes partial files, so two processes that evicted on every attempt would undo each other.
            reject_damaged_clips(fill_cache(self._sources, self._extractor, should_evict=attempt == 0))
            self.window_counts = _count_windows(self._entries, self._extractor)
        cause = f"The features in {get_home_directory('cache')} are repeatedly deleted."
        raise EarmarkError(f"{cause} Stop the process that deletes them, and run this again.")

    def __len__(self) -> int:
        return len(self.clip_indexes)

    @property
    def nbytes(self) -> int:
        return len(self) * self._window_bytes

    def read(self, rows: Sequence[int] | NDArray[np.int64]) -> Tensor:
        """Return [rows, frames, n_mels]. An entry that was deleted from the cache meanwhile is computed again."""
        try:
            return self._read_rows(rows)
        except FileNotFoundError:
            self._fill_cache()
            return self._read_rows(rows)

    def _read_rows(self, rows: Sequence[int] | NDArray[np.int64]) -> Tensor:
        batch = np.empty((len(rows), *self.shape), np.float32)
        for slot, row in zip(batch, rows, strict=True):
            clip_index = self.clip_indexes[row]
            offset = int(row - self.first_rows[clip_index]) * self._window_bytes
            with open(self._entries[clip_index], "rb", buffering=0) as entry:
                entry.seek(offset)
                if entry.readinto(slot) < slot.nbytes:
                    raise FileNotFoundError(entry.name)  # truncated, which `_fill_cache` treats as missing
        return torch.from_numpy(batch)

    def compute_statistics(self, device: torch.device | str = "cpu") -> tuple[Tensor, Tensor]:
        """Return each band's mean and standard deviation."""
        sums = torch.zeros(2, self.shape[1], dtype=torch.float64, device=device)
        for start in range(0, len(self), 8):
            frames = self.read(range(start, min(start + 8, len(self)))).flatten(0, 1).to(device).double()
            sums += torch.stack([frames.sum(0), frames.square().sum(0)])
        mean, mean_square = sums / (len(self) * self.shape[0])
        return mean.float(), (mean_square - mean.square()).clamp(min=0).sqrt().float()


def _get_window_bytes(extractor: FeatureExtractor) -> int:
    return 4 * extractor.shape[0] * extractor.shape[1]


def _count_windows(entries: list[str], extractor: FeatureExtractor) -> NDArray[np.int64]:
    """Return the number of windows in each entry, which is 0 if it is missing or truncated."""
    sizes = np.fromiter(map(get_entry_size, entries), np.int64)
    counts, remainders = np.divmod(sizes, _get_window_bytes(extractor))
    return np.where(remainders, 0, counts)


def fill_cache(sources: Sequence[AudioSource], extractor: FeatureExtractor, should_evict: bool = True) -> list[str]:
    """Compute the missing entries, and return the error message of each recording that could not be read."""
    entries = get_entry_paths(sources, extractor.key)
    counts = _count_windows(entries, extractor)
    missing = {entry: source for entry, source, count in zip(entries, sources, counts, strict=True) if not count}
    if not missing:
        return []
    if should_evict:
        evict_entries(len(missing) * _get_window_bytes(extractor))
    return compute_entries(missing, extractor)


def _write_entry(entry: str, source: AudioSource, extractor: FeatureExtractor, errors: dict[str, str]) -> EntryWriter:
    """Yield each preprocessed window of `source`, and write the features that are sent back."""
    try:
        with write_atomically(Path(entry), durable=False) as scratch, scratch.open("wb") as file:
            for window in iter_windows(source, extractor.settings):
                features = yield extractor.preprocess(torch.from_numpy(window.samples)[None])
                assert features is not None
                file.write(features.contiguous().numpy().data)
    except EarmarkError as error:
        errors[entry] = str(error)
    except FileNotFoundError:
        pass  # the cache was deleted meanwhile, and the store will request the entry again


def _advance_writer(writer: EntryWriter, features: Tensor | None) -> Preprocessed | None:
    try:
        return writer.send(features)
    except StopIteration:
        return None


def _write_batched(
    extractor: FeatureExtractor, map_writers: Callable[..., Iterable[Preprocessed | None]], writers: list[EntryWriter]
) -> int:
    """Run `writers` to completion, with one window from each per batch, and return the number of writers."""
    writer_count, pending = len(writers), list(map_writers(_advance_writer, writers, [None] * len(writers)))
    while batch := [window for window in pending if window]:
        writers = [writer for writer, window in zip(writers, pending, strict=True) if window]
        # Pad to a fixed batch size: another size rounds differently, and cuDNN takes seconds to plan for it.
        batch += batch[:1] * (extractor.batch_size - len(batch))
        with torch.inference_mode():
            features = extractor.encode_batch([torch.cat(rows) for rows in zip(*batch, strict=True)])
        pending = list(map_writers(_advance_writer, writers, features))
    return writer_count


def compute_entries(sources: Mapping[str, AudioSource], extractor: FeatureExtractor) -> list[str]:
    """Write the cache entry of each source, and return the error message of each that could not be read."""
    errors: dict[str, str] = {}
    writers = [_write_entry(entry, source, extractor, errors) for entry, source in sources.items()]
    groups = map(list, batched(writers, extractor.batch_size, strict=False))
    try:
        with (
            open_thread_pool(torch.get_num_threads() if extractor.is_lightweight else 1) as pool,
            use_float32_inference(),
            create_progress_bar("Features", len(writers), "clip") as bar,
        ):
            # Only this thread may batch for a GPU: cuDNN would plan every layer again for each other thread.
            map_groups, map_writers = (map, pool.map) if extractor.uses_gpu else (pool.map, map)
            for count in map_groups(partial(_write_batched, extractor, map_writers), groups):
                bar.update(count)
    finally:
        for writer in writers:
            writer.close()
    return [errors[entry] for entry in sources if entry in errors]
