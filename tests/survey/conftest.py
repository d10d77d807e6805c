import base64
import io
import zipfile
from pathlib import Path

import pytest


@pytest.fixture
def format_1_survey(survey_run, tmp_path):
    """Unpack `out`, as commit 55e34e7 wrote it, with its marks.csv and its browser's local-storage.json.

    The snippets are emptied. The survey had --calibration 100 and every export, and ran three times over `cards`:
    north/NAME held seed 1 and then seed 2; south/NAME held 25 s and then all 36 s of seed 3, and its labels were
    edited; south/untimed.wav held seed 4 and was converted to FLAC.
    """
    content = base64.b64decode(Path(__file__).with_name("format-1.zip.base64").read_bytes())
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        for name in archive.namelist():
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            Path(name).write_bytes(archive.read(name).replace(b"/tmp/field", bytes(tmp_path)))
