# TFNet as the paper's text describes it. The mask sizes and mel range are those of the upstream implementation.
features: {rate: 44100, window: 1764, hop: 882, bands: 40, low_hz: 50, high_hz: 11025}
model:
  kind: tfnet
  widths: [64, 128, 256, 512]
  block: tf-b
augment: {mixup: 0.3, mixup_gap: true, time_warp: 5, masks: 2, mask_frames: 4, mask_bands: 4}
steps: 1000
batch: 64
optimizer: adam
learning_rate: 0.01
schedule: staircase
decay_factor: 0.98
decay_every: 5
compile: true
sample: {steps: 40, batch: 8}
