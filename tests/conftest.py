import re
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch
from support import SHARED, TINY_TASK5, run_cli, unpack_run
from upstream_weights import build_reference_network, serialize_upstream_weights

from earmark.esc.data import LAYOUTS
from earmark.esc.data import write_sample as write_esc_sample
from earmark.models.backbones.efficientat import EfficientAt
from earmark.task5.data import write_sample
from earmark.utils import plots
from earmark.utils.logging import console_handler


def pytest_addoption(parser):
    parser.addoption("--allowed-skips", metavar="REGEX", help="Fail any test that is skipped for another reason.")


def fail_unexpected_skip(report, config):
    pattern = config.getoption("allowed_skips")
    if pattern and report.skipped and not re.search(pattern, reason := report.longrepr[2]):
        report.outcome, report.longrepr = "failed", f"Unexpected skip: {reason}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return fail_unexpected_skip((yield), item.config)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return fail_unexpected_skip((yield), collector.config)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("there is no CUDA device")


@pytest.fixture(scope="session", autouse=True)
def session_home(tmp_path_factory, pytestconfig):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("EARMARK_HOME", str(tmp_path_factory.mktemp("home")))
        patch.delenv("EARMARK_RUN_SH", raising=False)
        # Graphs compiled here refer to the tests' modules, and a user's run that found one would print tracebacks.
        patch.setenv("TORCHINDUCTOR_CACHE_DIR", str(pytestconfig.cache.mkdir("compiled")))
        # No test may reach a real host.
        patch.setattr("earmark.models.backbones.audioset.RELEASE_URL", "nowhere://offline")
        patch.setattr(console_handler, "is_fallback", False)  # pytest adds handlers to the root logger
        patch.setattr("earmark.evaluation.bootstrap.RESAMPLE_COUNT", 40)
        for name in ("render_png", "draw_masks"):  # they would take most of a tiny run
            patch.setattr(f"earmark.evaluation.figures.{name}", lambda *arguments: b"")
        yield


@pytest.fixture(autouse=True)
def empty_home(tmp_path, monkeypatch):
    monkeypatch.setenv("EARMARK_HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def sonyc(tmp_path_factory):
    """A tiny data set in the v0.4 layout that is not taken for the sample. Copy it before changing it."""
    directory = tmp_path_factory.mktemp("data") / "my städte"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("earmark.task5.data.SAMPLE_PREFIX", "")
        write_sample(directory, {"train": 64, "validate": 15, "test": 7})
    return directory


@pytest.fixture
def sonyc_copy(sonyc, tmp_path):
    return shutil.copytree(sonyc, tmp_path / "copy")


@pytest.fixture(scope="session")
def esc_data(tmp_path_factory):
    directory = tmp_path_factory.mktemp("data") / "small-esc"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("earmark.esc.data.SAMPLE_PREFIX", "")
        write_esc_sample(LAYOUTS["esc10"], directory, fold_count=3, clips_per_class=1)
    return directory


@pytest.fixture(scope="session")
def trained_run(sonyc, tmp_path_factory):
    """A dev run that has converged on its data. Copy it before changing it."""
    run = tmp_path_factory.mktemp("runs") / "trained"
    run_cli("dev", "--data", sonyc, *TINY_TASK5, "--set", "steps=400", "--out", run)
    return run


@pytest.fixture(scope="session")
def finished_run(sonyc, tmp_path_factory):
    """A short run, after `dev` and `eval`. Copy it before changing it."""
    run = tmp_path_factory.mktemp("runs") / "finished"
    run_cli("dev", "--data", sonyc, *TINY_TASK5, "--out", run)
    run_cli("eval", "--run", run, "--device", "cpu")
    return run


@pytest.fixture
def audioset_weights(tmp_path):
    """The real mn04_as, where commands look for it."""
    if not SHARED.is_dir():
        pytest.skip("../shared/data is missing")
    (tmp_path / "data/weights").mkdir(parents=True)
    return shutil.copy(SHARED / "audioset/mn04_as.safetensors", tmp_path / "data/weights")


@pytest.fixture(scope="session")
def random_weights_content():
    with torch.random.fork_rng([]):
        return serialize_upstream_weights(build_reference_network(0.4))


@pytest.fixture
def random_weights(random_weights_content, tmp_path):
    """An untrained mn04_as in the upstream layout, for tests that do not depend on what AudioSet training adds."""
    (tmp_path / "data/weights").mkdir(parents=True)
    (tmp_path / "data/weights/mn04_as.pt").write_bytes(random_weights_content)


@pytest.fixture
def projection_backbone(random_weights, monkeypatch):
    """Replace EfficientAT's convolutions with a fixed random projection of each frame's log-mel spectrum.

    A head can train on that, and not on untrained convolutions, which average away a sound's frequency.
    """

    def project(network, mel_power, layer_count=1, context_radius=None):
        levels = torch.nn.functional.avg_pool2d(mel_power, (25, 1)).add(1e-2).log()
        generator, widths = torch.Generator().manual_seed(0), network.layer_widths[-layer_count:]
        return [(levels @ torch.randn(128, width, generator=generator) / 20).mT[..., None] for width in widths]

    monkeypatch.setattr(EfficientAt, "forward", project)


@pytest.fixture
def real_figures(monkeypatch):
    for name in ("render_png", "draw_masks"):
        monkeypatch.setattr(f"earmark.evaluation.figures.{name}", getattr(plots, name))


@pytest.fixture
def page():
    """A browser's tab, in which a script's error fails the test."""
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("Chromium is not on the PATH")
    with playwright.sync_playwright() as driver:
        page, errors = driver.chromium.launch(executable_path=chromium).new_page(), []
        page.on("pageerror", lambda error: errors.append(error))
        yield page
    assert not errors


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server, start = self.server, int(self.headers.get("Range", "bytes=0-")[6:-1])
        server.starts.append(start)
        server.agents.add(self.headers["User-Agent"])
        if server.error_statuses:
            self.send_response(server.error_statuses.pop(0))
            self.send_header("Retry-After", "7")
            return self.end_headers()
        if (content := server.files.get(self.path[1:])) is None:
            return self.send_error(404)
        start *= server.resumes
        self.send_response(206 if start else 200)
        self.send_header("Content-Length", str(len(content) - start))
        self.end_headers()
        self.wfile.write(content[start : server.stop_at])
        if server.stop_at:
            server.disconnect.wait(30)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        vars(server).update(
            files={},
            starts=[],
            agents=set(),
            error_statuses=[],
            stop_at=None,
            resumes=True,
            disconnect=threading.Event(),
        )
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.disconnect.set()
        server.shutdown()


@pytest.fixture
def survey_run(tmp_path):
    """A small stored model in `run`, which is the same on every machine."""
    return unpack_run("format-1", tmp_path)
