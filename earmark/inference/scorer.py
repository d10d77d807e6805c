"""The torch modules that map audio windows to scores, including calibration, folds and ensemble members."""

import math
from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from earmark.models.backbones.audioset import load_pretrained_efficientat
from earmark.models.backbones.efficientat import AUDIOSET_FEATURES, AudioSetTagger, KaldiMel
from earmark.models.config import FeatureSettings
from earmark.models.features import FeatureExtractor
from earmark.models.network import Network, resize_maps
from earmark.runs.networks import build_extractor, load_network
from earmark.runs.run import Run

FRAMES_PER_SECOND = 10
AUDIOSET_MASK_FRAME_COUNT = math.ceil(AUDIOSET_FEATURES.frame_count / 32)  # the backbone's total stride is 32

type ModelOutput = tuple[Tensor, Tensor | None, Tensor]  # scores, masks and embeddings


class Scores(NamedTuple):
    """A scorer's output for a batch of windows, on the CPU. `frames` and `masks` are None if masks are not computed."""

    clip: Tensor  # [windows, classes]
    frames: Tensor | None  # [windows, classes, frames]: `clip`, multiplied by the mask's peak-normalised envelope
    by_model: Tensor  # [windows, models, classes]; `clip` is their mean
    masks: Tensor | None  # [windows, classes, time, frequency], from the model with the highest resolution
    embedding: Tensor  # [windows, size]


def _average_on_cpu(tensors: list[Tensor]) -> Tensor:
    return (torch.stack(tensors).mean(0) if len(tensors) > 1 else tensors[0]).cpu()


class Model(nn.Module):
    """One recipe's feature extractor, and the mean of its networks: the final one, the dev one, or every fold's."""

    min_sample_count: int | None = None  # if set, a short clip is padded only to this length, not to a whole window

    def __init__(
        self, extractor: FeatureExtractor, networks: list[Network], multilabel: bool, device: torch.device
    ) -> None:
        super().__init__()
        self.extractor, self.networks = extractor, nn.ModuleList(networks)
        self.device, self.multilabel = device, multilabel
        self.has_masks, self.is_frame_level = networks[0].has_masks, networks[0].is_frame_level
        # A large backbone takes one window at a time, as for the cache: in bfloat16, the batch size changes its output.
        self.batch_size = networks[0].inference_batch_size if extractor.is_lightweight else 1
        self.is_thread_safe = device.type == "cpu" and extractor.is_lightweight and networks[0].is_thread_safe

    @classmethod
    def from_run(cls, run: Run, device: torch.device, stage: str | None = None) -> Model:
        stages, extractor = [stage] if stage else run.list_inference_stages(), build_extractor(run, device)
        networks = [load_network(run, stage, extractor, device) for stage in stages]
        return cls(extractor, networks, run.manifest.multilabel, device)

    def forward(self, samples: Tensor, unpadded_lengths: Tensor | None, with_masks: bool) -> ModelOutput:
        """Return the networks' mean scores, mean masks (0 in the padding) and concatenated embeddings, on the CPU."""
        features = self.extractor(samples).to(self.device)
        scores, masks, embeddings = [], [], []
        for network in self.networks:
            assert isinstance(network, Network)
            encoded = network.encode(features)
            logits, mask_logits = network.classify(encoded) if with_masks else (network.compute_logits(encoded), None)
            scores.append(network.calibrate(logits, self.multilabel))
            embeddings.append(network.embed(encoded))
            if mask_logits is not None:
                masks.append(mask_logits.sigmoid())
        mask = _average_on_cpu(masks) if masks else None
        if mask is not None and unpadded_lengths is not None:
            is_padding = torch.arange(mask.shape[2]) * samples.shape[1] >= unpadded_lengths[:, None] * mask.shape[2]
            mask = mask.masked_fill(is_padding[:, None, :, None], 0)
        return _average_on_cpu(scores), mask, torch.cat(embeddings, 1).cpu()


class VariableLengthModel(Model):
    """A model that scores a short clip unpadded, as the upstream code does: padding would dilute its mean pooling."""

    min_sample_count = AUDIOSET_FEATURES.rate  # a clip under a second is recognised better with trailing silence

    def forward(self, samples: Tensor, unpadded_lengths: Tensor | None, with_masks: bool) -> ModelOutput:
        if unpadded_lengths is None or torch.compiler.is_compiling() or (unpadded_lengths == samples.shape[1]).all():
            return self._score_equal_lengths(samples, unpadded_lengths, with_masks)
        lengths, outputs = unpadded_lengths.clamp(min=self.min_sample_count), []
        for length in lengths.unique().tolist():
            rows = lengths == length
            outputs.append(self._score_equal_lengths(samples[rows, :length], unpadded_lengths[rows], with_masks))
        order = lengths.argsort(stable=True).argsort()  # restores the input order
        scores, masks, embeddings = zip(*outputs, strict=True)
        return torch.cat(scores)[order], torch.cat(masks)[order] if with_masks else None, torch.cat(embeddings)[order]

    def _score_equal_lengths(self, samples: Tensor, unpadded_lengths: Tensor | None, with_masks: bool) -> ModelOutput:
        """Return the output for clips of one length, with the masks zero-padded to a whole window."""
        scores, masks, embeddings = super().forward(samples, unpadded_lengths, with_masks)
        if masks is not None:
            masks = functional.pad(masks, (0, 0, 0, AUDIOSET_MASK_FRAME_COUNT))[:, :, :AUDIOSET_MASK_FRAME_COUNT]
        return scores, masks, embeddings


def _get_input_key(model: Model) -> tuple[int, str]:
    """Return the model's sample rate and padding mode. Models with equal keys share an input."""
    return model.extractor.settings.rate, model.extractor.settings.fill


class Scorer(nn.Module):
    """An ensemble of one or more models whose windows have the same duration.

    `inputs` has the settings of each distinct sample rate and padding mode, so that every model gets its windows in the
    format that it was trained on. Usually there is only one.
    """

    def __init__(self, models: Sequence[Model]) -> None:
        super().__init__()
        self.models = nn.ModuleList(models)
        mask_models = [model for model in models if model.has_masks]
        # A model without a pretrained backbone has masks of higher resolution.
        mask_model = min(mask_models, key=lambda model: model.extractor.backbone_parameter_count > 0, default=models[0])
        self.has_masks, self._mask_model_index = bool(mask_models), list(models).index(mask_model)
        self.is_frame_level = all(model.is_frame_level for model in mask_models)
        self.batch_size = min(model.batch_size for model in models)
        self.is_thread_safe = all(model.is_thread_safe for model in models)
        self.min_sample_count = models[0].min_sample_count
        self.max_frequency_hz = max(model.extractor.settings.high_hz for model in models)
        inputs: dict[tuple[int, str], FeatureSettings] = {}
        for model in (mask_model, *models):
            inputs.setdefault(_get_input_key(model), model.extractor.settings)
        self.inputs = list(inputs.values())  # `Scores.masks` corresponds to the first
        self._input_indexes = [list(inputs).index(_get_input_key(model)) for model in models]

    def forward(self, *samples: Tensor, unpadded_lengths: Tensor | None = None, with_masks: bool = True) -> Scores:
        """Score a batch, which is given as one tensor [windows, samples] for each of `inputs`.

        Masks are 0 after `unpadded_lengths` [windows, inputs]. `with_masks=False` skips masks and frames, for speed.
        """
        outputs = [
            model(samples[index], None if unpadded_lengths is None else unpadded_lengths[:, index], with_masks)
            for model, index in zip(self.models, self._input_indexes, strict=True)
        ]
        scores, masks, embeddings = zip(*outputs, strict=True)
        model_scores = torch.stack(scores, 1)
        clip_scores, frame_scores = model_scores.mean(1), None
        if self.has_masks and with_masks:
            envelopes = (self._compute_envelopes(mask) for mask in masks if mask is not None)
            frame_scores = clip_scores[..., None] * _average_on_cpu(list(envelopes))
        return Scores(clip_scores, frame_scores, model_scores, masks[self._mask_model_index], torch.cat(embeddings, 1))

    def _compute_envelopes(self, masks: Tensor) -> Tensor:
        """Return each mask's maximum over frequency as a fraction of its peak, as [windows, classes, frames]."""
        frame_count = round(self.inputs[0].seconds * FRAMES_PER_SECOND)
        maxima = masks.amax(3)
        # An interpolation matrix is faster than resizing each of hundreds of classes.
        envelopes = maxima @ resize_maps(torch.eye(masks.shape[2])[None, None], frame_count, masks.shape[2])[0, 0].T
        return envelopes / envelopes.amax(2, keepdim=True).clamp(min=1e-12)


def load_scorers(run: Run, device: torch.device, stage: str | None = None) -> list[Scorer]:
    """Return the run's scorers. There is only one, unless it is an ensemble whose windows differ in duration."""
    groups = groupby(run.list_members(), key=lambda member: member.recipe.features.seconds)
    return [Scorer([Model.from_run(member, device, stage) for member in group]).eval() for _, group in groups]


def load_audioset_scorer(name: str, device: torch.device) -> Scorer:
    network = AudioSetTagger(load_pretrained_efficientat(name))
    network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    return Scorer([VariableLengthModel(KaldiMel(), [network], multilabel=True, device=device)]).eval()
