"""Benchmarks of each stage and command. Each runs in a separate process, so that its peak memory can be measured."""

import time
from collections.abc import Callable, Mapping
from statistics import median

# The upstream repositories that Earmark is compared with, as subdirectories of `--peers`.
EFFICIENTAT_REPOSITORY, EVALUATOR_REPOSITORY = "EfficientAT", "urban-sound-tagging-baseline"

type Workload = Callable[[], object]
type Measurements = dict[str, float]


def measure_seconds(workload: Workload, repeat_count: int = 1) -> float:
    """Return the minimum wall time of `repeat_count` calls."""
    durations = []
    for _ in range(repeat_count):
        start = time.perf_counter()
        workload()
        durations.append(time.perf_counter() - start)
    return min(durations)


def measure_interleaved(workloads: Mapping[str, Workload], round_count: int) -> Measurements:
    """Run the workloads round-robin, and return each one's median seconds, and its speed-up over any named `peer`."""
    rounds = [{name: measure_seconds(workload) for name, workload in workloads.items()} for _ in range(round_count)]
    medians = {name: median(durations[name] for durations in rounds) for name in workloads}
    result = {f"{name}_seconds": seconds for name, seconds in medians.items()}
    if "peer" in medians:
        result |= {f"{name}_times_quicker": medians["peer"] / medians[name] for name in medians if name != "peer"}
    return result
