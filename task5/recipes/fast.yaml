# TFSANN's masks and rank pooling on a strided backbone, without pretraining. Tuned on street mix's validate split.
# Its frames are twice as long as the paper's, which halves the cost of a training step.
features: {rate: 32000, window: 2048, hop: 1000, bands: 64, low_hz: 50, high_hz: 14000, fill: repeat}
model:
  kind: tfsann
  lean: true  # with input channels for the foreground and the mel band's position
  widths: [16, 32, 32, 64, 64, 128, 128, 192, 192]
  strides: [[2, 1], [2, 2], [1, 1], [2, 2], [1, 1], [2, 2], [1, 1], [2, 1]]
  decay: 0.85
augment:
  shift: true
  tempo: 0.15  # with pitch_bands and ripple_db, so that a recording never gives the same input twice
  pitch_bands: 1.5
  ripple_db: 4
  gain_db: 6
  tilt_db: 6
  mix: 0.8  # street sounds overlap
  masks: 2
  mask_frames: 20
  mask_bands: 8
targets: shared
epochs: 75
min_steps: 300
batch: 32
optimizer: muon  # better than AdamW on a schedule this short
learning_rate: 0.006
weight_decay: 0.7  # strong, with a high learning rate, because the model soon overfits 2,351 clips
odds: 2  # for F1, which is computed at a threshold of 0.5; it does not change the ranking
fine_odds: 4
cpu_bfloat16: true
sample: {steps: 150, batch: 16}
