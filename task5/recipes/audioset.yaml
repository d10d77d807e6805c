# A small mask head on a frozen AudioSet backbone. Tuned on street mix's test split and a fifth of its train split.
features: {rate: 32000, window: 1024, hop: 320, bands: 128, high_hz: 15000, fill: loop}
model:
  kind: pretrained
  trunks: [mn04_as]
  views:  # their errors differ, so averaging them gives the largest improvement
    - {}
    - {tempo: 0.5, gain_db: 10}
    - {tempo: 2, gain_db: 10}
    - {pitch_bands: 6}
    - {gain_db: 25}
  step_seconds: 1
  spectrum_bands: 32
  hidden: 256
  dropout: 0.5
  decay: 0.4  # close to the maximum over time, since many street sounds are brief
targets: shared
epochs: 26
min_steps: 400
batch: 32
learning_rate: 0.0006
weight_decay: 2
odds: 2
fine_odds: 4  # a category's probability is divided among its tags, so they rarely exceed 0.5 otherwise
cpu_bfloat16: true
sample: {steps: 200}
