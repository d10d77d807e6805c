"""Augmentation of whole batches on the device. Features are [batch, time, mel], in decibels."""

import torch
from torch import Tensor
from torch.nn import functional

from earmark.models.features import NEPERS_PER_DB
from earmark.runs.recipe import AugmentSettings

MIXUP_GAP = (0.35, 0.75)  # the TFNet paper draws no weight in this interval
MIXUP_PHASE, MASKING_PHASE = 0, 2  # values of `step % 3` with `in_turn`; phase 1 has neither augmentation
RIPPLE_POINT_COUNT = 6


def augment_batch(
    features: Tensor, targets: Tensor, settings: AugmentSettings, multilabel: bool, step: Tensor | int = 0
) -> tuple[Tensor, Tensor]:
    """Return the augmented features and targets. `step` is the optimiser step, for `in_turn`."""
    features, targets = _transform_time(features, targets, settings)
    if settings.pitch_bands:
        positions = _create_indexes(features, 2) + settings.pitch_bands * _draw_signed(features)
        features = _interpolate_at(features, positions.clamp(0, features.shape[2] - 1), 2)
    if settings.gain_db or settings.tilt_db:
        slope = torch.linspace(-1, 1, features.shape[2], device=features.device)
        gains_db = settings.gain_db * _draw_signed(features) + settings.tilt_db * _draw_signed(features) * slope
        features = features + gains_db[:, None]
    if settings.ripple_db:
        features = features + settings.ripple_db * _draw_ripple(features)
    if settings.mix:
        features, targets = _mix_in_power_domain(features, targets, settings.mix, multilabel)
    if settings.mixup:
        weights = draw_mixup_weights(len(features), settings, features.device)[:, None]
        if settings.in_turn:
            weights = 1 - (1 - weights) * (step % 3 == MIXUP_PHASE)
        features = torch.lerp(features.roll(1, 0), features, weights[..., None])
        targets = _mix_targets(targets, weights)
    if settings.masks:
        time_mask = _draw_axis_mask(features, 1, settings.masks, settings.mask_frames)
        mel_mask = _draw_axis_mask(features, 2, settings.masks, settings.mask_bands)
        mask = time_mask[:, :, None] | mel_mask[:, None]
        if settings.in_turn:
            mask = mask & (step % 3 == MASKING_PHASE)
        fill = features.mean(1, keepdim=True) if settings.mask_fill == "mean" else features.amin((1, 2), keepdim=True)
        features = torch.where(mask, fill, features)
    return features, targets


def _transform_time(features: Tensor, targets: Tensor, settings: AugmentSettings) -> tuple[Tensor, Tensor]:
    """Apply the augmentations that move frames. Frame targets [batch, classes, 1 + time] move with the features."""
    is_resampled, n_mels = settings.shift or settings.crop < 1 or settings.tempo, features.shape[2]
    if not (is_resampled or settings.time_warp):
        return features, targets
    frames = features if targets.dim() == 2 else torch.cat([features, targets[..., 1:].mT], 2)
    if is_resampled:
        frames = _resample_frames(frames, settings)
    if settings.time_warp:
        frames = _warp_time(frames, settings.time_warp)
    if targets.dim() == 2:
        return frames, targets
    frame_targets = frames[..., n_mels:].mT.round()
    # If a crop removes every positive frame, the window is negative, or unknown if one of its frames is.
    is_cropped_out = (targets[..., 1:] == 1).any(2, keepdim=True) & ~(frame_targets == 1).any(2, keepdim=True)
    is_absent = (frame_targets == 0).all(2, keepdim=True) & (targets[..., :1] == 1)
    window_targets = torch.where(is_cropped_out | is_absent, frame_targets.amax(2, keepdim=True), targets[..., :1])
    return frames[..., :n_mels], torch.cat([window_targets, frame_targets], 2)


def _mix_targets(targets: Tensor, weights: Tensor) -> Tensor:
    """Interpolate each clip's targets with the previous clip's, by `weights` [batch, 1]. Unknown targets are NaN."""
    weights = weights if targets.dim() == 2 else weights[..., None]
    return torch.where(weights == 1, targets, torch.lerp(targets.roll(1, 0), targets, weights))


def draw_mixup_weights(count: int, settings: AugmentSettings, device: torch.device) -> Tensor:
    """Draw `count` weights from a Beta distribution.

    With `mixup_gap`, each is the first of 16 candidates that is outside the gap, so rejection sampling needs no loop.
    """
    alpha = torch.full((count, 16), settings.mixup, device=device)
    candidates = torch.distributions.Beta(alpha, alpha, validate_args=False).sample()
    if not settings.mixup_gap:
        return candidates[:, 0]
    low, high = MIXUP_GAP if settings.mixup_gap is True else settings.mixup_gap
    is_outside_gap = (candidates < low) | (candidates > high)
    return candidates.where(is_outside_gap, 1.0).gather(1, is_outside_gap.byte().argmax(1, keepdim=True))[:, 0]


def _draw_uniform(features: Tensor, count: int = 1) -> Tensor:
    """Draw [batch, count] uniform values in [0, 1)."""
    return torch.rand(len(features), count, device=features.device)


def _draw_signed(features: Tensor, count: int = 1) -> Tensor:
    """Draw [batch, count] uniform values in [-1, 1)."""
    return 2 * _draw_uniform(features, count) - 1


def _create_indexes(features: Tensor, dim: int) -> Tensor:
    return torch.arange(features.shape[dim], device=features.device)


def _gather_circular(features: Tensor, indexes: Tensor, dim: int) -> Tensor:
    """Gather each clip's `indexes` [batch, length] along `dim`, modulo the size of that dimension."""
    shape = list(features.shape)
    shape[dim] = indexes.shape[1]
    return features.gather(dim, (indexes.long() % features.shape[dim]).unsqueeze(3 - dim).expand(shape))


def _interpolate_at(features: Tensor, positions: Tensor, dim: int) -> Tensor:
    """Interpolate each clip linearly at the fractional `positions` [batch, length] along `dim`."""
    lower = positions.floor()
    fraction = (positions - lower).unsqueeze(3 - dim)
    return torch.lerp(_gather_circular(features, lower, dim), _gather_circular(features, lower + 1, dim), fraction)


def _resample_frames(features: Tensor, settings: AugmentSettings) -> Tensor:
    """Apply the crop, the circular shift and the tempo change in one pass."""
    frame_count = features.shape[1]
    crop_length = max(1, round(frame_count * settings.crop))
    starts = (_draw_uniform(features) * (frame_count if settings.shift else frame_count - crop_length + 1)).floor()
    offsets = _create_indexes(features, 1)[:crop_length]
    if not settings.tempo:
        return _gather_circular(features, starts + offsets, 1)
    return _interpolate_at(features, starts + offsets * (settings.tempo * _draw_signed(features)).exp(), 1)


def _warp_time(features: Tensor, max_shift: int) -> Tensor:
    """Apply SpecAugment's time warp: one frame moves by up to `max_shift` frames, and both ends are fixed."""
    last, indexes = features.shape[1] - 1, _create_indexes(features, 1)
    source = max_shift + 1 + _draw_uniform(features) * (last - 2 * max_shift - 2)
    target = source + max_shift * _draw_signed(features)
    left, right = indexes * source / target, last - (last - indexes) * (last - source) / (last - target)
    return _interpolate_at(features, torch.where(indexes < target, left, right), 1)


def _draw_ripple(features: Tensor) -> Tensor:
    """Draw piecewise linear gains [batch, 1, mel] in [-1, 1), which simulate another microphone or location."""
    points = _draw_signed(features, RIPPLE_POINT_COUNT)[:, None]
    return functional.interpolate(points, features.shape[2], mode="linear", align_corners=True)


def _mix_in_power_domain(
    features: Tensor, targets: Tensor, probability: float, multilabel: bool
) -> tuple[Tensor, Tensor]:
    """Add the previous clip's power to each clip, with `probability`.

    Multi-label targets become the union of both clips' targets, and single-label targets are weighted by amplitude.
    """
    power, is_mixed = (features * NEPERS_PER_DB).exp(), _draw_uniform(features) < probability
    peak_power = power.mean(2).amax(1, keepdim=True)
    peak_ratio = peak_power / peak_power.roll(1, 0)
    if multilabel:  # halve the level difference in decibels, so that neither clip masks the other
        gain, other_gain = torch.ones_like(peak_power), is_mixed * peak_ratio.sqrt()
        targets = targets.maximum(targets.roll(1, 0) * is_mixed)
    else:
        weights = is_mixed * _draw_uniform(features).clamp(0.02, 0.98)
        gain = (1 - weights).square() / ((1 - weights).square() + weights.square())
        other_gain = (1 - gain) * peak_ratio
        targets = targets.lerp(targets.roll(1, 0), weights)
    return (gain[..., None] * power + other_gain[..., None] * power.roll(1, 0)).log() / NEPERS_PER_DB, targets


def _draw_axis_mask(features: Tensor, dim: int, interval_count: int, max_width: int) -> Tensor:
    """Draw a mask [batch, size of `dim`] that is true inside any of `interval_count` random intervals."""
    widths = (_draw_uniform(features, interval_count) * (max_width + 1)).floor()
    starts = (_draw_uniform(features, interval_count) * (features.shape[dim] - widths + 1)).floor()
    offsets = _create_indexes(features, dim) - starts[..., None]
    return ((offsets >= 0) & (offsets < widths[..., None])).any(1)
