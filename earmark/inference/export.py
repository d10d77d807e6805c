"""Exports a tagger as one ONNX file, after checking that onnxruntime reproduces its scores."""

import json
import math
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from earmark.audio.decoding import Samples
from earmark.audio.windows import compute_window_starts, measure_loop_lengths
from earmark.data.synthesis import synthesize_voice
from earmark.inference.scorer import FRAMES_PER_SECOND, Scorer
from earmark.inference.tagger import Tagger
from earmark.models.config import AUDIOSET_BACKBONES, FeatureSettings
from earmark.utils.errors import EarmarkError, MissingExtraError
from earmark.utils.files import SIGNATURE, has_signature, write_file
from earmark.utils.logging import logger, silence_loggers

try:
    import onnx
    import onnxruntime
    import onnxscript  # noqa: F401 (torch's exporter depends on it)
except ImportError:
    raise MissingExtraError(
        "export", "`export` needs three more packages: pip install onnx onnxruntime onnxscript"
    ) from None

OPSET_VERSION = 18  # the first that resizes with antialiasing
EXPORTER_LOGGERS = ("torch", "torch.onnx", "torch.export", "torch._dynamo", "onnxscript", "onnx_ir")
MAX_SCORE_ERROR = 1e-3
TEST_VOICE_COUNT = 8


def _pad_windows(windows: Tensor, length: Any, settings: FeatureSettings) -> tuple[Tensor, Tensor]:
    """Apply `settings.fill` to windows that are zero after `length` samples. Also return their unpadded lengths."""
    lengths = torch.full_like(windows[:, :1], length)
    if settings.fill == "silence":
        return windows, lengths.long()
    is_looped, lengths = measure_loop_lengths(windows, lengths, settings, torch)
    periods = lengths.long().where(is_looped, settings.sample_count)
    return windows.gather(1, torch.arange(settings.sample_count) % periods), lengths.long()


class RecordingScorer(nn.Module):
    """The traceable form of a tagger, which divides whole recordings into windows and aggregates their scores."""

    def __init__(self, scorers: Sequence[Scorer]) -> None:
        super().__init__()
        self.scorers = nn.ModuleList(scorers)

    def _run_scorer(self, scorer: Scorer, samples: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return each model's maximum scores [clips, models, classes], and frame scores [clips, classes, frames]."""
        (clip_count, length), settings = samples.shape, scorer.inputs[0]
        sample_rate, window_length = settings.rate, settings.sample_count
        starts, audio_length = compute_window_starts(length, settings, torch), torch.sym_min(length, window_length)
        input_length = torch.sym_max(audio_length, minimum) if (minimum := scorer.min_sample_count) else window_length
        padded = functional.pad(samples, (0, window_length))
        windows = padded[:, starts[:, None] + torch.arange(input_length)].flatten(0, 1)
        padded_inputs = [_pad_windows(windows, audio_length, input_settings) for input_settings in scorer.inputs]
        inputs, unpadded_lengths = zip(*padded_inputs, strict=True)
        scores = scorer(*inputs, unpadded_lengths=torch.cat(unpadded_lengths, 1))
        max_scores = scores.by_model.unflatten(0, (clip_count, -1)).amax(1)
        if scores.frames is None:
            return max_scores, None
        # Each frame is taken from the first window that contains it.
        frames_per_window = scores.frames.shape[2]
        frame_indexes = torch.arange(torch.sym_max(1, (length * FRAMES_PER_SECOND + sample_rate // 2) // sample_rate))
        window_indexes = frame_indexes * sample_rate // (FRAMES_PER_SECOND * window_length)
        window_indexes = window_indexes.clamp(max=starts.shape[0] - 1)
        first_frames = (starts[window_indexes] * FRAMES_PER_SECOND + sample_rate // 2) // sample_rate
        concatenated = scores.frames.unflatten(0, (clip_count, -1)).transpose(1, 2).flatten(2)
        indexes = window_indexes * frames_per_window + (frame_indexes - first_frames).clamp(0, frames_per_window - 1)
        return max_scores, concatenated[:, :, indexes]

    def forward(self, samples: Tensor) -> tuple[Tensor, ...]:
        """Return the scores of recordings [clips, samples] and, if any model has masks, their frame scores."""
        outputs = [self._run_scorer(scorer, samples) for scorer in self.scorers]  # type: ignore[arg-type]
        scores = torch.cat([max_scores for max_scores, _ in outputs], 1).mean(1)
        weighted = [(max_scores.shape[1], frames) for max_scores, frames in outputs if frames is not None]
        if not weighted:
            return (scores,)
        total = torch.stack([model_count * frames for model_count, frames in weighted]).sum(0)
        return scores, total / sum(model_count for model_count, _ in weighted)


def _check_exportable(tagger: Tagger) -> None:
    """Raise if the tagger has an unsupported backbone, or resamples: no ONNX operator reproduces soxr's output."""
    recipes = [member.recipe for member in tagger.run.list_members()] if tagger.run else []
    if len({recipe.features.rate for recipe in recipes}) > 1:
        rates = ", ".join(dict.fromkeys(f"{recipe.title} at {recipe.features.rate} Hz" for recipe in recipes))
        raise EarmarkError(
            f"{tagger.name} cannot be exported, as its models have different sample rates: {rates}."
            " Export each model separately."
        )
    for recipe in recipes:
        if names := [name for name in recipe.backbone_names if name not in AUDIOSET_BACKBONES]:
            raise EarmarkError(f"The backbone {names[0]} of {tagger.name} cannot be exported. Use --recipe audioset.")
        if recipe.pretrained and (recipe.pretrained.speeds != [1] or recipe.features.rate != 32_000):
            raise EarmarkError(
                f"{tagger.name} cannot be exported, as it resamples its input."
                " Train it with model.speeds=[1] and features.rate=32000."
            )


def _get_longest_window_settings(tagger: Tagger) -> FeatureSettings:
    return max((scorer.inputs[0] for scorer in tagger.scorers), key=lambda settings: settings.sample_count)


def _describe_tagger(tagger: Tagger) -> str:
    """Return the tagger's name for an error message, with the names of any user-defined networks."""
    origins = [member.recipe.code.get("network") for member in tagger.run.list_members()] if tagger.run else []
    names = " or ".join(dict.fromkeys(origin.name for origin in origins if origin))
    return f"The network {names} of {tagger.name}" if names else tagger.name


def _trace_tagger(tagger: Tagger) -> onnx.ModelProto:
    module = RecordingScorer(tagger.scorers).eval()
    has_frames = any(scorer.has_masks for scorer in tagger.scorers)
    try:
        with silence_loggers(*EXPORTER_LOGGERS), warnings.catch_warnings(action="ignore"), torch.no_grad():
            program = torch.onnx.export(
                module,
                (torch.zeros(2, 5 * _get_longest_window_settings(tagger).sample_count // 2),),
                input_names=["samples"],
                output_names=["scores", "frames"] if has_frames else ["scores"],
                dynamic_shapes=({0: "clips", 1: "samples"},),
                opset_version=OPSET_VERSION,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise EarmarkError(f"{_describe_tagger(tagger)} cannot be exported: {cause}") from error
    assert program
    return program.model_proto


def _set_metadata(model: onnx.ModelProto, tagger: Tagger) -> None:
    """Store the tagger's input format, classes and thresholds in `model`, and remove the exporter's metadata."""
    settings, thresholds = _get_longest_window_settings(tagger), tagger.get_thresholds().tolist()
    metadata = {
        "rate": settings.rate,
        "classes": tagger.classes,
        "window": settings.sample_count,
        "thresholds": [threshold if math.isfinite(threshold) else None for threshold in thresholds],
        "frames_per_second": FRAMES_PER_SECOND,
    }
    onnx.helper.set_model_props(model, {key: json.dumps(value) for key, value in metadata.items()})
    model.producer_name, model.producer_version = SIGNATURE, ""
    model.doc_string = " ".join(tagger.run.manifest.data.notices if tagger.run else [])
    graph = model.graph
    for proto in (graph, *graph.node, *graph.input, *graph.output, *graph.value_info, *graph.initializer):
        proto.ClearField("metadata_props")  # stack traces, which contain local paths


def generate_test_waveforms(settings: FeatureSettings) -> Iterator[Samples]:
    """Yield batches [clips, samples] of synthetic audio that are as long as a window, shorter, and longer."""
    generator = np.random.default_rng(0)
    for clip_count, length_in_windows in ((3, 1), (2, 0.37), (1, 0.05), (1, 2.3)):
        length = round(length_in_windows * settings.sample_count)
        batch = 0.003 * generator.standard_normal((clip_count, length), np.float32)
        for waveform in batch:
            event = np.resize(synthesize_voice(int(generator.integers(TEST_VOICE_COUNT)), 1, 2, generator), length // 2)
            waveform[length // 4 :][: len(event)] += generator.uniform(0.01, 0.1) * event
        batch[1:2, -length // 3 :] = 0  # trailing silence, which `features.fill` may treat as padding
        yield batch


def _measure_max_error(serialized_model: bytes, tagger: Tagger) -> float:
    """Return the largest absolute difference between onnxruntime's scores and the tagger's, on synthetic audio."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    settings = _get_longest_window_settings(tagger)
    batches = list(generate_test_waveforms(settings))
    try:
        session = onnxruntime.InferenceSession(serialized_model, options, ["CPUExecutionProvider"])
        actual = [session.run(["scores"], {"samples": batch})[0] for batch in batches]
    except Exception as error:  # onnxruntime's exceptions have no common base class
        raise EarmarkError(
            f"{_describe_tagger(tagger)} cannot be exported. If it calls len(x), use x.shape[0]. onnxruntime: {error}"
        ) from None
    expected = [list(tagger.scores(waveform, settings.rate).values()) for batch in batches for waveform in batch]
    return float(np.abs(np.concatenate(actual) - expected).max())


def write_onnx(tagger: Tagger, path: Path) -> float:
    """Export the tagger to `path`, and return the largest measured difference between the file's scores and its own."""
    if path.exists() and not has_signature(path):
        raise EarmarkError(f"{path} exists, and was not written by `export`. Give --out another name.")
    _check_exportable(tagger)
    logger.info("Tracing the model. This can take a minute.")
    model = _trace_tagger(tagger)
    _set_metadata(model, tagger)
    serialized_model = model.SerializeToString()
    if not (error := _measure_max_error(serialized_model, tagger)) <= MAX_SCORE_ERROR:  # also rejects NaN
        raise EarmarkError(f"{_describe_tagger(tagger)} cannot be exported: its ONNX scores differ by {error:.2g}.")
    write_file(path, serialized_model)
    return error
