"""Separates each class's audio from a recording by applying its mask to the STFT, as the TFSANN paper describes."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import IO

import numpy as np
import torch

from earmark.audio.decoding import BLOCK_SAMPLES, Samples
from earmark.audio.io import write_wav
from earmark.inference.events import Thresholds
from earmark.inference.scorer import Scorer
from earmark.inference.stream import ScoredWindow
from earmark.models.features import LogMel
from earmark.models.network import resize_maps

# A mask peaks only in the most discriminative time-frequency bins, so bins far below its peak still get a gain of 1.
UNIT_GAIN_PEAK_FRACTION = 0.03
BYTES_PER_SAMPLE = 4


class Separator(ExitStack):
    """A streaming source separator. It buffers each class in a temporary file, as tags are known only at the end."""

    def __init__(self, scorer: Scorer, thresholds: Thresholds, directory: Path) -> None:
        super().__init__()
        self.scorer, self.thresholds, self.directory = scorer, thresholds, directory
        settings = scorer.inputs[0]
        # A masked STFT inverts without artefacts only if its frames overlap by half or more.
        self._log_mel = LogMel(settings.model_copy(update={"hop": min(settings.hop, settings.window // 2)}))
        self._nearest_bands = self._log_mel.filters.argmax(1).cummax(0).values  # the mel band of each STFT bin
        self._buffers: dict[int, IO[bytes]] = {}  # a temporary file for each class index
        self._sample_count = 0

    def separate_window(self, scored_window: ScoredWindow, class_indexes: Sequence[int]) -> Samples:
        """Return waveforms [classes, samples] at the model's sample rate, without the previous window's overlap."""
        settings, (_, window, scores) = self._log_mel.settings, scored_window
        assert scores.masks is not None
        stft = self._log_mel.compute_stft(torch.from_numpy(window.get_zero_padded()))
        masks = scores.masks[list(class_indexes)]
        gains = (masks / (UNIT_GAIN_PEAK_FRACTION * masks.amax((1, 2), keepdim=True)).clamp(min=1e-12)).clamp(max=1)
        gains = resize_maps(gains[None], stft.shape[1], settings.bands)[0][:, :, self._nearest_bands].mT
        window_function, length = self._log_mel.window_function, settings.sample_count
        waveforms = torch.istft(stft * gains, settings.window, settings.hop, window=window_function, length=length)
        return window.drop_overlap(waveforms.numpy(), settings.rate)

    def add(self, scored_window: ScoredWindow) -> None:
        """Buffer the window's audio for each class that any model detects in it. Other classes get silence."""
        scorer, window, scores = scored_window
        if scorer is not self.scorer:
            return
        if class_indexes := np.flatnonzero(scores.by_model.amax(0).numpy() >= self.thresholds).tolist():
            waveforms = self.separate_window(scored_window, class_indexes)
            for class_index, waveform in zip(class_indexes, waveforms, strict=True):
                buffer = self._ensure_buffer(class_index)
                buffer.seek(BYTES_PER_SAMPLE * self._sample_count)
                buffer.write(waveform.tobytes())
        self._sample_count = round(window.end * self._log_mel.settings.rate)

    def _ensure_buffer(self, class_index: int) -> IO[bytes]:
        if class_index not in self._buffers:
            self.directory.mkdir(parents=True, exist_ok=True)
            self._buffers[class_index] = self.enter_context(tempfile.TemporaryFile(dir=self.directory))  # noqa: SIM115
        return self._buffers[class_index]

    def _iter_blocks(self, class_index: int) -> Iterator[Samples]:
        buffer = self._ensure_buffer(class_index)
        buffer.truncate(BYTES_PER_SAMPLE * self._sample_count)  # zero-pads it to the recording's length
        buffer.seek(0)
        while block := buffer.read(BYTES_PER_SAMPLE * BLOCK_SAMPLES):
            yield np.frombuffer(block, np.float32)

    def write(self, class_index: int, path: Path) -> None:
        write_wav(path, self._iter_blocks(class_index), self._log_mel.settings.rate, self._sample_count)
