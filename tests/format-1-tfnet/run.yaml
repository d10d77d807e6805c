format: 1
track: esc
data:
  name: sample-esc10
  release: sample
  stands_for: esc10
  path: /tmp/earmark/data/sample-esc50
  fingerprint: 33dd5c8dbe016b3be7afbebb
seed: 0
recipe:
  name: paper
  features:
    rate: 44100
    seconds: 0.4
    window: 1764
    hop: 882
    bands: 8
    low_hz: 50.0
    high_hz: 11025.0
    symmetric: false
    fill: silence
  model:
    kind: tfnet
    widths:
    - 2
    - 3
    block: tf-b
    lean: false
  augment:
    shift: false
    crop: 1.0
    tempo: 0.0
    pitch_bands: 0.0
    time_warp: 5
    gain_db: 0.0
    tilt_db: 0.0
    mix: 0.0
    mixup: 0.3
    mixup_gap: true
    masks: 2
    mask_frames: 4
    mask_bands: 4
  levels: both
  targets: verified
  epochs: null
  steps: 40
  min_steps: 1
  batch: 8
  micro_batch: null
  optimizer: adam
  learning_rate: 0.01
  weight_decay: 0.0
  schedule: staircase
  decay_factor: 0.98
  decay_every: 5
  label_smoothing: 0.0
  odds: 1.0
  cpu_bfloat16: false
  compile: true
  partner: null
members: []
classes:
- voice-0
- voice-1
- voice-2
- voice-3
- voice-4
- voice-5
- voice-6
- voice-7
- voice-8
- voice-9
multilabel: false
stages:
  fold1:
    clips: 80
    steps: 40
    parameters: 909
    device: cpu
evaluated_with: null
versions:
  earmark: '0.1.0'
  python: '3.11.7'
  torch: '2.14.1'
  torchaudio: '2.11.1'
  numpy: '2.4.6'
  soundfile: '0.14.0'
  soxr: '1.2.0'
