# Task 5's `fast` network on shorter frames, trained on scenes so that it can predict no class. No pretraining.
features: {rate: 32000, window: 1024, hop: 500, bands: 64, low_hz: 50, high_hz: 14000}
model:
  kind: tfsann
  lean: true
  widths: [16, 32, 32, 64, 64, 128, 128, 192, 192]
  strides: [[2, 1], [2, 2], [1, 1], [2, 2], [1, 1], [2, 2], [1, 1], [2, 1]]
  decay: 0.85
scenes: {per_sound: 10}
augment: {shift: true, gain_db: 15, tilt_db: 6, masks: 2, mask_frames: 8, mask_bands: 8}
epochs: 8
min_steps: 300
batch: 32
optimizer: muon
learning_rate: 0.006
weight_decay: 0.7
cpu_bfloat16: true
