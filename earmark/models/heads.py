"""Heads on pretrained backbones, which the recipe key `head` names: `clip` and `frame`."""

import re

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from earmark.models.backbones.base import Backbone, merge_views
from earmark.models.backbones.efficientat import AUDIOSET_CLASS_COUNT, count_last_channels
from earmark.models.config import AUDIOSET_BACKBONES, FeatureSettings, PretrainedSettings, load_audioset_classes
from earmark.models.features import LogMel
from earmark.models.network import Examples, Loss, MaskNetwork
from earmark.models.runtime import use_float32_inference
from earmark.utils.documents import normalize_key
from earmark.utils.files import hash_values
from earmark.utils.text import to_single_line

PRIOR_WEIGHT = 0.4  # of an AudioSet tag's log score; 0.3 to 0.5 is best with eight clips a class
SIMILARITY_WEIGHT = 6  # logits for each unit of cosine similarity
FRAME_LOGIT_OFFSET = -2.6  # events are far rarer in recordings than in soundscapes, and other sounds more varied
FRAME_SCORE_FLOOR = 1e-4
MIN_LOG_SCORE_INCREASE = 0.5  # of an AudioSet tag where its class is active, for a match by name
PSEUDO_LABEL_MARGIN = 1  # logits; without it, a continuous sound would be labelled in only half its frames
SPECTRUM_CLIPS_PER_CLASS, SPECTRUM_WINDOWS_PER_CLIP = 24, 3
NMF_ITERATION_COUNT = 6
MIN_POWER_FRACTION = 1e-6


class ClipHead(MaskNetwork):
    """Predicts a mask over time for each class, and is trained on its rank-pooled value.

    In inference, its feature maps have one more channel for each class, with a logit offset from the backbone. The
    offsets are left out of training, where the head would learn to cancel them.
    """

    spectra: Tensor | None  # [classes, spectrum_bands]: the fraction of each class's power in each band
    tags: Tensor  # [classes]: the index of each class's AudioSet tag
    tag_weights: Tensor  # [classes], 0 where no tag matches
    tag_levels: Tensor  # [classes]: the log score at which a tag adds nothing

    def __init__(
        self, settings: PretrainedSettings, shape: tuple[int, int], class_count: int, backbone: Backbone | None = None
    ) -> None:
        """`shape` is the frames and features of the input to the hidden layer. `backbone` is one to fine-tune."""
        self.frame_count, input_size = shape
        super().__init__(input_size)
        self.settings, self.trunk, self.decay = settings, backbone, settings.decay
        variant_size = input_size // settings.variant_count
        feature_count = backbone.feature_count * settings.statistic_count if backbone else variant_size
        # Fine-tuning changes the backbone's output statistics, so they are tracked instead of computed beforehand.
        self.scale = nn.BatchNorm1d(feature_count, affine=False) if backbone else nn.Identity()
        self.hidden = nn.Sequential(nn.Linear(feature_count, settings.hidden), nn.LayerNorm(settings.hidden), nn.GELU())
        self.head = nn.Linear(settings.hidden, class_count)
        nn.init.constant_(self.head.bias, -3)  # most tags are absent from most clips
        spectra = torch.ones(class_count, settings.spectrum_bands) if settings.spectrum_bands > 1 else None
        self.register_buffer("spectra", spectra)
        self.has_offsets = self.is_frame_level or bool(settings.matches)
        self.register_buffer("tags", torch.zeros(class_count, dtype=torch.int64), persistent=self.has_offsets)
        self.register_buffer("tag_weights", torch.zeros(class_count), persistent=self.has_offsets)
        self.register_buffer("tag_levels", torch.zeros(class_count), persistent=self.is_frame_level)

    def set_classes(self, classes: list[str], background: str | None) -> None:
        super().set_classes(classes, background)
        if not self.fit_changes_scores:  # otherwise the fit chooses the tags
            for class_index, name in enumerate(classes):
                for tag in self._find_configured_tag(name):
                    self.tags[class_index], self.tag_weights[class_index] = tag, PRIOR_WEIGHT

    def _find_configured_tag(self, class_name: str) -> list[int]:
        """Return the index of the AudioSet tag that `model.matches` gives a class, as a list of at most one."""
        tag = (self.settings.matches or {}).get(normalize_key(class_name))
        return [load_audioset_classes().index(tag)] if tag else []

    def get_learning_rate_scales(self) -> dict[nn.Parameter, float]:
        return self.trunk.get_learning_rate_scales() if self.trunk else {}

    def encode(self, features: Tensor) -> Tensor:
        """Return [batch, channels, time, 1]. Training draws one speed and view, and inference averages them all."""
        frames = self._run_backbone(self.trunk, features) if self.trunk else self._standardize_variants(features)
        if self.training:
            frames = frames * self._draw_dropout_mask(frames[:, :1])  # the same features in every frame
        hidden: Tensor = self.hidden(frames).mean(2).mT[..., None]
        if self.training or not self.has_offsets:
            return hidden
        return torch.cat([hidden, self._compute_offsets(features).mT[..., None]], 1)

    def _draw_dropout_mask(self, inputs: Tensor) -> Tensor:
        """Return the factors by which dropout scales `inputs`. On a CPU, torch's dropout is nearly twice as slow."""
        probability = self.settings.dropout
        return (torch.rand(inputs.shape, device=inputs.device) >= probability).to(inputs.dtype) / (1 - probability)

    def _run_backbone(self, backbone: Backbone, spectrograms: Tensor) -> Tensor:
        """Return the normalised output of a fine-tuned backbone, as [batch, time, variants, features]."""
        views = self.settings.views
        if self.training and self.settings.variant_count > 1:
            views = [views[int(torch.randint(len(views), ()))]]
        frames = backbone.compute_frame_features(spectrograms, self.frame_count, self.settings.deviations, views)
        frames = merge_views(frames, self.settings)
        self.scale.train(self.training and frames[..., 0].numel() > 1)  # one value has no variance
        normalized: Tensor = self.scale(frames.flatten(1, 2).mT).mT
        return normalized.reshape(frames.shape)

    def _split_variants(self, values: Tensor) -> Tensor:
        return torch.unflatten(values, -1, (self.settings.variant_count, -1))

    def _standardize_variants(self, features: Tensor) -> Tensor:
        """Return the standardised output of frozen backbones, as [batch, time, variants, features]."""
        frames, mean, deviation = map(self._split_variants, (features, self.mean, self.deviation))
        if self.training:
            variants = torch.randint(self.settings.variant_count, (len(frames),), device=frames.device)
            frames = frames[torch.arange(len(frames), device=frames.device), :, variants, None]
            mean, deviation = mean[variants, None, None], deviation[variants, None, None]
        return (frames - mean) / deviation

    def _compute_tag_scores(self, features: Tensor) -> Tensor:
        """Return the AudioSet scores [batch, time, tags]. The backbone's last features are their square roots."""
        return self._split_variants(features)[..., -AUDIOSET_CLASS_COUNT:].square().mean(2)

    def _compute_prior(self, tag_scores: Tensor) -> Tensor:
        """Return each class's logit offset [batch, time, classes] from its AudioSet tag's score.

        A head that has few source recordings of a class overfits them, and the tag was trained on many more.
        """
        return self.tag_weights * (tag_scores[..., self.tags].log() - self.tag_levels)

    def _compute_offsets(self, features: Tensor) -> Tensor:
        """Return the prior of each window's mean tag scores, relative to the training set's, in every frame."""
        relative_scores = self._compute_tag_scores(features / self.mean).mean(1, keepdim=True)
        return self._compute_prior(relative_scores).expand(-1, features.shape[1], -1)

    def embed(self, feature_maps: Tensor) -> Tensor:
        return super().embed(feature_maps[:, : self.settings.hidden])

    def compute_mask_logits(self, feature_maps: Tensor) -> Tensor:
        hidden = feature_maps[:, : self.settings.hidden, :, 0].mT
        logits: Tensor = self.head(hidden * self._draw_dropout_mask(hidden) if self.training else hidden)
        return logits.mT[..., None]

    def _pool_with_offsets(self, mask_logits: Tensor, feature_maps: Tensor) -> Tensor:
        """Return the logits [batch, classes] of whole windows."""
        logits = self.pool(mask_logits)
        if self.training or not self.has_offsets:
            return logits
        return logits + feature_maps[:, self.settings.hidden :, 0, 0]

    def compute_logits(self, feature_maps: Tensor) -> Tensor:
        return self._pool_with_offsets(self.compute_mask_logits(feature_maps), feature_maps)

    def classify(self, feature_maps: Tensor) -> tuple[Tensor, Tensor]:
        """Also divide each frame's bands among the classes by their spectra, as a Wiener filter does."""
        mask_logits = self.compute_mask_logits(feature_maps)
        logits = self._pool_with_offsets(mask_logits, feature_maps)
        if self.training or self.spectra is None:
            return logits, mask_logits
        log_masks = functional.logsigmoid(mask_logits)
        log_gains = (2 * (log_masks + self.spectra.log()[:, None])).log_softmax(1)
        masks = (log_masks + log_gains - log_gains.amax(3, keepdim=True)).exp()  # each frame keeps its peak
        return logits, masks.clamp(1e-30, 1 - 1e-6).logit()

    def fit_after_training(self, training_set: Examples, clips: Examples) -> str:
        """Fit each class's spectrum to the frames where its mask is high, which gives the masks a frequency axis.

        The receptive field of a backbone's deep layers spans every band, so they cannot provide that axis.
        """
        if self.spectra is None:
            return ""
        self.eval()
        clip_indexes, activations = _select_purest_clips(clips.targets), []
        for features, targets in clips.iter_batches(clip_indexes, SPECTRUM_WINDOWS_PER_CLIP, 8):
            with use_float32_inference():
                masks = self.compute_mask_logits(self.encode(features.to(self.mean.device)))[..., 0].sigmoid().cpu()
            activations.append(masks.mT.square() * targets[:, None])
        extractor = _BandPowerFractions(clips.feature_settings, (self.frame_count, self.spectra.shape[1]))
        powers = [power for power, _ in clips.iter_batches(clip_indexes, SPECTRUM_WINDOWS_PER_CLIP, 256, extractor)]
        self.spectra.copy_(_fit_spectra(torch.cat(activations).flatten(0, 1), torch.cat(powers).flatten(0, 1)))
        return ""


class FrameHead(ClipHead):
    """A detector that is trained on frame targets. A window's logit is the maximum over its frames.

    Its offsets are each frame's cosine similarity to the class's prototype, and the AudioSet prior. Both are 0 for the
    class's average frame. They reject unfamiliar sounds, on which a head with few source recordings is overconfident.
    """

    is_frame_level = fit_changes_scores = True

    prototypes: Tensor  # [classes, features]: the mean unit embedding of a class's frames

    def __init__(self, settings: PretrainedSettings, shape: tuple[int, int], class_count: int) -> None:
        super().__init__(settings, shape, class_count)
        start, stop = 0, shape[1] // settings.variant_count
        if settings.has_audioset_scores:  # its last convolution separates classes better than all its layers do
            stop -= AUDIOSET_CLASS_COUNT
            start = stop - count_last_channels(AUDIOSET_BACKBONES[settings.trunks[-1].name].width_multiplier)
        self.embedding_slice = slice(start, stop)
        self.register_buffer("prototypes", torch.zeros(class_count, stop - start))

    def _compute_unit_embeddings(self, features: Tensor) -> Tensor:
        """Return the backbone's L2-normalised embeddings, as [batch, time, features]."""
        return functional.normalize(self._standardize_variants(features)[..., self.embedding_slice].mean(2), dim=2)

    def _compute_offsets(self, features: Tensor) -> Tensor:
        cosines = self._compute_unit_embeddings(features) @ functional.normalize(self.prototypes, dim=1).T
        similarity = SIMILARITY_WEIGHT * (cosines - self.prototypes.norm(dim=1))  # the norm is the class's mean cosine
        return torch.add(similarity, self._compute_prior(self._compute_tag_scores(features) + FRAME_SCORE_FLOOR))

    def compute_mask_logits(self, feature_maps: Tensor) -> Tensor:
        logits = super().compute_mask_logits(feature_maps)
        return logits if self.training else logits + feature_maps[:, self.settings.hidden :] + FRAME_LOGIT_OFFSET

    def _pool_with_offsets(self, mask_logits: Tensor, feature_maps: Tensor) -> Tensor:
        return mask_logits.float().amax((2, 3))  # the mask logits include the offsets

    def forward(self, features: Tensor) -> Tensor:
        """In training, return [batch, classes, 1 + time]: the window's logit, then each frame's."""
        logits, mask_logits = self.classify(self.encode(features))
        return torch.cat([logits[..., None], mask_logits[..., 0].float()], 2) if self.training else logits

    def build_loss(self, multilabel: bool, label_smoothing: float, criterion: Loss | None = None) -> Loss:
        """Return a loss that weights a window like all its frames together, as one false frame is a false positive."""
        loss = super().build_loss(multilabel, label_smoothing, criterion)

        def compute_loss(logits: Tensor, targets: Tensor) -> Tensor:
            frame_targets = infer_frame_targets(targets, logits[..., 1:])
            window_loss = loss(logits[..., 0], targets[..., 0])
            return window_loss + loss(logits[..., 1:].mT.flatten(0, 1), frame_targets.mT.flatten(0, 1))

        return compute_loss

    def fit_after_training(self, training_set: Examples, clips: Examples) -> str:
        """Also fit the prototypes, and choose each class's AudioSet tag."""
        negative_means, positive_means = self.eval()._average_frames(training_set)
        embedding_size = self.prototypes.shape[1]
        self.prototypes.copy_(positive_means[:, :embedding_size])
        matches = []
        if self.settings.has_audioset_scores:
            negative_levels, positive_levels = negative_means[:, embedding_size:], positive_means[:, embedding_size:]
            matches = self._choose_tags(training_set.classes, negative_levels, positive_levels)
        super().fit_after_training(training_set, clips)
        return f"AudioSet tags whose scores are fused with these classes: {'; '.join(matches)}." if matches else ""

    def _average_frames(self, soundscapes: Examples) -> Tensor:
        """Return the mean unit embedding and log tag scores, concatenated, as [2, classes, features + tags].

        The first index is 0 for the frames in which a class is absent, and 1 for those in which it is active.
        """
        device = self.prototypes.device
        sums = torch.zeros((), device=device)
        for features, targets in soundscapes.iter_batches(range(len(soundscapes.targets)), 1, 32):
            with use_float32_inference():
                features = features.to(device)
                frame_logits = self.compute_mask_logits(self.encode(features))[..., 0]
                frame_targets = infer_frame_targets(targets.to(device), frame_logits)
                log_scores = torch.log(self._compute_tag_scores(features) + FRAME_SCORE_FLOOR)
                values = torch.cat([self._compute_unit_embeddings(features), log_scores], 2)
                selections = torch.stack([frame_targets == 0, frame_targets == 1]).float()
                # The column of ones counts the frames.
                sums = sums + torch.einsum("kwct,wtd->kcd", selections, functional.pad(values, (0, 1), value=1))
        return sums[..., :-1] / sums[..., -1:].clamp(min=1)

    def _choose_tags(self, classes: list[str], negative_levels: Tensor, positive_levels: Tensor) -> list[str]:
        """Give each class the candidate tag whose log score it increases most, and return each as "class: tag"."""
        labels, matches = load_audioset_classes(), []
        for class_index, name in enumerate(classes):
            increases = (positive_levels[class_index] - negative_levels[class_index]).tolist()
            candidates = self._find_configured_tag(name) or [
                tag for tag in match_audioset_labels(name, labels) if increases[tag] >= MIN_LOG_SCORE_INCREASE
            ]
            if candidates and self.prototypes[class_index].any():
                tag = max(candidates, key=increases.__getitem__)
                self.tags[class_index], self.tag_weights[class_index] = tag, PRIOR_WEIGHT
                self.tag_levels[class_index] = positive_levels[class_index, tag]
                matches.append(f"{to_single_line(name)}: {labels[tag]}")
        return matches


def infer_frame_targets(targets: Tensor, frame_logits: Tensor) -> Tensor:
    """Return frame targets [batch, classes, time], with pseudo-labels for a class that is present at an unknown time.

    `targets` is [batch, classes, 1 + time], with the window first and NaN for unknown. Such a class is labelled active
    in the unknown frames whose logits are within `PSEUDO_LABEL_MARGIN` of their mean, or higher.
    """
    window_targets, frame_targets, frame_logits = targets[..., :1], targets[..., 1:], frame_logits.detach()
    is_candidate = frame_targets.isnan() & (window_targets > 0) & ~(frame_targets > 0).any(2, keepdim=True)
    mean_logits = (frame_logits * is_candidate).sum(2, keepdim=True) / is_candidate.sum(2, keepdim=True).clamp(min=1)
    is_active = is_candidate & (frame_logits >= mean_logits - PSEUDO_LABEL_MARGIN)
    return torch.where(is_active, window_targets, frame_targets)  # below 1 after mixup


def _extract_stems(name: str) -> frozenset[str]:
    """Return a name's words without their inflections, so that `crying_baby` equals Baby cry."""
    words = (word.lower() for word in re.findall(r"[A-Z]{3,}|[A-Z]?[a-z]{2,}", name) if len(word) > 2)
    return frozenset(re.sub(r"(?<=...)(?:ing|es|(?<!s)s|e)$", "", word) for word in words)


def match_audioset_labels(name: str, labels: list[str]) -> list[int]:
    """Return the indexes of the labels that have a synonym with the same words as `name`.

    Failing that, a synonym may have more words, as Baby cry has for `baby`, or else only some of them,
    as Dog has for `dog_bark`. One shared word is not enough: `car_horn` is no Railroad car.
    """
    stems = _extract_stems(name)
    synonyms = [list(filter(None, map(_extract_stems, re.split("[,(]", label)))) for label in labels]
    for is_match in (stems.__eq__, stems.issubset, stems.issuperset):
        if stems and (indexes := [index for index, names in enumerate(synonyms) if any(map(is_match, names))]):
            return indexes
    return []


class _BandPowerFractions(LogMel):
    """Each frame's power as fractions of a few bands. As a feature extractor, it is cached for other folds."""

    def __init__(self, settings: FeatureSettings, shape: tuple[int, int]) -> None:
        super().__init__(settings)
        self.key, self.shape = hash_values("shares", self.key, shape), shape

    def forward(self, samples: Tensor) -> Tensor:
        power = functional.adaptive_avg_pool2d(self.compute_power(samples), self.shape)
        return functional.normalize(power, p=1, dim=2, eps=1e-20)


def _select_purest_clips(targets: np.ndarray) -> list[int]:
    """Return the sorted indexes of the clips that have each class with the fewest other classes."""
    purity = targets**2 / targets.sum(1, keepdims=True).clip(min=1)
    order = np.random.default_rng(0).permutation(len(targets))  # tables often list one recording's clips together
    purest = order[np.argsort(-purity[order], axis=0, kind="stable")[:SPECTRUM_CLIPS_PER_CLASS]]
    return sorted(set(purest.ravel().tolist()))


def _fit_spectra(activations: Tensor, power: Tensor) -> Tensor:
    """Return spectra [classes, bands] such that activations [frames, classes] @ spectra approximates power.

    These are the multiplicative updates of non-negative matrix factorisation, with the activations fixed.
    """
    spectra = torch.full((activations.shape[1], power.shape[1]), 1 / power.shape[1])
    for _ in range(NMF_ITERATION_COUNT):
        estimate = functional.normalize(activations @ spectra, p=1, dim=1).clamp(min=MIN_POWER_FRACTION)
        update = activations.T @ (power / estimate)
        spectra = functional.normalize(spectra * update + MIN_POWER_FRACTION**2, p=1, dim=1)
    return spectra.clamp(min=MIN_POWER_FRACTION)
