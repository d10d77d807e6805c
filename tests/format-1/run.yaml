format: 1
track: task5
data:
  name: sample
  release: sample
  stands_for: ''
  path: /tmp/earmark/data/sample-task5
  fingerprint: ee9b112282056787dc4b5175
seed: 0
recipe:
  name: tiny-task5
  features:
    rate: 16000
    seconds: 10.0
    window: 1024
    hop: 1000
    bands: 32
    low_hz: 50.0
    high_hz: 8000.0
    symmetric: false
    fill: repeat
  model:
    kind: tfsann
    widths:
    - 4
    - 4
    strides:
    - - 2
      - 2
    - - 2
      - 2
    lean: true
    decay: 0.97
  augment:
    shift: true
    crop: 1.0
    tempo: 0.0
    pitch_bands: 0.0
    time_warp: 0
    gain_db: 6.0
    tilt_db: 6.0
    mix: 0.8
    mixup: 0.0
    mixup_gap: false
    masks: 2
    mask_frames: 4
    mask_bands: 2
  levels: both
  targets: verified
  epochs: 45.0
  steps: 20
  min_steps: 300
  batch: 8
  micro_batch: null
  optimizer: muon
  learning_rate: 0.02
  weight_decay: 0.7
  schedule: one-cycle
  decay_factor: 1.0
  decay_every: 1
  label_smoothing: 0.0
  odds: 2.0
  cpu_bfloat16: false
  compile: false
  partner: null
members: []
classes:
- 1-1_small-sounding-engine
- 1-2_medium-sounding-engine
- 1-3_large-sounding-engine
- 1-X_engine-of-uncertain-size
- 2-1_rock-drill
- 2-2_jackhammer
- 2-3_hoe-ram
- 2-4_pile-driver
- 2-X_other-unknown-impact-machinery
- 3-1_non-machinery-impact
- 4-1_chainsaw
- 4-2_small-medium-rotating-saw
- 4-3_large-rotating-saw
- 4-X_other-unknown-powered-saw
- 5-1_car-horn
- 5-2_car-alarm
- 5-3_siren
- 5-4_reverse-beeper
- 5-X_other-unknown-alert-signal
- 6-1_stationary-music
- 6-2_mobile-music
- 6-3_ice-cream-truck
- 6-X_music-from-uncertain-source
- 7-1_person-or-small-group-talking
- 7-2_person-or-small-group-shouting
- 7-3_large-crowd
- 7-4_amplified-speech
- 7-X_other-unknown-human-voice
- 8-1_dog-barking-whining
- 1_engine
- 2_machinery-impact
- 3_non-machinery-impact
- 4_powered-saw
- 5_alert-signal
- 6_music
- 7_human-voice
- 8_dog
multilabel: true
stages:
  dev:
    clips: 160
    steps: 20
    parameters: 453
    device: cpu
  final:
    clips: 208
    steps: 20
    parameters: 453
    device: cpu
evaluated_with: final
versions:
  earmark: '0.1.0'
  python: '3.11.7'
  torch: '2.14.1'
  torchaudio: '2.11.1'
  numpy: '2.4.6'
  soundfile: '0.14.0'
  soxr: '1.2.0'
