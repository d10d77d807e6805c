# TFSANN as published, with the fine and coarse heads on one backbone.
features: {rate: 32000, window: 1024, hop: 500, bands: 64, low_hz: 50, high_hz: 14000, symmetric: true}
model:
  kind: tfsann
  widths: [32, 32, 64, 64, 128, 128, 128, 128]
  decay: 0.9998
targets: mean
steps: 3000
batch: 32
optimizer: amsgrad
learning_rate: 0.001
schedule: staircase
decay_factor: 0.9
decay_every: 200
compile: true
sample: {steps: 150, batch: 4}
