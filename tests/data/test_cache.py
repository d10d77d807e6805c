import itertools
import os
import pkgutil
import shutil
import time

import pytest
import torch
from support import (
    PAPER,
    TINY_TASK5,
    are_weights_equal,
    load_recipe,
    open_feature_store,
    read_weights,
    run_cli,
    write_noise,
)

from earmark import esc, task5
from earmark.audio.windows import iter_windows
from earmark.data.cache import fill_cache
from earmark.models.features import LogMel
from earmark.runs.recipe_loader import RecipeLoader


def get_entry_times(directory):
    return {path: path.stat().st_mtime_ns for path in directory.rglob("*.f32")}


def test_entries_depend_on_the_file_content_and_the_settings(tmp_path):
    paths = [write_noise(tmp_path / f"{seed}.wav", seed=seed) for seed in range(2)]
    first, entry_times = open_feature_store(paths).read([0, 1]), get_entry_times(tmp_path)
    assert torch.equal(open_feature_store(paths).read([0, 1]), first)
    assert get_entry_times(tmp_path) == entry_times

    times = paths[0].stat()
    os.utime(write_noise(paths[0], seed=7), ns=(times.st_atime_ns, times.st_mtime_ns))
    assert not torch.equal(open_feature_store(paths).read([0]), first[:1])
    assert len(get_entry_times(tmp_path)) == 3
    assert not torch.equal(open_feature_store(paths, PAPER.model_copy(update={"low_hz": 0})).read([1]), first[1:])

    for entry in get_entry_times(tmp_path):
        os.truncate(entry, 1000)
    assert torch.equal(open_feature_store(paths).read([1]), first[1:])


@pytest.mark.parametrize("recipe_directory", [task5.RECIPES, esc.RECIPES])
@pytest.mark.parametrize("name", ["paper", "fast", "transfer"])
def test_a_stored_recipe_finds_the_same_cache(recipe_directory, name):
    recipe = load_recipe(name, recipe_directory, 5)
    reloaded = RecipeLoader(recipe_directory, 5).apply_overrides(recipe, [])
    assert repr(reloaded.model_dump()) == repr(recipe.model_dump())
    assert LogMel(reloaded.features).key == LogMel(recipe.features).key


def test_new_permissions_or_a_restored_copy_do_not_invalidate_entries(tmp_path):
    path = write_noise(tmp_path / "data/a.wav")
    open_feature_store([path])
    entry_times = get_entry_times(tmp_path)
    path.chmod(0o444)
    shutil.copytree("data", "restored", copy_function=shutil.copyfile)
    open_feature_store([path, tmp_path / "restored/a.wav"])
    assert get_entry_times(tmp_path) == entry_times


def test_one_changed_sample_is_detected_with_an_unchanged_mtime(tmp_path):
    path = write_noise(tmp_path / "a.wav")
    before, times = open_feature_store([path]).read([0]), path.stat()
    time.sleep(0.02)  # a tick of the file system's clock
    with path.open("r+b") as file:
        file.seek(50_000)
        file.write(b"\xff\x7f")
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert not torch.equal(open_feature_store([path]).read([0]), before)


def test_eviction_removes_only_expired_least_recently_used_and_partial_files(tmp_path, monkeypatch):
    paths, entries = [write_noise(tmp_path / f"{seed}.wav", seed=seed) for seed in range(5)], []
    for path, days in zip(paths, (40, 3, 5), strict=False):
        open_feature_store([path])
        (entry,) = set(get_entry_times(tmp_path)) - set(entries)
        os.utime(entry, (time.time() - days * 86_400,) * 2)
        entries.append(entry)
    partial_file, unrelated_file = entry.with_name(".0123456789ab.partial"), entry.with_name("notes.f32")
    partial_file.touch()
    unrelated_file.touch()
    os.utime(unrelated_file, (0, 0))
    monkeypatch.setattr("earmark.data.cache_entries._entries_in_use", set())
    open_feature_store(paths[3:4])
    assert [path.exists() for path in (*entries, partial_file, unrelated_file)] == [False, True, True, False, True]
    monkeypatch.setenv("EARMARK_CACHE_GB", str(3.5 * 640 * 64 * 4 / 1e9))
    open_feature_store(paths[4:])
    assert [path.exists() for path in entries] == [False, True, False]


@pytest.mark.parametrize("target", ["earmark.data.cache.iter_windows", "earmark.training.loop.compute_learning_rate"])
def test_the_cache_may_be_deleted_during_a_run(sonyc, finished_run, tmp_path, monkeypatch, target):
    original, calls = pkgutil.resolve_name(target), itertools.count()

    def delete_cache_and_call(*arguments):
        if next(calls) == 5:
            shutil.rmtree(tmp_path / "cache", ignore_errors=True)
        return original(*arguments)

    monkeypatch.setattr(target, delete_cache_and_call)
    run_cli("dev", "--data", sonyc, *TINY_TASK5, "--out", "run")
    assert are_weights_equal(read_weights(tmp_path / "run"), read_weights(finished_run))


def test_a_retry_keeps_the_partial_file_of_another_process(tmp_path, monkeypatch):
    foreign_files = []

    def simulate_concurrent_writer(*arguments):
        if not foreign_files:
            (partial_file,) = tmp_path.glob("cache/**/.*.partial")
            # The other process removes this partial file, and starts its own.
            foreign_files.append(partial_file.rename(partial_file.with_name(f".{'0' * 12}.partial")))
        return iter_windows(*arguments)

    monkeypatch.setattr("earmark.data.cache.iter_windows", simulate_concurrent_writer)
    assert len(open_feature_store([write_noise(tmp_path / "clip.wav", 1, 32_000)])) == 1
    assert foreign_files[0].exists()


def test_batched_extraction_keeps_windows_and_errors_with_their_recordings(tmp_path):
    paths = [write_noise(tmp_path / f"{seed}.wav", seconds, seed=seed) for seed, seconds in enumerate([30, 1, 20, 10])]
    (damaged := tmp_path / "damaged.wav").write_text("no sound")
    extractor = LogMel(PAPER)
    extractor.batch_size = 3
    (error,) = fill_cache([paths[0], damaged, *paths[1:]], extractor)
    assert "damaged.wav" in error
    assert len(get_entry_times(tmp_path)) == 4
    windows = [window for path in paths for window in iter_windows(path, PAPER)]
    unbatched = [extractor(torch.from_numpy(window.samples)[None]) for window in windows]
    assert torch.equal(open_feature_store(paths).read(range(7)), torch.cat(unbatched))
