"""The schema of run.yaml, which records a run's data, recipe and trained models."""

import platform
import re
from importlib import metadata
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

import earmark
from earmark.data import SAMPLE
from earmark.data import UNKNOWN as UNKNOWN  # a task imports it with `Data`
from earmark.models.config import StoredSchema
from earmark.runs.recipe import Recipe
from earmark.utils.documents import Schema
from earmark.utils.files import get_home_directory, hash_values, sanitize_filename
from earmark.utils.logging import logger

RUN_FORMAT = 1
DEFAULT_THRESHOLD = 0.5
SAMPLE_NOTICE = "This is a sample run on generated sound. Its scores say nothing about any real data set."
UNSCORED_NOTICE = (
    "No class has examples from two sources, so nothing was held out, the model cannot be scored, and its thresholds"
    " are 0.5. Add examples from other recordings."
)
Thresholds = dict[str, Annotated[float, Field(ge=0, le=1)]]


def _get_package_versions() -> dict[str, str]:
    libraries = {name: metadata.version(name) for name in ("torch", "torchaudio", "numpy", "soundfile", "soxr")}
    return {"earmark": earmark.__version__, "python": platform.python_version(), **libraries}


class Data(Schema):
    """The identity of a data set. `release` is the name of its official release, or `sample` or `unknown`.

    On the ESC tracks, `stands_for` is the data set that the user requested.
    """

    name: str
    release: str
    stands_for: str = ""
    path: str
    fingerprint: str

    @property
    def is_sample(self) -> bool:
        return self.release == SAMPLE

    @property
    def title(self) -> str:
        return "the generated sample" if self.is_sample else self.name

    @property
    def notices(self) -> list[str]:
        """The warnings to show with every model or score from this data."""
        return [SAMPLE_NOTICE] if self.is_sample else []

    def log_notices(self) -> None:
        for notice in self.notices:
            logger.warning(notice)

    @property
    def partial_fingerprint(self) -> str:
        """The hash of the labels and of excerpts of the audio files, which every Earmark release stores."""
        return re.sub("-[0-9a-f]{24}$", "", self.fingerprint)

    def matches(self, other: Data) -> bool:
        """Return whether both are the same data. Whole files are compared if both fingerprints cover them."""
        is_match = self.fingerprint in (other.fingerprint, other.partial_fingerprint)
        return is_match or other.fingerprint == self.partial_fingerprint


class TrainedStage(Schema):
    """The training statistics of one weights file. `macs` is the multiply-accumulate count to score one window."""

    clips: int
    steps: int
    parameters: int
    device: str
    macs: int | None = None
    seconds: float | None = None


class Manifest(StoredSchema):
    """The content of run.yaml. An ensemble has no recipe, and has a hash of each member's identity in `members`.

    `background` is the class that means no other class is present. `thresholds` has each class's decision threshold.
    `held_out_thresholds` has, for each held-out fold or split, the thresholds that were chosen on the other folds.
    """

    format: Literal[1] = 1
    track: str = Field(pattern=r"^\w+$")
    data: Data
    seed: int
    recipe: Recipe | None
    members: list[str] = Field(default=[], max_length=1000)
    classes: list[str] = Field(min_length=1)
    multilabel: bool
    background: str | None = None
    thresholds: Thresholds = {}
    held_out_thresholds: dict[str, Thresholds] = {}
    stages: dict[str, TrainedStage] = {}
    evaluated_with: Literal["dev", "final"] | None = None
    versions: dict[str, str] = Field(default_factory=_get_package_versions)

    @model_validator(mode="after")
    def _validate_members_and_classes(self) -> Self:
        if bool(self.recipe) == bool(self.members):
            raise ValueError("a run has either a recipe or members")
        if {*self.thresholds, self.background or self.classes[0]} - set(self.classes):
            raise ValueError("background and thresholds must name classes")
        return self

    @property
    def uses_wrap_padding(self) -> bool:
        """Whether a sped-up clip is padded with its own start, as it was for the heads that 0.1.0 trained."""
        return self.versions.get("earmark") == "0.1.0"

    def get_identity(self) -> dict[str, Any]:
        """Return the values that must match for a command to resume this run."""
        recipe = self.recipe.model_dump(mode="json", exclude={"name"}) if self.recipe else {}
        return {"data": self.data.fingerprint, "seed": self.seed, "members": self.members, **recipe}

    def get_default_directory(self, parent: Path | None = None, name: str | None = None) -> Path:
        """Return a directory in `parent`, by default runs/, that is the same only for the same data and settings."""
        name = name or f"{self.track}-{self.data.name}-{self.recipe.name if self.recipe else 'ensemble'}"
        parent, stem = parent or get_home_directory("runs"), sanitize_filename(name.lower())
        legacy_directory, directory = (  # an older run is named after its partial fingerprint
            parent / f"{stem}-{hash_values(self.get_identity() | {'data': fingerprint})[:6]}"
            for fingerprint in (self.data.partial_fingerprint, self.data.fingerprint)
        )
        return legacy_directory if legacy_directory.is_dir() else directory
