"""Builds a recipe from its file, the recipes that the file names, and overrides."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from earmark.runs.overrides import Settings, parse_overrides
from earmark.runs.recipe import ROLES, CodeOrigin, Recipe, Role, TrainingLength, supports_frame_head
from earmark.utils.documents import normalize_key, normalize_keys, read_yaml
from earmark.utils.errors import EarmarkError

Document = dict[str, Any]
# A built-in recipe's `head: frame`, which gives way to `clip` if an override makes it impossible. A user's is an error.
_DEFAULT_FRAME_HEAD = object()


class _DefaultMinSteps(NamedTuple):
    """A built-in recipe's `min_steps`, which applies unless fewer epochs than its `min_epochs` are requested."""

    steps: object
    min_epochs: float


def _resolve_min_steps(document: Document) -> Document:
    """Return the document with each `_DefaultMinSteps`, including its partner's, replaced by a step count."""
    resolved = dict(document)
    if isinstance(default := document.get("min_steps"), _DefaultMinSteps):
        epochs = TrainingLength.from_document({"epochs": document.get("epochs")}, "The recipe").epochs
        resolved["min_steps"] = 1 if epochs and epochs < default.min_epochs else default.steps
    if isinstance(document.get("partner"), dict):
        resolved["partner"] = _resolve_min_steps(document["partner"])
    return resolved


def _build_recipe(document: Document, source: str) -> Recipe:
    """Return the validated recipe, with each member's `_DEFAULT_FRAME_HEAD` replaced by the head that it supports."""

    def resolve_head(member: Document) -> Document:
        if isinstance(member.get("partner"), dict):
            member = member | {"partner": resolve_head(member["partner"])}
        if member.get("head") is not _DEFAULT_FRAME_HEAD:
            return member
        recipe = Recipe.from_document(member | {"head": "clip"}, source)
        return member | {"head": "frame" if supports_frame_head(dict(recipe)) else "clip"}

    return Recipe.from_document(resolve_head(_resolve_min_steps(document)), source)


def _parse_training_length(document: Document) -> TrainingLength:
    values = {key: value for key, value in _resolve_min_steps(document).items() if key in TrainingLength.model_fields}
    return TrainingLength.from_document(values, "The recipe")


def _merge_documents(base: Document, changes: Document) -> Document:
    """Return `base` with `changes` merged in recursively. A section with a different `kind` is replaced whole."""
    merged = dict(base)
    if changes.get("epochs"):
        merged["steps"] = None  # whichever is given last sets the length
    for key, value in changes.items():
        is_nested = isinstance(merged.get(key), dict) and isinstance(value, dict)
        is_mergeable = is_nested and value.get("kind") in (None, merged[key].get("kind"))
        merged[key] = _merge_documents(merged[key], value) if is_mergeable else value
    return merged


def _diff_documents(base: Document, document: Document) -> Document:
    """Return the values of `document` that differ from `base`, as changes for `_merge_documents`."""
    changed = {key: value for key, value in document.items() if base.get(key) != value}
    for key, value in changed.items():
        if isinstance(value, dict) and isinstance(base.get(key), dict) and value.get("kind") == base[key].get("kind"):
            changed[key] = _diff_documents(base[key], value)
    return changed


def _normalize_document(document: Document) -> Document:
    """Return the document with normalised keys, except those inside an argument of user-defined code."""
    normalized = dict(normalize_keys(document))
    for role, arguments in document.items():
        if normalize_key(role) in ROLES and isinstance(arguments, dict):
            normalized[normalize_key(role)] = {normalize_key(name): value for name, value in arguments.items()}
    return normalized


def _apply_user_code(document: Document, code: Mapping[Role, CodeOrigin]) -> Document:
    """Return the document with `code`. A user-defined network replaces the model, or only a backbone's head."""
    document = document | {"code": {role: origin.model_dump() for role, origin in code.items()}}
    model = document.get("model")
    if "network" in code and not (isinstance(model, dict) and model.get("kind") in ("pretrained", "own")):
        document["model"] = {"kind": "own"}
    if code:
        document["partner"] = None  # a partner would contribute half of each score without the user's code
    if "loss" in code:
        document["label_smoothing"] = 0
    return document


def _is_recipe_name(value: object) -> bool:
    return isinstance(value, str) and value not in ("", "null", "~")


@dataclass(frozen=True)
class RecipeLoader:
    """A loader of one task's recipes, for a data set with a given training clip count and clip length."""

    directory: Path
    seconds: float
    is_sample: bool = False
    clip_count: int = 1
    fallback_directory: Path | None = None  # another task's recipes, for the names that this task lacks
    data_set: str = ""  # chooses among a recipe's `data_sets`

    @property
    def files(self) -> dict[str, Path]:
        directories = filter(None, (self.fallback_directory, self.directory))
        return {path.stem: path for directory in directories for path in directory.glob("*.yaml")}

    @property
    def names(self) -> list[str]:
        return sorted(self.files)

    def load(self, name: str, settings: Settings = (), code: Mapping[Role, CodeOrigin] | None = None) -> Recipe:
        """Return a recipe by name or path.

        Each of these overrides those before it: the data's clip length, the base, the file, its sections, `settings`.
        """
        document = self._apply_settings(_apply_user_code(self._read_document(name), code or {}), settings)
        return _build_recipe(document, f"Recipe {name}")

    def apply_overrides(self, recipe: Recipe, settings: Settings) -> Recipe:
        document = self._apply_settings(self._convert_to_document(recipe), settings)
        return _build_recipe(document, f"Recipe {recipe.name}")

    def rebase_recipe(self, recipe: Recipe, source_loader: RecipeLoader) -> Recipe:
        """Return this loader's built-in recipe, with the changes that `recipe` makes to that of `source_loader`."""
        builtin = source_loader.load(recipe.name)
        changes = _diff_documents(builtin.model_dump(mode="json"), recipe.model_dump(mode="json"))
        document = _merge_documents(self._read_document(recipe.name), changes)
        return _build_recipe(document, f"Recipe {recipe.name}")

    def _convert_to_document(self, recipe: Recipe) -> Document:
        """Return a recipe as a document, with `_DefaultMinSteps` restored if that is the source of its `min_steps`."""
        document = recipe.model_dump(mode="json")
        if recipe.name in self.names:
            with_default = document | {"min_steps": self._read_document(recipe.name).get("min_steps", 1)}
            if _parse_training_length(with_default).min_steps == recipe.min_steps:
                document = with_default
        return document | {"partner": recipe.partner and self._convert_to_document(recipe.partner)}

    def _apply_settings(self, document: Document, settings: Settings) -> Document:
        for key, value, _ in parse_overrides(settings):
            for name in reversed(key.split(".")):
                value = {name: value}
            changes = _normalize_document(value)
            if _is_recipe_name(changes.get("partner")):
                document = document | {"partner": self._read_document(changes["partner"])}
            else:
                document = self._apply_changes(document, changes)
        return document

    def _apply_changes(self, document: Document, changes: Document) -> Document:
        """Merge `changes` into the document, and those to the task or the training length also into its partner.

        The partner is shortened only if the main model is too.
        """
        if isinstance(partner := document.get("partner"), dict):
            length_changes: Document = {key: changes[key] for key in ("steps", "epochs") if key in changes}
            is_partner_shortened = length_changes and self._is_shortened_by(partner, length_changes)
            if is_partner_shortened and not self._is_shortened_by(document, length_changes):
                length_changes = {}
            task_changes = {key: changes[key] for key in ("levels", "targets", "scenes") if key in changes}
            document = _merge_documents(document, {"partner": length_changes | task_changes})
        return _merge_documents(document, changes)

    def _is_shortened_by(self, document: Document, changes: Document) -> bool:
        changed_step_count = _parse_training_length(_merge_documents(document, changes)).count_steps(self.clip_count)
        return changed_step_count < _parse_training_length(document).count_steps(self.clip_count)

    def _read_document(self, name: str, is_base: bool = False) -> Document:
        """Return a built-in recipe or a YAML file, with its `base`, `partner` and sections resolved.

        `base` and `partner` name built-in recipes. With `is_base`, the `sample` section is not applied.
        """
        path, names = self.files.get(name, Path(name)), ", ".join(self.names)
        if not path.is_file():
            raise EarmarkError(f"There is no recipe or file named {name}. Use {names} or a YAML file.")
        document = {"name": path.stem, **_normalize_document(read_yaml(path))}
        if name in self.names and {"min_steps", "epochs"} <= document.keys():
            document["min_steps"] = _DefaultMinSteps(document["min_steps"], float(document["epochs"]))
        if name in self.names and document.get("head") == "frame":
            document["head"] = _DEFAULT_FRAME_HEAD
        for key in ("base", "partner"):
            if _is_recipe_name(referenced_name := document.get(key)):
                if referenced_name not in self.names:
                    raise EarmarkError(f"{path}: {key} is {referenced_name}. Use one of {names}.")
                document[key] = self._read_document(referenced_name, is_base or key == "base")
        sample_changes, base = document.pop("sample", {"steps": 100}), document.pop("base", None)
        if not isinstance(base, dict):
            base = {"features": {"seconds": self.seconds}}
        sections = document.pop("data_sets", {})
        if not (isinstance(sections, dict) and all(isinstance(section, dict) for section in sections.values())):
            raise EarmarkError(f"{path}: data_sets must give values under each name, as in us8k: {{epochs: 10}}.")
        document = self._apply_changes(self._apply_changes(base, document), sections.get(self.data_set, {}))
        if self.is_sample and not is_base and isinstance(sample_changes, dict):
            return _merge_documents(document, sample_changes)
        return document
