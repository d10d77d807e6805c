"""Scores a Task 5 run on validation clips that are attenuated, then quantised to 16 bits as in a recorder.

python -m earmark.benchmarks.level RUN [DECIBELS]
"""

import sys
from pathlib import Path

import pandas as pd
import soundfile

import earmark
from earmark.task5.task import Task5, open_task5_run
from earmark.task5.taxonomy import CLIP_COLUMN


def main(run_directory: str, decibels: str = "20") -> None:
    run, tagger = open_task5_run(Path(run_directory)), earmark.load(run_directory)
    clips = Task5.read(Path(run.manifest.data.path)).stages["dev"].held_out
    for attenuation_db in (0, float(decibels)):
        rows = []
        for name, path in zip(clips.names, clips.sources, strict=True):
            waveform, sample_rate = soundfile.read(path)
            attenuated = (waveform * 10 ** (-attenuation_db / 20) * 2**15).round() / 2**15
            rows.append({CLIP_COLUMN: name, **tagger.scores(attenuated, sample_rate)})
        scores = earmark.score(pd.DataFrame(rows), run.require_file("truth.csv"))
        for level in (level for level in ("coarse", "fine") if level in scores):
            auprc, f1 = scores[level]["micro_auprc"], scores[level]["micro_f1"]
            print(f"{attenuation_db:g} dB down, {level}: {auprc:.4f} {f1:.4f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
