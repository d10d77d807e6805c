"""A task as an entrant would add it: machine sounds, named good-N.wav and bad-N.wav, scored by the ROC curve's area."""

from pathlib import Path

import numpy as np
from sklearn.metrics import roc_auc_score

from earmark.data.clips import Clips
from earmark.runs.manifest import UNKNOWN, Data
from earmark.runs.task import Dataset, Metric, Published, Task, held_out_stages


class Machines(Task):
    track = "machines"
    recipes = Path(__file__).parent / "recipes" / "machines"

    @classmethod
    def read(cls, source):
        paths = sorted(source.glob("*/*.wav"))  # in train/ and validate/
        faulty = np.array([[path.name.startswith("bad")] for path in paths], np.float32)
        parts = [path.parent.name for path in paths]
        clips = Clips([path.name for path in paths], paths, parts, faulty, ["faulty"], multilabel=True)
        seconds = max(clips.check())
        data = Data(name=source.name, release=UNKNOWN, path=str(source), fingerprint=clips.fingerprint(faulty))
        return Dataset(cls(data), held_out_stages(clips), seconds)

    def metrics(self, predictions):
        def measure(weights):
            return [roc_auc_score(predictions.truth, predictions.scores, sample_weight=weights)]

        return [Metric("Fault detection", ["AUC"], measure)]

    def published(self, metric, split):
        return [Published("Guessing", "theory", [0.5])]
