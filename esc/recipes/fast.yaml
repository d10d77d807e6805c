# A smaller TFNet on higher-resolution features, with no pretrained weights.
features: {rate: 32000, window: 1024, hop: 400, bands: 96, low_hz: 50, high_hz: 14000, fill: repeat}
model:
  kind: tfnet
  lean: true
  widths: [32, 64, 128, 256]
  block: tf-b
augment:
  shift: true
  crop: 0.5
  tempo: 0.35  # with pitch_bands, the largest accuracy gain on a small training set
  pitch_bands: 6
  gain_db: 10
  tilt_db: 6
  mixup: 0.4
  masks: 2
  mask_frames: 20
  mask_bands: 10
epochs: 100
min_steps: 300
batch: 32
optimizer: muon
learning_rate: 0.006
weight_decay: 0.2
label_smoothing: 0.1
cpu_bfloat16: true
sample: {steps: 60, batch: 16}
