"""Each recording counts once, and none is lost."""

import os
import random
import shutil
import time
from itertools import count
from pathlib import Path

import numpy as np
import pytest
import soundfile
from support import run_python, try_cli
from survey_support import (
    NAME,
    SAMPLE_RATE,
    TAG,
    append_chunk,
    assert_same_tables,
    convert_recording,
    generate_samples,
    get_rows,
    read_output,
    run_survey,
    write_recording,
)

from earmark.survey import inference
from earmark.survey.store import Store

pytestmark = pytest.mark.usefixtures("survey_run")


@pytest.fixture
def decoded_files(monkeypatch):
    files, decode = [], inference.decode_float_blocks
    monkeypatch.setattr(
        inference, "decode_float_blocks", lambda path, *rest: files.append(path.name) or decode(path, *rest)
    )
    return files


def get_files():
    return [os.path.relpath(file) for file in read_output("recordings").file]


def overwrite_preserving_time(path, seed=0, samples=None):
    status = path.stat()
    time.sleep(0.01)  # the resolution of the status-change time
    write_recording(path, seed, samples=samples)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def test_second_card_with_the_same_name_size_and_time_also_counts():
    path = write_recording(f"card/{NAME}", 1)
    run_survey("card")
    samples = generate_samples(1)
    samples[5000:9000] //= 2  # outside the partial hash
    for changes in ({"seed": 2}, {"samples": samples}, {"seed": 1}):
        overwrite_preserving_time(path, **changes)
        run_survey("card")
    assert get_files() == [f"card/{NAME}"] * 3
    assert get_rows("hours", "events", "recorded_seconds", tag=TAG) == [(3, 36)]
    assert not Path("out/replaced.csv").exists()


def test_known_moved_and_copied_files_are_not_decoded(decoded_files):
    write_recording(f"cards/{NAME}", 1)
    shutil.copy(f"cards/{NAME}", "cards/copy.wav")
    assert "is a copy of" in run_survey("cards", output="cards/out", review=1).err
    assert "2 file(s): 0 new" in run_survey("cards", output="cards/out").err
    Path("cards/out").rename("out")
    Path("cards/copy.wav").unlink()
    shutil.copytree(Path("cards").rename("moved"), "backup")
    Path(f"moved/{NAME}").rename("moved/renamed.wav")
    run_survey("moved")
    run_survey("backup")
    assert decoded_files == [NAME]
    assert get_files() == ["moved/renamed.wav"]
    assert get_rows("events", "site", "time", tag=TAG) == [("moved", "2026-06-12 06:00:00.000")]


@pytest.mark.parametrize("kind", ["flac", "retagged", "mp3", "24-bit with gain error"])
def test_converted_recording_counts_once(kind):
    path = write_recording(f"cards/{NAME}", 1)
    run_survey("cards")
    if kind == "retagged":
        append_chunk(path, b"iXML", b"<a/>")
    elif " " in kind:
        soundfile.write(path.with_suffix(".flac"), soundfile.read(path)[0] * 0.99997, SAMPLE_RATE, "PCM_24")
    else:
        convert_recording(path, f".{kind}")
    run_survey("cards")
    assert get_files() == [f"cards/{NAME}"]


def test_similar_recordings_with_one_name_in_two_formats_both_count():
    write_recording("cards/a.wav", 1)
    write_recording("cards/a.flac", 141)  # the same tone over other noise
    run_survey("cards")
    assert get_files() == ["cards/a.flac", "cards/a.wav"]


def test_two_sites_that_record_one_event_in_two_formats_both_count():
    write_recording("cards/north/a.wav", 1)
    write_recording("cards/south/a.mp3", 141)
    run_survey("cards")
    assert get_files() == ["cards/north/a.wav", "cards/south/a.mp3"]


def test_lossy_copy_in_another_directory_counts_once():
    samples = generate_samples(1) * np.int16(4)
    write_recording("card/a.wav", 1, samples=samples)
    Path("archive").mkdir()
    soundfile.write("archive/a.mp3", samples, SAMPLE_RATE, compression_level=0)
    run_survey("card", "archive")
    assert get_files() == ["card/a.wav"]


def test_lossless_original_supersedes_its_lossy_copy():
    path = write_recording("cards/a.wav", 1)
    run_survey("cards")
    convert_recording(path, ".mp3")
    for source, target, expected in ((path, "a.wav", "cards/a.mp3"), ("a.wav", path, "cards/a.wav")):
        os.rename(source, target)
        run_survey("cards")
        assert get_files() == [expected]


@pytest.mark.parametrize("byte_count", [9000, 100_000])
def test_complete_copy_replaces_a_removed_preallocated_one(byte_count):
    content = (path := write_recording("cards/a.wav", 1)).read_bytes()
    path.write_bytes(content[:byte_count].ljust(len(content), b"\0"))
    run_survey("cards", "--remove", "cards")
    assert get_files() == []
    path.write_bytes(content)
    run_survey("cards")
    assert get_rows("recordings", "status") == [("ok",)]


@pytest.mark.parametrize("suffix", [".wav", ".flac", ".mp3"])
@pytest.mark.parametrize("fraction", [0.05, 0.6])
def test_half_copied_recording_is_superseded(suffix, fraction):
    path = write_recording(f"cards/20260612_060000{suffix}", 1, 30)
    content = path.read_bytes()
    path.write_bytes(content[: int(fraction * len(content))])
    run_survey("cards")
    assert get_rows("recordings", "status") == [("truncated",)]
    path.write_bytes(content)
    run_survey("cards")
    run_survey("cards", output="fresh")
    assert_same_tables("out", "fresh")


@pytest.mark.parametrize("is_preallocated", [False, True])
def test_incomplete_copy_at_another_path_never_counts(is_preallocated):
    content = write_recording(f"card/{NAME}", 1).read_bytes()
    Path("backup").mkdir()
    Path("backup/copy.wav").write_bytes(content[:100_000].ljust(len(content) * is_preallocated, b"\0"))
    for output, sources in (("out", ["backup", "card"]), ("reversed", ["card", "backup"])):
        for source in sources:
            run_survey(source, output=output)
    assert get_rows("recordings", "site", "seconds", "status") == [("card", 12, "ok")]
    assert_same_tables("out", "reversed")


def test_silent_files_are_distinguished_by_site_and_time():
    silence = np.zeros(5 * SAMPLE_RATE, np.int16)
    for name in (f"north/{NAME}", "north/20260612_070000.wav", f"south/{NAME}"):
        write_recording(f"cards/{name}", 0, samples=silence)
    run_survey("cards")
    Path("cards").rename("archive")
    convert_recording(f"archive/south/{NAME}")
    run_survey("archive")
    path = write_recording(f"mount/{NAME}", 0, samples=silence)
    for site in ("east", "west"):
        overwrite_preserving_time(path, samples=silence)
        run_survey("mount", "--site", site)
    assert list(read_output("recordings").site) == ["north", "north", "south", "east", "west"]


def test_site_option_corrects_a_site_without_decoding(decoded_files):
    write_recording(f"card/{NAME}", 1)
    for options, site in (([], "card"), (["--site", "nort"], "nort"), (["--site", "north"], "north"), ([], "north")):
        run_survey("card", *options)
        assert get_rows("recordings", "site") == [(site,)]
    assert decoded_files == [NAME]
    run_survey(shutil.copytree("card", "other"), "--site", "south")
    assert get_rows("recordings", "site") == [("north",), ("south",)]


def test_removed_recording_stays_out_until_it_is_restored():
    path = write_recording(f"card/{NAME}", 1)
    run_survey("card", "--audacity")
    write_recording(path, 2)
    run_survey("card", "--audacity")
    first_ids = set(read_output("recordings").recording)
    run_survey("--remove", path)
    run_survey("card", "--audacity")
    (remaining,) = read_output("recordings").recording
    assert set(read_output("events").recording) == {remaining}
    assert len(list(Path("out/audacity").iterdir())) == 1
    run_survey("--restore", path)
    assert set(read_output("recordings").recording) == first_ids

    path.unlink()
    assert "matches 2 recordings" in run_survey("--remove", path, expected_status=1).err
    assert "matches no file" in run_survey("--remove", "absent.wav", expected_status=1).err
    run_survey("--remove", remaining)
    assert set(read_output("recordings").recording) == first_ids - {remaining}


def test_killed_process_leaves_no_partial_output_and_resumes():
    for seed in range(3):
        write_recording(f"cards/{seed}.wav", seed)
    script = (
        "import os, pathlib, earmark_cli, earmark.survey.store as store\n"
        "store.COMMIT_INTERVAL_SECONDS, replace = 0, pathlib.Path.replace\n"
        "pathlib.Path.replace = lambda path, to: os._exit(9) if to.name == '1.csv' else replace(path, to)\n"
        "earmark_cli.main()"
    )
    assert run_python("-c", script, "survey", "run", "cards", "--out", "out", "--scores").returncode == 9
    assert os.listdir("out/scores") in (["0.csv"], ["2.csv"])
    assert "0 new" in run_survey("cards", "--scores").err
    assert sorted(os.listdir("out/scores")) == ["0.csv", "1.csv", "2.csv"]
    assert not list(Path("out").rglob("*.partial"))


class FieldSimulator:
    """Applies random operations to the files of two sites, and tracks the distinct recordings that were surveyed."""

    def __init__(self, seed):
        self.random, self.unused_seeds = random.Random(seed), count(100 * seed)
        self.seeds = {}  # of the files that exist, by path
        self.surveyed = {}  # the path that each recording's rows must have, by seed
        self.incomplete_seeds = set()  # whose complete file must not be overwritten before it is surveyed

    def choose_file(self):
        return self.random.choice(sorted(self.seeds))

    def choose_free_path(self, path, stem=None):
        """Return a path at the same site as `path`, in one of its date directories."""
        directories = [Path(*path.parts[:2], date) for date in ("", "2026-06-12", "20260701")]
        paths = [directory / f"{stem or path.stem}{path.suffix}" for directory in directories]
        target = self.random.choice([other for other in paths if not other.exists()] or [None])
        if target:
            target.parent.mkdir(parents=True, exist_ok=True)
        return target

    def add_file(self):
        site, hour = self.random.choice(["north", "south"]), self.random.choice([6, 7])
        if path := self.choose_free_path(Path("cards", site, f"20260612_0{hour}5955.wav")):
            self.seeds[path] = seed = next(self.unused_seeds)
            content = write_recording(path, seed).read_bytes()
            if self.random.random() < 0.3:
                path.write_bytes(content[: len(content) // 2])
                self.update_survey()
                path.write_bytes(content)
                self.incomplete_seeds.add(seed)

    def copy_file(self):
        if target := self.choose_free_path(path := self.choose_file()):
            self.seeds[shutil.copy2(path, target)] = self.seeds[path]

    def move_file(self, stem=None):
        if target := self.choose_free_path(path := self.choose_file(), stem):
            self.seeds[path.rename(target)] = self.seeds.pop(path)

    def rename_file(self):
        self.move_file(f"2026061{self.random.randrange(3, 9)}_120000")

    def convert_file(self):
        path = self.choose_file()
        if not path.with_suffix(suffix := ".flac" if path.suffix == ".wav" else ".wav").exists():
            self.seeds[convert_recording(path, suffix)] = self.seeds[path]
            if self.random.random() < 0.5:
                path.unlink()
                del self.seeds[path]

    def overwrite_file(self):
        path = self.choose_file()
        if self.seeds[path] not in self.incomplete_seeds:
            self.seeds[path] = next(self.unused_seeds)
            overwrite_preserving_time(path, self.seeds[path])

    def interrupt_survey(self):
        """Interrupt a survey at a random database write, and resume it."""
        remaining = count(self.random.randrange(8), -1)

        def wrap(method):
            def interrupt(*arguments):
                if not next(remaining):
                    raise KeyboardInterrupt
                return method(*arguments)

            return interrupt

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("earmark.survey.store.COMMIT_INTERVAL_SECONDS", self.random.choice([0, 1]))
            for name in ("commit", "save_recording", "save_detections", "save_fingerprint", "save_file"):
                patch.setattr(Store, name, wrap(getattr(Store, name)))
            try_cli("survey", "run", "cards", "--out", "out", "--review", 0, "--device", "cpu")

    def update_survey(self):
        run_survey("cards")
        self.incomplete_seeds.clear()
        for path, seed in sorted(self.seeds.items(), key=lambda item: str(item[0])):
            if self.seeds.get(self.surveyed.get(seed)) != seed:
                self.surveyed[seed] = path

    def assert_equal_to_fresh_survey(self):
        """Survey each distinct recording once, under its own date directory so that reused paths can coexist."""
        for directory in ("distinct", "fresh"):
            shutil.rmtree(directory, ignore_errors=True)
        original_files = {}
        for index, (seed, path) in enumerate(self.surveyed.items()):
            copy = write_recording(Path("distinct", path.parts[1], f"{2000 + index}-01-01", path.name), seed)
            original_files[str(copy.resolve())] = str(path.resolve())
        run_survey("distinct", output="fresh")
        for name in ("events", "recordings"):
            table = read_output(name, "fresh")
            table["file"] = table.file.map(original_files)
            table.sort_values(["file", "recording"], kind="stable").to_csv(f"fresh/{name}.csv", index=False)
        assert_same_tables("out", "fresh")


@pytest.mark.parametrize("seed", range(int(os.environ.get("EARMARK_PROPERTY_SEEDS", 5))))
def test_any_history_gives_the_tables_of_one_fresh_survey(seed):
    field = FieldSimulator(seed)
    field.add_file()
    operations = [field.add_file, field.copy_file, field.move_file]
    operations += [field.rename_file, field.convert_file, field.overwrite_file]
    for _ in range(7):
        for operation in field.random.choices(operations, k=field.random.randint(1, 3)):
            operation()
        if field.random.random() < 0.4:
            field.interrupt_survey()
        field.update_survey()
        field.assert_equal_to_fresh_survey()
