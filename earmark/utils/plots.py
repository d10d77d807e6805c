"""The shared plot style, spectrogram and mask plots, and rendering to PNG and PDF."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure as Figure

from earmark.utils.files import SIGNATURE


class Chart(NamedTuple):
    figure: Figure
    data: pd.DataFrame  # the plotted values


@contextmanager
def use_plot_style() -> Iterator[None]:
    # A dollar sign in a class or file name must not start a formula.
    style = {"text.parse_math": False, "font.size": 9, "axes.spines.top": False, "axes.spines.right": False}
    with matplotlib.rc_context(style):  # type: ignore[arg-type]
        yield


def draw_masks(
    figure: Figure, spectrogram: np.ndarray, masks: dict[str, np.ndarray], seconds: float, range_hz: tuple[float, float]
) -> list[Axes]:
    """Plot a spectrogram in dB above `masks`, keyed by title, and return the axes. Each array is [time, n_mels]."""
    from librosa.core import mel_frequencies
    from librosa.display import specshow

    rows: list[Axes] = figure.subplots(1 + len(masks), sharex=True, squeeze=False)[:, 0].tolist()
    times = np.linspace(0, seconds, len(spectrogram) + 1)
    edges = mel_frequencies(spectrogram.shape[1] + 1, fmin=range_hz[0], fmax=range_hz[1])
    grid: dict[str, Any] = {"x_coords": times, "y_coords": edges, "x_axis": "time", "y_axis": "mel", "rasterized": True}
    min_db = max(spectrogram.min(), spectrogram.max() - 80)
    specshow(spectrogram.T, ax=rows[0], cmap="magma", vmin=min_db, **grid)
    for axes, (title, mask) in zip(rows[1:], masks.items(), strict=True):
        specshow(mask.T, ax=axes, cmap="viridis", vmin=0, vmax=1, **grid)
        axes.set_title(title, loc="left", fontsize=9)
    for axes in rows:
        axes.set_yticks([tick for tick in (500, 2000, 8000, 32_000) if range_hz[0] < tick <= range_hz[1]])
        axes.label_outer()
    return rows


def _render_figure(figure: Figure, **options: Any) -> bytes:
    image = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the built-in font lacks some scripts
        figure.savefig(image, **options)
    return image.getvalue()


def render_png(figure: Figure) -> bytes:
    return _render_figure(figure, format="png", dpi=130, metadata={"Software": SIGNATURE})


def render_pdf(figure: Figure) -> bytes:
    with matplotlib.rc_context({"pdf.fonttype": 42}):  # publishers reject the default, Type 3 fonts
        return _render_figure(figure, format="pdf", dpi=300, metadata={"Creator": SIGNATURE, "CreationDate": None})
