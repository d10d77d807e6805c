# Published results. Nothing in this file was measured by Earmark.
sources:
  baseline: DCASE 2019 Task 5 baseline system (Cartwright et al.)
  baseline-2020: DCASE 2020 Task 5 baseline system (Cartwright et al.)
  cui: Cui, Ji, Han and Wang, DCASE 2019 technical report
  kong: Kong et al., arXiv 1904.03476
  adapa: Adapa, DCASE 2019 technical report
  leaderboard: DCASE 2019 Task 5 results
  wang: Wang, Zou, Chong and Wang, the TFNet paper
  acdnet: Mohaimenuzzaman et al., the ACDNet paper
  esresnet: Guzhov et al., the ESResNet paper
  beats: Chen et al., the BEATs paper

# Release, split, level: [system, source, micro AUPRC, micro F1, macro AUPRC].
# The first row is the level's baseline model, which differences are taken from.
task5:
  sonyc-2019:
    validate:
      coarse:
      - ["Baseline, coarse model", baseline, 0.762, 0.674, 0.542]
      - ["Baseline, fine model (the TFSANN paper's row)", cui, 0.742, 0.507, 0.530]
      - ["Kong, CNN9", kong, 0.782, 0.519, 0.628]
      - [TFSANN, cui, 0.802, 0.538, 0.614]
      - ["Adapa 1, the winner (ImageNet weights)", adapa, 0.861, 0.602, 0.702]
      - [Adapa 2 (fitted on validate), adapa, 0.860, 0.740, 0.700]
      fine:
      - ["Baseline, fine model (the TFSANN paper's row)", cui, 0.672, 0.502, 0.427]
      - ["Kong, CNN9", kong, 0.672, 0.371, 0.433]
      - [TFSANN, cui, 0.673, 0.376, 0.465]
      - ["Adapa 1, the winner (ImageNet weights)", adapa, 0.772, 0.489, 0.594]
      - [Adapa 2 (fitted on validate), adapa, 0.784, 0.636, 0.570]
    test:
      coarse:
      - ["Baseline, coarse model", leaderboard, 0.742, 0.664, 0.619]
      - [TFSANN, leaderboard, 0.807, 0.525, 0.674]
      - ["Adapa 1, the winner (ImageNet weights)", leaderboard, 0.860, 0.631, 0.718]
      - [Adapa 2, leaderboard, 0.847, 0.745, 0.723]
      - [Kim_NU_task5_2, leaderboard, 0.825, 0.734, 0.696]
      - [Kim_NU_task5_3, leaderboard, 0.809, 0.730, 0.697]
      - [Bai_NPU_task5_4, leaderboard, 0.782, 0.709, 0.647]
      - [Kong_SURREY_task5_2, leaderboard, 0.777, 0.516, 0.613]
      - [Ng_NTU_task5_4, leaderboard, 0.770, 0.666, 0.660]
      - [Bai_NPU_task5_2, leaderboard, 0.769, 0.701, 0.649]
      - [Ng_NTU_task5_2, leaderboard, 0.767, 0.677, 0.666]
      - [Bai_NPU_task5_1, leaderboard, 0.763, 0.696, 0.618]
      - [Ng_NTU_task5_3, leaderboard, 0.762, 0.671, 0.660]
      - [Kim_NU_task5_1, leaderboard, 0.761, 0.686, 0.653]
      - [Ng_NTU_task5_1, leaderboard, 0.759, 0.670, 0.657]
      - [Gousseau_OL_task5_2, leaderboard, 0.748, 0.639, 0.612]
      - [Gousseau_OL_task5_1, leaderboard, 0.745, 0.667, 0.650]
      - [Bai_NPU_task5_3, leaderboard, 0.680, 0.631, 0.558]
      - [Kong_SURREY_task5_1, leaderboard, 0.674, 0.467, 0.567]
      - [Orga_URL_task5_1, leaderboard, 0.562, 0.557, 0.501]
      fine:
      - ["Baseline, fine model", leaderboard, 0.619, 0.450, 0.531]
      - ["Adapa 1, the winner (ImageNet weights)", leaderboard, 0.751, 0.484, 0.645]
      - [Adapa 2, leaderboard, 0.721, 0.575, 0.622]
  sonyc-2020:
    validate:
      coarse:
      - [Baseline of 2020, baseline-2020, 0.835, 0.739, 0.632]
      fine:
      - [Baseline of 2020, baseline-2020, 0.733, 0.615, 0.528]

# Average precision on validate: Tables 1 and 2 of the TFSANN paper.
tfsann_tags:
  coarse:
    engine: 0.765
    machinery-impact: 0.389
    non-machinery-impact: 0.321
    powered-saw: 0.788
    alert-signal: 0.867
    music: 0.324
    human-voice: 0.946
    dog: 0.103
  fine:
    small-sounding-engine: 0.119
    medium-sounding-engine: 0.543
    large-sounding-engine: 0.679
    engine-of-uncertain-size: 0.135
    rock-drill: 0.239
    jackhammer: 0.168
    hoe-ram: 0.137
    pile-driver: 0.007
    other-unknown-impact-machinery: 0.432
    non-machinery-impact: 0.289
    chainsaw: 0.444
    small-medium-rotating-saw: 0.477
    large-rotating-saw: 0.375
    other-unknown-powered-saw: 0.402
    car-horn: 0.447
    car-alarm: 0.101
    siren: 0.915
    reverse-beeper: 0.771
    other-unknown-alert-signal: 0.208
    stationary-music: 0.293
    mobile-music: 0.060
    ice-cream-truck: 0.007
    music-from-uncertain-source: 0.181
    person-or-small-group-talking: 0.933
    person-or-small-group-shouting: 0.397
    large-crowd: 0.374
    amplified-speech: 0.010
    other-unknown-human-voice: 0.061
    dog-barking-whining: 0.183

# [system, source, pretraining, accuracy in percent by data set]
esc:
- [TFNet, wang, none, {esc10: 95.8, esc50: 87.7, us8k: 88.5}]
- [Piczak CNN, wang, none, {esc10: 80.5, esc50: 64.9, us8k: 73.0}]
- [ACDNet, acdnet, none, {esc10: 96.65, esc50: 87.1, us8k: 84.45}]
- [Human listeners, wang, none, {esc10: 95.7, esc50: 81.3}]
- [ESResNet, esresnet, ImageNet, {esc10: 97.0, esc50: 91.5, us8k: 85.4}]
- [BEATs, beats, AudioSet, {esc50: 98.1}]

# Accuracy in percent: Tables 2 and 3 of the TFNet paper.
tfnet_ablations:
  Conv-block: {esc10: 80.2, esc50: 75.2, us8k: 79.6}
  T-block: {esc10: 82.1, esc50: 79.1, us8k: 80.1}
  F-block: {esc10: 83.4, esc50: 81.8, us8k: 82.3}
  TF-block-a: {esc10: 90.1, esc50: 85.7, us8k: 86.9}
  TF-block-b: {esc10: 93.1, esc50: 86.2, us8k: 87.2}
  No augmentation: {esc10: 93.1, esc50: 86.2, us8k: 87.2}
  Mixup: {esc10: 94.8, esc50: 87.1, us8k: 88.2}
  SpecAugment: {esc10: 94.1, esc50: 86.5, us8k: 88.3}
  Mixup and SpecAugment: {esc10: 95.8, esc50: 87.7, us8k: 88.5}
