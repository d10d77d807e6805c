"""The Python API leaves the caller's process state unchanged, and reports through `logging`."""

import json

from support import ROOT, run_python, write_noise

from earmark.audio.segments import DecodedAudioCache, Excerpt

PROGRAM = """
import ctypes, gc, json, logging, sys, warnings
import torch, torch._dynamo
import earmark

def get_state():
    loggers = [logging.root, *map(logging.getLogger, ("pypdf", "torch.utils.cpp_extension"))]
    settings = gc.get_threshold(), torch.backends.cudnn.benchmark, torch._dynamo.config.suppress_errors
    return settings, torch.get_num_threads(), [(logger.level, len(logger.handlers)) for logger in loggers]

def train(out):
    print(f"--- {out}", file=sys.stderr)
    return earmark.dev(sys.argv[1], sys.argv[2], out=out, device="cpu", settings={"steps": 2})

symbols, get_symbol = [], ctypes.CDLL.__getitem__
ctypes.CDLL.__getitem__ = lambda library, name: symbols.append(name) or get_symbol(library, name)
state = get_state()
with warnings.catch_warnings(record=True) as caught:
    earmark.load(train("default")).scores(torch.zeros(16_000).numpy(), 16_000)
print(json.dumps([get_state() == state, "mallopt" in symbols, [str(warning.message) for warning in caught]]))
logging.getLogger("earmark").setLevel(logging.WARNING)
train("quiet")
logging.getLogger("earmark").setLevel(logging.INFO)
logging.basicConfig(format="app: %(message)s")
train("configured")
"""


def test_training_changes_no_global_setting_and_its_messages_can_be_filtered_or_redirected(sonyc):
    process = run_python("-c", PROGRAM, sonyc, ROOT / "tests/recipes/tiny-task5.yaml")
    assert process.returncode == 0, process.stderr
    assert json.loads(process.stdout) == [True, False, []]
    _, default, quiet, configured = (section.partition("\n")[2] for section in process.stderr.split("--- "))
    assert default.startswith("Data: ")
    assert quiet == ""
    assert configured.startswith("app: Data: ") and configured.count("Data: ") == 1


def test_cached_audio_is_writable_because_torch_warns_otherwise(tmp_path):
    path = write_noise(tmp_path / "long.flac", seconds=40)
    cache = DecodedAudioCache({path: [(35, 38)]})
    assert all(block.flags.writeable for block, _ in Excerpt(path, 35, 38, cache).iter_blocks())
    cache.close()
