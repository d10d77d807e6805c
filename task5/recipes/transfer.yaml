# A small mask head on a frozen Whisper encoder, averaged with `fast`, whose errors differ.
features: {rate: 16000, window: 1024, hop: 160, bands: 128, high_hz: 8000, fill: repeat}
model:
  kind: pretrained
  trunks: [openai/whisper-small]  # whisper-base is faster, and slightly less accurate
  step_seconds: 1
  deviations: true  # the mean alone loses the variation within a frame
  hidden: 256
  dropout: 0.5
  decay: 0.7  # rank pooling over time, so that a short event is not averaged away
epochs: 12
min_steps: 300
batch: 32
learning_rate: 0.001
weight_decay: 2
odds: 2
cpu_bfloat16: true
partner: fast
sample: {steps: 100}
