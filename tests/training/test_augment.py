import numpy as np
import pytest
import torch

from earmark.models.heads import infer_frame_targets
from earmark.runs.recipe import AugmentSettings
from earmark.training.augment import augment_batch, draw_mixup_weights


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


def create_time_ramps():
    return torch.arange(50.0)[None, :, None].expand(16, 50, 10)


def apply_augmentations(features, multilabel=True, **settings):
    """Return the augmented features and targets, where each clip has a different class."""
    return augment_batch(features, torch.eye(len(features)), AugmentSettings(**settings), multilabel)


def test_mixup_weights_avoid_the_papers_gap():
    weights = draw_mixup_weights(20_000, AugmentSettings(mixup=0.3, mixup_gap=True), torch.device("cpu"))
    assert not ((weights >= 0.35) & (weights <= 0.75)).any()
    assert (weights < 0.35).float().mean() == pytest.approx(0.53, abs=0.02)  # from the Beta(0.3, 0.3) CDF


def test_mixup_weights_avoid_a_custom_gap():
    weights = draw_mixup_weights(20_000, AugmentSettings(mixup=0.2, mixup_gap=(0.35, 0.65)), torch.device("cpu"))
    assert not ((weights >= 0.35) & (weights <= 0.65)).any()
    assert ((weights > 0.65) & (weights < 0.75)).any()


@pytest.mark.parametrize("step", range(6))
def test_in_turn_cycles_through_mixup_no_augmentation_and_masking(step):
    settings = AugmentSettings(in_turn=True, mixup=1, masks=2, mask_frames=3, mask_bands=3, mask_fill="lowest")
    features = torch.rand(16, 50, 10)
    augmented, targets = augment_batch(features, torch.eye(16), settings, False, torch.tensor(float(step)))
    is_masked = ~torch.isclose(augmented, torch.einsum("ij,jtf->itf", targets, features), atol=1e-5)
    assert (not torch.equal(targets, torch.eye(16)), bool(is_masked.any())) == (step in (0, 3), step in (2, 5))
    assert torch.equal(augmented[is_masked], features.amin((1, 2), keepdim=True).expand_as(features)[is_masked])


def test_mixup_uses_the_same_weights_for_features_and_targets():
    features = torch.randn(16, 5, 4)
    mixed, targets = apply_augmentations(features, mixup=1)
    assert torch.allclose(mixed, torch.einsum("ij,jtf->itf", targets, features), atol=1e-5)


def test_time_warp_is_monotonic_and_keeps_the_endpoints():
    warped = apply_augmentations(create_time_ramps(), time_warp=5)[0][..., 0]
    assert torch.allclose(warped[:, [0, -1]], torch.tensor([0.0, 49.0]), atol=1e-3)
    assert (warped.diff() > 0).all()
    assert 1 < (warped - create_time_ramps()[..., 0]).abs().max() <= 5


def test_masks_cover_whole_frames_and_bands_up_to_the_maximum_width():
    features = torch.randn(64, 50, 20)
    is_changed = apply_augmentations(features, masks=2, mask_frames=4, mask_bands=3)[0] != features
    time_mask, mel_mask = is_changed.all(2), is_changed.all(1)
    assert torch.equal(is_changed, time_mask[:, :, None] | mel_mask[:, None])
    assert 4 < time_mask.sum(1).max() <= 8
    assert 3 < mel_mask.sum(1).max() <= 6


def test_shift_keeps_all_frames_and_crop_keeps_a_contiguous_segment():
    assert torch.equal(apply_augmentations(create_time_ramps(), shift=True)[0].sort(1).values, create_time_ramps())
    cropped = apply_augmentations(create_time_ramps(), crop=0.5)[0]
    assert cropped.shape == (16, 25, 10)
    assert (cropped.diff(dim=1) == 1).all()


def test_mixing_adds_power_and_takes_the_union_of_tags():
    mixed, targets = apply_augmentations(torch.full((4, 5, 3), -20.0), mix=1)
    assert torch.allclose(mixed, torch.tensor(-20 + 3.0103), atol=1e-3)
    assert targets.sum(1).tolist() == [2] * 4


def test_mixing_with_silence_is_finite_and_single_label_targets_sum_to_one():
    features = torch.cat([torch.full((2, 5, 3), -100.0), torch.full((2, 5, 3), 40.0)])
    mixed, targets = apply_augmentations(features, multilabel=False, mix=1)
    assert mixed.isfinite().all()
    assert torch.allclose(targets.sum(1), torch.ones(4))


def test_tempo_change_is_constant_per_clip_and_within_the_limit():
    features = torch.arange(50.0)[None, :, None].expand(500, 50, 1)
    speeds = apply_augmentations(features, tempo=0.3)[0][:, :30, 0].diff()
    assert torch.allclose(speeds, speeds[:, :1], atol=1e-4)
    assert (speeds.log().min(), speeds.log().max()) == pytest.approx((-0.3, 0.3), abs=0.01)


def test_pitch_shift_moves_every_band_by_the_same_offset():
    shifted, _ = apply_augmentations(torch.arange(40.0).expand(500, 1, 40), pitch_bands=6)
    shifts = (shifted - torch.arange(40))[:, 0, 6:-6]
    assert torch.allclose(shifts, shifts[:, :1], atol=1e-4)
    assert (shifts.min(), shifts.max()) == pytest.approx((-6, 6), abs=0.2)


def test_ripple_interpolates_six_points_linearly_and_is_constant_over_time():
    gains = apply_augmentations(torch.full((500, 3, 51), -20.0), ripple_db=4)[0] + 20
    points = gains[:, 0, ::10]
    lines = np.array([np.interp(range(51), range(0, 51, 10), clip) for clip in points])
    assert np.allclose(gains, lines[:, None], atol=1e-4)
    assert (points.min(), points.max()) == pytest.approx((-4, 4), abs=0.05)
    assert np.allclose(np.corrcoef(points.T), np.eye(6), atol=0.2)


@pytest.mark.parametrize("settings", [{"shift": True}, {"crop": 0.3}, {"tempo": 0.5}, {"time_warp": 3}])
def test_frame_targets_move_with_their_features(settings):
    frame_targets = torch.zeros(64, 1, 20)
    frame_targets[:, :, 2:6] = 1
    targets = torch.cat([torch.ones(64, 1, 1), frame_targets], 2)
    features = frame_targets.mT.expand(-1, -1, 8)
    features, new_targets = augment_batch(features, targets, AugmentSettings(**settings), True)
    assert not torch.equal(new_targets[..., 1:7], targets[..., 1:7])
    assert torch.equal(new_targets[:, 0, 1:], features[..., 0].round())
    assert torch.equal(new_targets[..., 0], new_targets[..., 1:].amax(2))  # cropping out the event removes its label


def test_mixup_interpolates_frame_targets_and_leaves_unknown_ones_unknown():
    targets = torch.rand(16, 1, 11).round()
    targets[:, :, -1] = torch.nan
    features, mixed = augment_batch(targets[..., 1:].mT.nan_to_num(), targets, AugmentSettings(mixup=1), True)
    assert torch.allclose(mixed[:, 0, 1:-1], features[:, :-1, 0]) and mixed[..., -1].isnan().all()


def test_tilt_is_linear_in_decibels_and_within_the_limit():
    tilted, _ = augment_batch(torch.zeros(200, 2, 9), torch.zeros(200, 1), AugmentSettings(tilt_db=6), True)
    assert torch.allclose(tilted, tilted[..., -1:] * torch.linspace(-1, 1, 9), atol=1e-5)
    assert 5.5 < tilted.max() <= 6


def test_a_crop_that_keeps_only_an_events_uncertain_boundary_makes_the_window_unknown():
    targets = torch.tensor([1, 1, torch.nan, 0, 0]).expand(64, 1, 5)
    _, cropped = augment_batch(torch.zeros(64, 4, 8), targets, AugmentSettings(crop=0.5), True)
    assert set(map(tuple, cropped[:, 0].nan_to_num(-1).tolist())) == {(1, 1, -1), (-1, -1, 0), (0, 0, 0)}


def test_a_weak_label_keeps_its_frame_targets_after_mixup():
    targets, frame_logits = torch.tensor([[[0.25, torch.nan, torch.nan]]]), torch.tensor([[[5.0, -5.0]]])
    assert infer_frame_targets(targets, frame_logits).nan_to_num(-1).tolist() == [[[0.25, -1]]]
