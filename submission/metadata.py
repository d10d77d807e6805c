"""Builds meta.yaml from a run, in the key order of the DCASE skeleton or of a given template, and validates it."""

import re
from collections.abc import Iterable, Iterator
from pathlib import PurePath
from typing import Any

from earmark.models.config import AUDIOSET_BACKBONES, AUDIOSET_URL, EFFICIENTAT_URL
from earmark.runs.recipe import Recipe
from earmark.runs.run import Run
from earmark.runs.task import Challenge
from earmark.submission.team import EMAIL_PATTERN, MAX_ABBREVIATION_LENGTH, Team, to_label_component

Document = dict[str, Any]
Aliases = dict[str, tuple[str, ...]]

SAMPLE_MARK = "SAMPLE, not for submission"
# Other names that DCASE templates give the same keys.
KEY_ALIASES: Aliases = {
    "ensemble_method_subsystem_count": ("ensemble_method_subsystems",),
    "external_data_usage": ("external_data",),
    "institution": ("institute",),
}
REQUIRED_KEY_PATHS = (
    "submission.name",
    "submission.abbreviation",
    "system.description.input_sampling_rate",
    "system.description.machine_learning_method",
)
REQUIRED_AUTHOR_KEYS = ("lastname", "firstname", "email")


def _join_unique(values: Iterable[str]) -> str | None:
    return ", ".join(dict.fromkeys(values)) or None


def _describe_method(recipe: Recipe) -> str:
    """Return the recipe's value for `machine_learning_method`."""
    if user_network := recipe.code.get("network"):
        return f"{user_network.name} on a frozen pretrained trunk" if recipe.backbone_names else user_network.name
    if recipe.backbone_names:
        return f"{'frozen' if recipe.is_frozen else 'fine-tuned'} pretrained trunk with weighted rank pooling"
    return "CNN with time-frequency masks and weighted rank pooling" if recipe.model.kind == "tfsann" else "TFNet"


def _list_pretrained_weights(recipes: list[Recipe]) -> list[dict[str, str | None]]:
    """Return the name and URL of each backbone. A local one is named without its path, which is private."""
    entries: list[dict[str, str | None]] = []
    for name in dict.fromkeys(name for recipe in recipes for name in recipe.backbone_names):
        if name in AUDIOSET_BACKBONES:
            entries.append({"name": f"EfficientAT {name}", "url": EFFICIENTAT_URL})
        elif name.count("/") == 1 and not name.startswith((".", "/", "~")):
            entries.append({"name": name, "url": f"https://huggingface.co/{name}"})
        else:
            entries.append({"name": PurePath(name).name, "url": None})
    return entries


def _round_scores(scores: Any) -> Any:
    if isinstance(scores, dict):
        return {key: _round_scores(value) for key, value in scores.items()}
    return round(scores, 6)


def build_metadata(challenge: type[Challenge], run: Run, team: Team, system_number: int, system_count: int) -> Document:
    """Return the content of meta.yaml for one of a package's systems. `system_number` starts at 1."""
    members, scores = run.list_members(), run.read_scores()
    recipes = [member.recipe for member in members]
    weights = _list_pretrained_weights(recipes)
    augmentations = [method for recipe in recipes for method in recipe.list_augmentations()]
    parameter_count = sum(next(iter(member.manifest.stages.values())).parameters for member in members)
    uses_audioset = any(name in AUDIOSET_BACKBONES for recipe in recipes for name in recipe.backbone_names)
    datasets = [{"name": "AudioSet", "url": AUDIOSET_URL}] if uses_audioset else []
    name = f"{team.name or 'Earmark'} ({' + '.join(recipe.title for recipe in recipes)})"
    abbreviation = team.abbreviation or "Earmark"
    if system_count > 1:
        abbreviation = f"{abbreviation[: MAX_ABBREVIATION_LENGTH - 1]}{system_number}"
    return {
        "submission": {
            "label": f"{team.label}_{challenge.track}_{system_number}",
            "name": f"{SAMPLE_MARK}: {name}" if run.is_sample else name,
            "abbreviation": abbreviation,
            "authors": team.list_author_entries(),
        },
        "system": {
            "description": {
                "input_channels": "mono",
                "input_sampling_rate": _join_unique(f"{recipe.features.rate / 1000:g}kHz" for recipe in recipes),
                "acoustic_features": "log-mel energies",
                "embeddings": _join_unique(str(entry["name"]) for entry in weights),
                "data_augmentation": _join_unique(augmentations),
                "machine_learning_method": _join_unique(map(_describe_method, recipes)),
                "ensemble_method_subsystem_count": len(members) if len(members) > 1 else None,
                "decision_making": "average" if len(members) > 1 else None,
                "external_data_usage": "pretrained weights" if weights else None,
            },
            "complexity": {"total_parameters": parameter_count},
            "external_datasets": [*datasets, *weights],
            "source_code": team.source_code,
        },
        "results": {"development_dataset": _round_scores(challenge.select_results(scores))},
    }


def _add_aliases(document: Document, aliases: Aliases) -> Document:
    """Return `document` with each value also under the aliases of its key."""
    return document | {alias: value for key, value in document.items() for alias in aliases.get(key, ())}


def _list_leaves(value: Any, key_path: str) -> list[tuple[str, Any]]:
    """Return the dotted path and the value of each leaf of nested dicts, whose root is at `key_path`."""
    if isinstance(value, dict):
        return [leaf for key, item in value.items() for leaf in _list_leaves(item, f"{key_path}.{key}".lstrip("."))]
    return [(key_path, value)]


def _clear_leaves(value: Any) -> Any:
    """Return a copy of nested dicts in which every leaf is None."""
    return {key: _clear_leaves(item) for key, item in value.items()} if isinstance(value, dict) else None


def fill_template(template: Document, metadata: Document, aliases: Aliases) -> tuple[Document, list[str]]:
    """Return `template` filled from `metadata`, and a warning for each key that it has no value for.

    The keys of `metadata` that the template lacks come after the template's.
    """
    warnings: list[str] = []

    def fill_node(node: Any, value: Any, key_path: str) -> Any:
        if isinstance(node, list) and node and isinstance(value, list):
            # The template's first entry is an example, so only its keys are kept.
            example = _clear_leaves(node[0])
            return [fill_node(example, item, f"{key_path}[{position}]") for position, item in enumerate(value, 1)]
        if not (isinstance(node, dict) and isinstance(value, dict)):
            return value
        aliased, filled = _add_aliases(value, aliases), {}
        for key, child in node.items():
            child_path = f"{key_path}.{key}".lstrip(".")
            if str(key) in aliased:
                filled[key] = fill_node(child, aliased[str(key)], child_path)
            else:
                filled[key] = child
                for path, leaf in _list_leaves(child, child_path):
                    warnings.append(f"{path} is blank" if leaf in (None, "") else f"{path} keeps the template's value")
        template_keys = set(map(str, node))
        extra = {key: item for key, item in value.items() if template_keys.isdisjoint([key, *aliases.get(key, ())])}
        return filled | extra

    return fill_node(template, metadata, ""), warnings


def _get_nested(document: Any, key_path: str) -> Any:
    """Return the value at a dotted `key_path`, or None if it is missing."""
    for key in key_path.split("."):
        document = document.get(key) if isinstance(document, dict) else None
    return document


def _is_blank(value: Any) -> bool:
    return value is None or not str(value).strip()


def _find_author_errors(authors: Any) -> Iterator[str]:
    if not isinstance(authors, list) or not authors:
        yield "submission.authors must list the authors"
        return
    for position, author in enumerate(authors, 1):
        for key in REQUIRED_AUTHOR_KEYS:
            if _is_blank(value := _get_nested(author, key)):
                yield f"author {position} has no {key}"
            elif not isinstance(value, str):
                yield f"the {key} of author {position} is read as {value!r}; put it in quotes"
            elif key == "email" and not re.match(EMAIL_PATTERN, value):
                yield f"the email of author {position} is not a valid address"
        if all(_is_blank(_get_nested(author, f"affiliation.{key}")) for key in ("institution", "institute")):
            yield f"author {position} has no affiliation.institution"
    if (count := sum(_get_nested(author, "corresponding") is True for author in authors)) != 1:
        yield f"{count} authors are corresponding; exactly one must be"


def _find_score_errors(results: Any, key_path: str) -> Iterator[str]:
    """Yield an error for each AUPRC or F1 value in nested `results` that is not a number from 0 to 1."""
    if isinstance(results, dict):
        for key, value in results.items():
            yield from _find_score_errors(value, f"{key_path}.{key}")
        return
    is_score = isinstance(results, int | float) and 0 <= results <= 1
    if results is not None and not is_score and re.search("auprc|f1", key_path, re.IGNORECASE):
        yield f"{key_path} is {results!r}, not a score from 0 to 1"


def find_metadata_errors(document: Any, label: str) -> Iterator[str]:
    """Yield each error in the parsed meta.yaml of the system whose directory is named `label`."""
    if not isinstance(document, dict):
        yield "it must have the sections submission, system and results"
        return
    if (declared_label := _get_nested(document, "submission.label")) != label:
        yield f"submission.label is {declared_label}, but the directory is {label}"
    yield from (
        f"{key_path} is missing" for key_path in REQUIRED_KEY_PATHS if _is_blank(_get_nested(document, key_path))
    )
    if len(abbreviation := str(_get_nested(document, "submission.abbreviation"))) > MAX_ABBREVIATION_LENGTH:
        yield f"submission.abbreviation '{abbreviation}' is over {MAX_ABBREVIATION_LENGTH} characters"
    yield from _find_author_errors(_get_nested(document, "submission.authors"))
    parameter_count = _get_nested(document, "system.complexity.total_parameters")
    if type(parameter_count) is not int or parameter_count < 0:
        yield f"system.complexity.total_parameters is {parameter_count!r}, not a non-negative integer"
    uses_external_data = _get_nested(document, "system.description.external_data_usage")
    if uses_external_data and not _get_nested(document, "system.external_datasets"):
        yield "external data is used, but system.external_datasets does not declare it"
    if not isinstance(results := _get_nested(document, "results.development_dataset"), dict) or not results:
        yield "results.development_dataset is missing"
    else:
        yield from _find_score_errors(results, "results.development_dataset")


def find_metadata_warnings(document: Any, label: str) -> Iterator[str]:
    """Yield a warning for each request of the organisers that is not met, but does not make the package invalid."""
    if _is_blank(_get_nested(document, "system.source_code")):
        yield "system.source_code is blank. To be ranked in 2019, a system had to be open source."
    authors = _get_nested(document, "submission.authors")
    for author in authors if isinstance(authors, list) else []:
        last_name = to_label_component(str(_get_nested(author, "lastname")))
        is_in_label = to_label_component(label.partition("_")[0]).lower() == last_name.lower()
        if _get_nested(author, "corresponding") is True and not is_in_label:
            yield f"the label should start with the corresponding author's last name, {last_name}."
