import resource
import shutil
import zipfile

from support import run_python


def set_rlimits():
    resource.setrlimit(resource.RLIMIT_AS, (2 << 30, 2 << 30))
    resource.setrlimit(resource.RLIMIT_CPU, (20, 20))


def test_oversized_input_is_rejected_within_memory_and_cpu_limits(finished_run, tmp_path):
    aliases = ["a0: &a0 [x, x]", *(f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]" for n in range(1, 12))]
    code = "!!python/object/apply:os.mkdir [executed]"
    for name, text in {"aliases": "\n".join(aliases), "deep": "[" * 50_000, "code": code}.items():
        (shutil.copytree(finished_run, tmp_path / name) / "run.yaml").write_text(text)
    with open("huge.csv", "wb") as file:
        file.truncate(10 << 30)
    (tmp_path / "sparse.csv").write_text("audio_filename" + ",x" * 4000 + "\na" * 1_000_000)
    (tmp_path / "dense.csv").write_text("file,label\n" + ("," * 99 + "\n") * 510_000)
    (tmp_path / "headerless.txt").write_text("1\t2" + "\tx" * 4000 + "\n1\t2" * 1_000_000)
    (tmp_path / "quotes.txt").write_text("1,2,dog\n1,2," + '"' * 100_000 + "x,y\n")
    with zipfile.ZipFile("bomb.zip", "w", zipfile.ZIP_DEFLATED) as bomb, bomb.open("task5/a", "w") as file:
        for _ in range(300):
            file.write(bytes(1 << 20))
    for expected_message, *arguments in [
        ("limit", "compare", "aliases"),
        ("limit", "compare", "deep"),
        ("cannot be read as YAML", "compare", "code"),
        ("limit", "score", "huge.csv", "huge.csv"),
        ("limit", "score", "sparse.csv", "sparse.csv"),
        ("limit", "train", "dense.csv", "--dry-run"),
        ("limit", "train", "headerless.txt", "--dry-run"),
        ("--column", "train", "quotes.txt", "--dry-run"),
        ("limit", "check", "bomb.zip"),
    ]:
        process = run_python("-m", "earmark_cli", *arguments, preexec_fn=set_rlimits, env={"OPENBLAS_NUM_THREADS": "1"})
        assert process.returncode == 1
        assert expected_message in process.stdout + process.stderr
        assert "Traceback" not in process.stderr
    assert not (tmp_path / "executed").exists()
