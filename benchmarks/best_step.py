"""Trains the ESC-10 `paper` recipe, and compares the last step's accuracy with the best step's.

The upstream TFNet code scores the test fold every 100 steps from step 1,000, and reports the maximum. That step is
selected on the test fold, so its accuracy is optimistically biased.

python -m earmark.benchmarks.best_step ESC_DIRECTORY RUN_DIRECTORY [KEY=VALUE ...]
"""

import math
import sys
from dataclasses import replace
from pathlib import Path

from earmark.esc.task import read_dataset
from earmark.runs.history import read_history
from earmark.runs.overrides import parse_overrides
from earmark.training.distributed import DistributedContext
from earmark.training.experiment import Experiment, load_recipe
from earmark.training.loop import ValidationSchedule
from earmark.utils.process import configure_process

FIRST_VALIDATION_STEP, VALIDATION_INTERVAL = 1000, 100


def main(data_directory: str, run_directory: str, *overrides: str) -> None:
    configure_process()
    dataset = read_dataset("esc10", data_directory)
    recipe = load_recipe(dataset, "paper", parse_overrides(overrides), ())
    if (recipe.steps or 0) < FIRST_VALIDATION_STEP:
        sys.exit(f"The recipe's `steps` must be at least {FIRST_VALIDATION_STEP}.")
    experiment = Experiment.prepare(DistributedContext.initialize(), dataset, recipe)
    schedule = ValidationSchedule(VALIDATION_INTERVAL, max_time_fraction=math.inf)
    run = replace(experiment, validation=schedule).run(output_directory=Path(run_directory))
    history = read_history(run)
    is_scored = (history["step"] >= FIRST_VALIDATION_STEP) & (history["step"] % VALIDATION_INTERVAL == 0)
    best_accuracy = history[is_scored].groupby("stage")["accuracy"].max().mean()
    print(f"Last step: {run.read_scores()['accuracy']:.2%}. Mean of each fold's best step: {best_accuracy:.2%}.")


if __name__ == "__main__":
    main(*sys.argv[1:])
