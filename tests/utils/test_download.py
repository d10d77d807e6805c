import hashlib
import io
import tarfile
import time
import zipfile
from types import SimpleNamespace

import pytest
from support import TINY_TASK5, run_cli, run_cli_expecting_error, run_python

from earmark import EarmarkError, __version__
from earmark.data import sources
from earmark.utils.download import RemoteFile, install_files


def build_tar_gz(add_members):
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode="w:gz", compresslevel=1) as archive:
        add_members(archive)
    return content.getvalue()


def serve_sonyc(server, sonyc, monkeypatch):
    server.files = {
        "annotations.csv": (sonyc / "annotations.csv").read_bytes(),
        "audio-dev.tar.gz": build_tar_gz(lambda tar: [tar.add(sonyc / name, name) for name in ("train", "validate")]),
        "audio-eval.tar.gz": build_tar_gz(lambda archive: archive.add(sonyc / "audio-eval", "audio-eval")),
    }
    source = sources.RemoteDataset(credit="", url=server.url, clips=86, files=dict.fromkeys(server.files, ""))
    monkeypatch.setattr(sources, "load_sources", lambda: {"sonyc": source})


def test_dataset_is_downloaded_once_and_found_by_dev(server, sonyc, tmp_path, monkeypatch):
    serve_sonyc(server, sonyc, monkeypatch)
    run_cli("download", "sonyc")
    run_cli("download", "sonyc")
    assert len(server.starts) == 3
    assert [path.name for path in (tmp_path / "data").iterdir()] == ["sonyc"]
    assert str(tmp_path / "data/sonyc") in run_cli("dev", *TINY_TASK5).err


def test_download_with_missing_clips_is_not_installed(server, sonyc, tmp_path, monkeypatch):
    serve_sonyc(server, sonyc, monkeypatch)
    server.files["audio-eval.tar.gz"] = build_tar_gz(lambda archive: None)
    assert "79 clips" in run_cli_expecting_error("download", "sonyc")
    assert not (tmp_path / "data/sonyc").exists()


def test_killed_download_resumes_from_its_last_byte(server, tmp_path):
    server.files, server.stop_at = {"annotations.csv": bytes(range(256)) * 4000}, 500_000
    process = run_python("-m", "earmark_cli", "download", "sonyc", "--mirror", server.url, wait=False)
    partial_path, deadline = tmp_path / "data/.sonyc.download/annotations.csv.part", time.monotonic() + 30
    while not (partial_path.exists() and partial_path.stat().st_size > 300_000) and time.monotonic() < deadline:
        time.sleep(0.01)
    process.kill()
    process.wait()
    server.stop_at, received_size = None, partial_path.stat().st_size
    assert "404" in run_cli_expecting_error("download", "sonyc", "--mirror", server.url)
    assert server.starts[:2] == [0, received_size]
    assert (partial_path.parent / "content/annotations.csv").read_bytes() == server.files["annotations.csv"]


def install_from(server, name, directory, md5=None):
    install_files([RemoteFile(name, f"{server.url}/{name}", md5)], directory, lambda directory: None)


def test_dropped_download_restarts_if_the_server_ignores_range_requests(server, tmp_path):
    content = bytes(range(256)) * 1000
    server.files, server.stop_at, server.resumes = {"a": content}, 100_000, False
    server.disconnect.set()
    with pytest.raises(EarmarkError, match="to resume"):
        install_from(server, "a", tmp_path / "set")
    server.stop_at = None
    install_from(server, "a", tmp_path / "set", hashlib.md5(content).hexdigest())
    assert (tmp_path / "set/a").read_bytes() == content


def test_wrong_checksum_is_rejected(server, tmp_path):
    server.files = {"a": b"changed"}
    with pytest.raises(EarmarkError, match="checksum"):
        install_from(server, "a", tmp_path / "set", "0" * 32)
    assert not (tmp_path / "set").exists()


@pytest.mark.parametrize("case", ["parent", "absolute", "link", "zip", "huge", "truncated"])
def test_unsafe_archive_is_rejected(server, tmp_path, monkeypatch, case):
    member = tarfile.TarInfo({"parent": "../../escaped", "absolute": str(tmp_path / "escaped")}.get(case, "a"))
    member.size = 5_000_000 if case == "huge" else 0
    if case == "link":
        member.type, member.linkname = tarfile.SYMTYPE, str(tmp_path)
    name, content = "a.tar.gz", build_tar_gz(lambda tar: tar.addfile(member, io.BytesIO(bytes(member.size))))
    if case == "zip":
        with zipfile.ZipFile(stream := io.BytesIO(), "w") as archive:
            archive.writestr("../../escaped", "")
        name, content = "a.zip", stream.getvalue()
    monkeypatch.setattr("earmark.utils.download.ALWAYS_ALLOWED_BYTES", 2_000_000)
    server.files = {name: content[:-6] if case == "truncated" else content}
    with pytest.raises(EarmarkError, match="cannot be unpacked"):
        install_from(server, name, tmp_path / "set")
    assert not (tmp_path / "escaped").exists()
    assert not (tmp_path / "set").exists()


def test_every_source_is_well_formed():
    datasets = sources.load_sources()
    assert set(datasets) == {"sonyc", "sonyc-v2", "esc50", "us8k"}
    assert [len(checksum) for checksum in datasets["sonyc-v2"].files.values()] == [32] * 21


def test_retries_follow_retry_after_and_are_limited(server, tmp_path, monkeypatch):
    delays = []
    monkeypatch.setattr("urllib3.util.retry.time", SimpleNamespace(sleep=delays.append))
    server.files, server.error_statuses = {"a": b"content"}, [429, 503, 502]
    install_from(server, "a", tmp_path / "set")
    assert ((tmp_path / "set/a").read_bytes(), delays) == (b"content", [7, 7, 7])
    assert server.agents == {f"earmark/{__version__}"}
    server.error_statuses = [500] * 6
    with pytest.raises(EarmarkError, match="500"):
        install_from(server, "a", tmp_path / "other")


def test_mirror_without_a_url_scheme_is_rejected():
    assert "Start it with https://" in run_cli_expecting_error("download", "sonyc", "--mirror", "mirror.invalid/sonyc")
