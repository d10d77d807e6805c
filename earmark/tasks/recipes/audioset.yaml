# The AudioSet head as a detector: trained on the frame targets of scenes, with one view so that surveys are fast.
features: {rate: 32000, seconds: 10, window: 1024, hop: 320, bands: 128, high_hz: 15000}
model:
  kind: pretrained
  trunks: [mn04_as]
  views: [{gain_db: 10}]
  context_seconds: 3  # otherwise a short event is also detected in the silence around it
  step_seconds: 0.5
  spectrum_bands: 32
  hidden: 128
  dropout: 0.4
  decay: 0.75  # for head: clip
scenes: {per_sound: 5}
head: frame
epochs: 10
min_steps: 300
batch: 32
learning_rate: 0.001
weight_decay: 1
cpu_bfloat16: true
