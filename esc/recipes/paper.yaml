# TFNet as the upstream implementation trains it. `paper-text` follows the paper's text, which differs.
features:
  {rate: 44100, window: 1764, hop: 882, bands: 40, low_hz: 50, high_hz: 11025, symmetric: true, scale: unit}
model:
  kind: tfnet
  form: code
  widths: [64, 128, 256, 512]
  block: tf-b
augment:
  in_turn: true  # a batch with mixup, an unaugmented one, then a masked one
  mixup: 0.2
  mixup_gap: [0.35, 0.65]
  masks: 2
  mask_frames: 3
  mask_bands: 3
  mask_fill: lowest
steps: 4500
batch: 32
optimizer: amsgrad
learning_rate: 0.0001
schedule: staircase
decay_factor: 0.9
decay_every: 100
compile: true
sample: {steps: 80, batch: 4, learning_rate: 0.001}
