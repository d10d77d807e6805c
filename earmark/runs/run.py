"""The run directory: its manifest, its files, and which run is the latest."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from earmark.runs.manifest import RUN_FORMAT, UNSCORED_NOTICE, Manifest
from earmark.runs.recipe import Recipe, Role
from earmark.runs.user_code import UserCode
from earmark.utils.documents import TypedLoader, dump_yaml, read_yaml
from earmark.utils.errors import EarmarkError
from earmark.utils.files import MEGABYTE, get_home_directory, read_bytes, sanitize_filename, write_file

FINAL_STAGE = "final"  # the stage that also trains on the held-out clips


@dataclass
class Run:
    directory: Path
    manifest: Manifest
    code: Sequence[UserCode] = ()  # only code that the user has passed explicitly may be executed

    @classmethod
    def open(cls, directory: Path, code: Sequence[UserCode] = ()) -> Run:
        path = directory / "run.yaml"
        if not path.is_file():
            raise EarmarkError(f"{directory} is not a run: it has no run.yaml. Name a directory that training created.")
        document = read_yaml(path, TypedLoader)
        if isinstance(document.get("format"), int) and document["format"] > RUN_FORMAT:
            raise EarmarkError(f"{path} has format {document['format']}, from a later Earmark. Upgrade to open it.")
        return cls(directory, Manifest.from_document(document, path), code)

    @classmethod
    def start(cls, directory: Path, manifest: Manifest) -> Run:
        """Create the run, or reopen it if it has the same settings. The caller must hold the directory's lock."""
        if not (directory / "run.yaml").exists():
            if any(not path.name.startswith(".") for path in directory.glob("*")):
                raise EarmarkError(f"{directory} holds other files. Give --out a new or empty directory.")
            run = cls(directory, manifest)
        else:
            run = cls.open(directory)
            if run.manifest.data.matches(manifest.data):  # keep the fingerprint that it was trained with
                data = manifest.data.model_copy(update={"fingerprint": run.manifest.data.fingerprint})
                manifest = manifest.model_copy(update={"data": data})
            stored, requested = run.manifest.get_identity(), manifest.get_identity()
            if changed_keys := [key for key in requested | stored if stored.get(key) != requested.get(key)]:
                raise EarmarkError(
                    f"{directory} holds a run that differs in {', '.join(changed_keys)}."
                    " It is unchanged: give --out another directory."
                )
        run.update(data=manifest.data)
        return run

    def update(self, **changes: Any) -> None:
        """Change fields of the manifest, and write it to run.yaml."""
        self.manifest = self.manifest.model_copy(update=changes)
        write_file(self.directory / "run.yaml", dump_yaml(self.manifest.model_dump(mode="json")))

    @property
    def name(self) -> str:
        return self.directory.resolve().name

    @property
    def is_sample(self) -> bool:
        return self.manifest.data.is_sample

    @property
    def recipe(self) -> Recipe:
        if self.manifest.recipe is None:
            raise EarmarkError(f"{self.directory} is an ensemble, with no recipe of its own. Name one of its members.")
        return self.manifest.recipe

    @property
    def backbones_path(self) -> Path:
        return self.directory / "trunks.safetensors"

    def list_member_directories(self) -> list[Path]:
        """Return where its members are stored. The first member of a recipe is stored in the run's own directory."""
        if self.manifest.recipe:
            return [self.directory, self.directory / "partner"][: len(self.recipe.members)]
        return [self.directory / "members" / str(index + 1) for index in range(len(self.manifest.members))]

    def plan_members(self) -> list[Run]:
        """Return a run for each member of the recipe, without reading or writing any file."""
        manifests = [self.manifest.model_copy(update={"recipe": recipe}) for recipe in self.recipe.members[1:]]
        return list(map(Run, self.list_member_directories(), [self.manifest, *manifests], strict=True))

    def list_members(self) -> list[Run]:
        """Return the single-model runs whose predictions are averaged. Nested ensembles are flattened."""
        members = []
        for directory in self.list_member_directories():
            members += [self] if directory == self.directory else Run.open(directory, self.code).list_members()
        return members

    def get_user_code(self, role: Role) -> UserCode | None:
        """Return the user-defined code for `role`, or None if the recipe has none. Raise unless it is in `code`."""
        if not (origin := self.recipe.code.get(role)):
            return None
        candidates = [code for code in self.code if code.role == role]
        if match := next((code for code in candidates if code.has_origin(origin)), None):
            return match
        is_edited = any(code.origin.name == origin.name for code in candidates)
        reason = "which has been edited since" if is_edited else "and Earmark runs no code unless you name it"
        raise EarmarkError(
            f"{self.directory} was trained with the {role} {origin.name} of {origin.file}, {reason}."
            f" Give --{role} FILE:{origin.name} ({role}= in Python), with the file as it was then."
            f"\nThe run keeps a copy. If you trust it: --{role} {self.directory / role / origin.file}:{origin.name}"
        )

    def check_user_code(self, *roles: Role) -> None:
        """Raise unless `code` has what each member needs for `roles`, and has nothing that no member uses."""
        members = self.list_members()
        for member in members:
            for role in roles:
                member.get_user_code(role)
        origins = [origin for member in members for origin in member.recipe.code.values()]
        for code in self.code:
            if not any(map(code.has_origin, origins)):
                raise EarmarkError(
                    f"{self.directory} was not trained with {code.origin.name} of {code.origin.file}."
                    f" Leave out that --{code.role}, or train with it first."
                )

    def get_weights_path(self, stage: str) -> Path:
        return self.directory / f"{sanitize_filename(stage)}.safetensors"

    def list_inference_stages(self) -> list[str]:
        """Return the final stage if it has weights, or else the dev stage or those of all folds."""
        stages = [stage for stage in self.manifest.stages if self.get_weights_path(stage).exists()]
        if not stages:
            raise EarmarkError(
                f"{self.directory} has no trained weights yet. Run its training command again to finish."
            )
        return [FINAL_STAGE] if FINAL_STAGE in stages else stages

    def require_finished(self) -> None:
        """Raise unless training has stored its scores and, for a refitted detector, its thresholds."""
        manifest, has_scores = self.manifest, (self.directory / "scores.json").is_file()
        is_refitted = FINAL_STAGE in manifest.stages and not manifest.evaluated_with
        if not has_scores or (is_refitted and not manifest.thresholds):
            raise EarmarkError(f"{self.directory} is an unfinished run. Run its training command again to finish it.")

    def require_file(self, name: str, command: str = "its training command") -> Path:
        """Return the path of a file in the run. If it is missing, raise an error that says to run `command`."""
        if not (self.directory / name).is_file():
            raise EarmarkError(f"{self.directory} has no {name} yet. Run {command} first.")
        return self.directory / name

    def read_json(self, name: str, expected_type: type) -> Any:
        path = self.require_file(name)
        with suppress(json.JSONDecodeError, UnicodeError, RecursionError):
            if isinstance(content := json.loads(read_bytes(path, 16 * MEGABYTE)), expected_type):
                return content
        raise EarmarkError(f"{path} is damaged. Delete it and run the training command again.")

    def read_scores(self) -> dict[str, Any]:
        return dict(self.read_json("scores.json", dict))

    @property
    def is_scored(self) -> bool:
        """Whether a finished run had any data to hold out."""
        return bool(self.read_scores().get("scored", True))

    def require_scores(self) -> None:
        """Raise if the run finished without any held-out data to score."""
        if (self.directory / "scores.json").is_file() and not self.is_scored:
            raise EarmarkError(f"{self.directory} has no scores or predictions. {UNSCORED_NOTICE}")

    def write_scores(self, scores: dict[str, Any]) -> None:
        write_file(self.directory / "scores.json", json.dumps(scores | {"sample": self.is_sample}, indent=2) + "\n")

    def mark_latest(self) -> None:
        write_file(get_home_directory("runs") / f".latest-{self.manifest.track}", bytes(self.directory.resolve()))


def _list_newest_first(pattern: str) -> list[Path]:
    """Return the paths in runs/ that match `pattern`, most recently modified first."""
    return sorted(get_home_directory("runs").glob(pattern), key=lambda path: -path.stat().st_mtime_ns)


def list_latest_directories(track: str | None = None) -> list[Path]:
    """Return the directory of the last finished run of `track`, or of every track, newest first."""
    return [Path(marker.read_text("utf-8")) for marker in _list_newest_first(f".latest-{track or '*'}")]


def find_latest_run(track: str | None = None) -> Run | None:
    """Return the run that a training command last finished, in any directory, or else the newest in runs/."""
    directories = list_latest_directories(track) + [path.parent for path in _list_newest_first("*/run.yaml")]
    finished_runs = (Run.open(directory) for directory in directories if (directory / "scores.json").is_file())
    return next((run for run in finished_runs if track in (None, run.manifest.track)), None)
