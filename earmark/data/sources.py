"""Downloads and verifies the official data sets that sources.yaml lists."""

from pathlib import Path

from earmark.audio.discovery import find_audio
from earmark.utils.documents import Schema, read_yaml
from earmark.utils.download import RemoteFile, install_files
from earmark.utils.errors import EarmarkError
from earmark.utils.files import compute_md5, get_home_directory
from earmark.utils.logging import logger


class RemoteDataset(Schema):
    """An entry of sources.yaml. `files` has the MD5 of each download, and `tables` that of each unpacked table."""

    credit: str
    url: str
    clips: int
    files: dict[str, str]
    tables: dict[str, str] = {}

    def verify(self, directory: Path) -> None:
        if (count := len({path.name for path in find_audio(directory) if path.suffix == ".wav"})) != self.clips:
            raise EarmarkError(f"{directory} has {count} clips, and should have {self.clips}. Download it again.")
        for name, checksum in self.tables.items():
            if checksum not in map(compute_md5, directory.rglob(name)):
                raise EarmarkError(f"{directory} does not have the official {name}. Download it again.")


def load_sources() -> dict[str, RemoteDataset]:
    return {name: RemoteDataset(**entry) for name, entry in read_yaml(Path(__file__).with_suffix(".yaml")).items()}


def download_dataset(name: str, mirror: str | None = None) -> Path:
    source, directory = load_sources()[name], get_home_directory("data") / name
    logger.info(source.credit)
    url = (mirror or source.url).rstrip("/")
    files = [RemoteFile(file, f"{url}/{file}", checksum or None) for file, checksum in source.files.items()]
    install_files(files, directory, source.verify)
    return directory
