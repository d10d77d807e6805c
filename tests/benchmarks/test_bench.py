import json

import pytest
from support import TINY_TASK5, read_scores, run_cli, run_cli_expecting_error

from earmark import benchmarks
from earmark.benchmarks import inputs


def test_bench_measures_each_stage_in_its_own_process(monkeypatch):
    write_inputs = inputs.write_score_inputs
    monkeypatch.setattr(inputs, "write_score_inputs", lambda path, clip_count: write_inputs(path, clip_count // 100))
    results = json.loads(run_cli("bench", "--json", "--only", "score").out)
    assert list(results) == ["score_443_clips", "score_100000_clips"]
    for result in results.values():
        assert set(result) == {"seconds", "seconds_after_parsing", "peak_mb"}
        assert 20 < result["peak_mb"] < 400  # this process has imported torch, and uses more
    assert "no benchmark group" in run_cli_expecting_error("bench", "--only", "speed")


def test_interleaved_timings_give_medians_and_ratios_to_the_peer(monkeypatch):
    clock, durations = [0], iter([1, 8, 50, 6, 2, 7])  # alternately tag and peer, with one outlier

    def advance_clock():
        clock[0] += next(durations)

    monkeypatch.setattr(benchmarks.time, "perf_counter", lambda: clock[0])
    result = benchmarks.measure_interleaved({"tag": advance_clock, "peer": advance_clock}, 3)
    assert result == pytest.approx({"tag_seconds": 2, "peer_seconds": 7, "tag_times_quicker": 3.5})


def test_dev_and_eval_accept_the_generated_dataset(tmp_path):
    run_cli("dev", "--data", inputs.ensure_sonyc_dataset(tmp_path, 20, test_clip_count=2), *TINY_TASK5, "--out", "run")
    run_cli("eval", "--device", "cpu")
    assert "test" in read_scores("run")
