# A small mask head on a frozen AudioSet backbone, whose output is computed once for all folds.
features: {rate: 32000, window: 1024, hop: 320, bands: 128, high_hz: 15000, fill: loop}
model:
  kind: pretrained
  trunks: [mn04_as]
  views:
    - {}
    - {gain_db: 25}
    - {pitch_bands: 6, gain_db: 10}
    - {pitch_bands: -6, gain_db: 10}
    - {tempo: 0.7, gain_db: 10}
    - {tempo: 2, gain_db: 10}
  merge_views: true  # more accurate than sampling one view, when a clip has a single sound
  step_seconds: 1.25
  spectrum_bands: 32
  hidden: 256
  dropout: 0.3
  decay: 0.9
epochs: 30
min_steps: 300
batch: 32
learning_rate: 0.001
weight_decay: 0.1
label_smoothing: 0.4
cpu_bfloat16: true
sample: {steps: 100}
data_sets:
  us8k:  # its clips are cut from few recordings, and AudioSet has a tag for every class
    model:
      matches:
        air_conditioner: Air conditioning
        car_horn: Vehicle horn, car horn, honking
        children_playing: Children playing
        dog_bark: Dog
        drilling: Drill
        engine_idling: Idling
        gun_shot: Gunshot, gunfire
        jackhammer: Jackhammer
        siren: Siren
        street_music: Music
