# Each data set's URL, each file's MD5 where one is known, and the clip count and tables to verify after unpacking.
# The checksums are those that other projects' loaders list; they have not been checked against the hosts.
sonyc:
  credit: SONYC-UST v0.4, by Cartwright et al. CC BY 4.0.
  url: https://zenodo.org/records/3338310/files
  clips: 3068
  files:
    annotations.csv:
    dcase-ust-taxonomy.yaml:
    audio-dev.tar.gz:
    audio-eval.tar.gz:
sonyc-v2:
  credit: SONYC-UST v2.3, by Cartwright et al. CC BY 4.0.
  url: https://zenodo.org/records/3966543/files
  clips: 18510
  files:
    audio-0.tar.gz: bbb4dbae7d2e58e18d24878b9ee1eb51
    audio-1.tar.gz: 7c369ff37ac6a1fdd8493fdffe62e0a1
    audio-2.tar.gz: 412241c063d7f196953d3dd1c44aeb5e
    audio-3.tar.gz: d2a872392d95993a2c238d305b940812
    audio-4.tar.gz: b15b0e0cb3f8584259ef0d24293a9be3
    audio-5.tar.gz: de745f887067433757a2f2c8f99f99bb
    audio-6.tar.gz: b0286c67468369d66336f6f5ddede31f
    audio-7.tar.gz: ff300183ab7a9d3f2f74c3b730ffeb52
    audio-8.tar.gz: 7be76b821fa6dbe20f6b50ca440e1024
    audio-9.tar.gz: 959f7edfbb26eadad9865069f38aa9dd
    audio-10.tar.gz: 84e94de273666c537a3e6b709ee88d9b
    audio-11.tar.gz: 44fe1f43121a7d1178aa0cdf7477793b
    audio-12.tar.gz: a7eb21011f460b5ac289f8e285e875ab
    audio-13.tar.gz: 27945a8b1008eec787f97213164951e6
    audio-14.tar.gz: fb8c7d81c3bde3a0c86c1e55e6a85a24
    audio-15.tar.gz: f6af9b65d876ef96d199b9e5f0473cb9
    audio-16.tar.gz: e8337c61a90c30989d500f950fbe443a
    audio-17.tar.gz: 3e47e85eb4564a30fe7f442ee97ec7b9
    audio-18.tar.gz: c6b2ef4d0d5b7269d465c469cdbbdc4b
    annotations.csv: 70b507b15bb4cfcce4870925302f276b
    dcase-ust-taxonomy.yaml: 6c1cca1c4c383a6ebb0cb71cb74fe3a9
esc50:
  credit: ESC-50, by Karol J. Piczak. CC BY-NC 3.0; its ESC-10 subset is CC BY 3.0.
  url: https://github.com/karolpiczak/ESC-50/archive
  clips: 2000
  files:
    33c8ce9eb2cf0b1c2f8bcf322eb349b6be34dbb6.zip:  # GitHub's archives are not the same bytes each time
  tables:
    esc50.csv: 54a0d0055a10bb7df84ad340a148722e
us8k:
  credit: UrbanSound8K, by Salamon, Jacoby and Bello. CC BY-NC 3.0.
  url: https://zenodo.org/records/1203745/files
  clips: 8732
  files:
    UrbanSound8K.tar.gz: 9aa69802bbf37fb986f71ec1483a196e
  tables:
    UrbanSound8K.csv: 5015c37ce7d54c0bb8cd40a0b5ee2074
