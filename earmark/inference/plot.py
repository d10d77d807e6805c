"""Plots a recording's spectrogram above the masks and events of its tags."""

from collections.abc import Sequence

import numpy as np
import torch

from earmark.data.annotations import Event
from earmark.inference.scorer import Scorer
from earmark.inference.stream import ScoredWindow
from earmark.models.features import LogMel
from earmark.models.network import resize_maps

MAX_COLUMN_COUNT, MAX_ROW_COUNT = 2048, 64


class RecordingPlot:
    """A plot that accumulates window by window. Its time resolution halves whenever it exceeds `MAX_COLUMN_COUNT`.

    It keeps every class's mask, as the top tags are known only at the end.
    """

    def __init__(self, classes: list[str], scorer: Scorer) -> None:
        self.classes, self.scorer, self.settings = classes, scorer, scorer.inputs[0]
        self._log_mel = LogMel(self.settings)
        self._spectrograms: list[np.ndarray] = []  # chunks of [1, columns, rows]
        self._masks: list[np.ndarray] = []  # chunks of [classes, columns, rows]; rows are not upsampled, to save memory
        self._columns_per_window, self._end_seconds = MAX_COLUMN_COUNT // 2, 0.0

    def add(self, scored_window: ScoredWindow) -> None:
        scorer, window, scores = scored_window
        if scorer is not self.scorer or scores.masks is None:
            return
        spectrogram = self._log_mel(torch.from_numpy(window.get_zero_padded())[None])
        columns_per_second = self._columns_per_window / self.settings.seconds
        is_too_wide = window.end * columns_per_second > MAX_COLUMN_COUNT and self._columns_per_window > 1
        for chunks, images in ((self._spectrograms, spectrogram), (self._masks, scores.masks)):
            row_count = min(images.shape[2], MAX_ROW_COUNT)
            resized = resize_maps(images[None], self._columns_per_window, row_count)[0].numpy()
            chunks.append(window.drop_overlap(resized, columns_per_second))
            if is_too_wide:
                concatenated = torch.from_numpy(np.hstack(chunks))
                chunks[:] = [resize_maps(concatenated[None], concatenated.shape[1] // 2, row_count)[0].numpy()]
        self._end_seconds = window.end
        if is_too_wide:
            self._columns_per_window //= 2

    def render(self, title: str, scores: dict[str, float], events: Sequence[Event]) -> bytes:
        """Return a PNG of the spectrogram, with one panel below it for each tag in `scores`."""
        from earmark.utils.plots import Figure, draw_masks, render_png, use_plot_style

        (spectrogram,) = np.hstack(self._spectrograms)
        masks = torch.from_numpy(np.hstack(self._masks)[[self.classes.index(tag) for tag in scores]])
        titles = [f"{tag}: {score:.2f}" for tag, score in scores.items()]
        masks_by_title = dict(zip(titles, resize_maps(masks[None], *spectrogram.shape)[0].numpy(), strict=True))
        with use_plot_style():
            figure = Figure((11, 1.2 + 1.2 * (1 + len(masks_by_title))), layout="constrained")
            range_hz = (self.settings.low_hz, self.settings.high_hz)
            spectrogram_axes, *mask_axes = draw_masks(figure, spectrogram, masks_by_title, self._end_seconds, range_hz)
            spectrogram_axes.set_title(title)
            for axes, tag in zip(mask_axes, scores, strict=True):
                spans = [(event.start, event.end - event.start) for event in events if event.tag == tag]
                axes.broken_barh(spans, (0, 0.08), color="tab:red", transform=axes.get_xaxis_transform())
            figure.supxlabel("Masks run from dark (0) to bright (1). Red bars are events.", fontsize=9)
            return render_png(figure)
