# A small head on two dissimilar frozen backbones, whose output is computed once for all folds.
features: {rate: 16000, window: 1024, hop: 160, bands: 128, high_hz: 8000, fill: repeat}
model:
  kind: pretrained
  trunks:
    - {name: openai/whisper-small, layers: 8}
    - {name: timm/resnet18.a1_in1k}  # its errors differ from a speech model's
  step_seconds: 1
  speeds: [1, 0.87, 1.15]  # the only augmentation that cached backbone output allows
  hidden: 256
  dropout: 0.3
  decay: 0.9
epochs: 20
min_steps: 300
batch: 32
learning_rate: 0.001
weight_decay: 0.1
label_smoothing: 0.4
cpu_bfloat16: true
sample: {steps: 100}
