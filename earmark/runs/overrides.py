"""Overrides of recipe keys: parsed from `--set`, `--sweep` or Python values, and derived from how recipes differ."""

import json
import re
import textwrap
from collections.abc import Collection, Iterable, Mapping, Sequence
from os import PathLike, fspath
from typing import Any, NamedTuple

from pydantic import BaseModel

from earmark.runs.recipe import Recipe, supports_frame_head
from earmark.utils.documents import normalize_key, parse_yaml
from earmark.utils.errors import EarmarkError, find_duplicates

MAX_VALUE_LENGTH = 48


class Override(NamedTuple):
    """A new value for a dotted key. `text` shows the value in a sweep's table."""

    key: str
    value: Any
    text: str

    @classmethod
    def from_text(cls, key: str, text: str) -> Override:
        if "," in text and not re.match(r"""\s*([\[{]|["']\D)""", text):
            raise EarmarkError(
                f"--set {key}={text} is unclear. Write a number with a point, as 0.1, and a list as [a, b]."
            )
        return cls(normalize_key(key), parse_yaml(text, f"--set {key}"), text)

    @classmethod
    def from_value(cls, key: str, value: Any) -> Override:
        """Return the override for a Python value, which may contain paths and NumPy or torch values at any depth."""
        is_plain = isinstance(value, str) and (not value or value.replace("-", "_").isidentifier())
        text = value if is_plain else json.dumps(value, default=_convert_to_builtin)
        return cls(normalize_key(key), _convert_to_document(value), text)


Settings = Mapping[str, Any] | Sequence[str | Override]  # as {"model.decay": 0.9}, or as ["model.decay=0.9"]
SweepSettings = Mapping[str, Iterable[Any]] | Sequence[str]  # as {"epochs": [20, 40]}, or as ["epochs=20,40"]
Grid = dict[str, list[Override]]  # the values of each swept key


def _convert_to_builtin(value: Any) -> Any:
    """Return a path as a string, and an array or tensor as a list or scalar."""
    return fspath(value) if isinstance(value, PathLike) else value.tolist()


def _convert_to_document(value: Any) -> Any:
    """Return `value` in the form that a recipe file has, with every scalar as text, so one schema validates both."""
    if isinstance(value, dict):
        return {str(key): _convert_to_document(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_convert_to_document, value))
    if isinstance(value, int | float | None):
        return json.dumps(value)
    return value if isinstance(value, str) else _convert_to_document(_convert_to_builtin(value))


def parse_overrides(settings: Settings | None) -> list[Override]:
    if isinstance(settings, Mapping):
        return [Override.from_value(key, value) for key, value in settings.items()]
    items = [settings] if isinstance(settings, str) else settings or ()
    return [
        Override.from_text(*_split_assignment(item, "--set", "steps=100")) if isinstance(item, str) else item
        for item in items
    ]


def parse_grid(sweep: SweepSettings | None, overrides: Sequence[Override]) -> Grid:
    """Return the values of each swept key. `overrides` are the fixed settings, which must not repeat one."""
    axes = []
    if isinstance(sweep, Mapping):
        for key, values in sweep.items():
            is_list = isinstance(values, Iterable) and not isinstance(values, str)
            axes.append([Override.from_value(key, value) for value in values] if is_list else [])
            if not axes[-1]:
                raise EarmarkError(f"The sweep needs a list of values for {key}, as in {{'epochs': [20, 40]}}.")
    else:
        for item in [sweep] if isinstance(sweep, str) else sweep or ():
            key, text = _split_assignment(item, "--sweep", "epochs=20,40")
            axes.append([Override.from_text(key, value) for value in _split_values(text)])
    keys = [axis[0].key for axis in axes]
    if duplicates := find_duplicates([*keys, *{override.key for override in overrides}]):
        raise EarmarkError(f"{duplicates[0]} is swept, and also given again. Give all its values to one --sweep.")
    if "seed" in keys:
        raise EarmarkError("The seed is not a recipe key. Give --seeds N, and optionally the first seed as --seed.")
    return dict(zip(keys, axes, strict=True))


def _split_assignment(assignment: str, option: str, example: str) -> tuple[str, str]:
    key, equals_sign, text = assignment.partition("=")
    if not equals_sign:
        raise EarmarkError(f"{option} {assignment} has no value. Write it as key=value, such as {example}.")
    return key, text


def _split_values(text: str) -> list[str]:
    """Split `text` at the commas that are outside brackets and quotation marks."""
    values, depth = [""], 0
    for token in re.findall(r""""[^"]*"|'[^']*'|.""", text):
        depth += (token in ("[", "{")) - (token in ("]", "}"))
        if token == "," and not depth:
            values.append("")
        else:
            values[-1] += token
    return [value.strip() for value in values]


def _flatten_keys(values: BaseModel | dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return the nested values by dotted key, without those that are None."""
    flattened: dict[str, Any] = {}
    for key, value in dict(values).items():
        if isinstance(value, BaseModel | dict):
            flattened |= _flatten_keys(value, f"{prefix}{key}.")
        elif value is not None:
            flattened[f"{prefix}{key}"] = value
    return flattened


def _flatten_recipe(recipe: Recipe) -> dict[str, Any]:
    """Return the recipe's settings by dotted key. User-defined code is given as FILE@HASH, with a shortened hash."""
    settings = _flatten_keys({key: value for key, value in recipe if key not in ("name", "code")})
    return settings | {role: f"{origin.file}@{origin.hash[:6]}" for role, origin in recipe.code.items()}


def find_varying_keys(recipes: Sequence[Recipe]) -> list[str]:
    """Return the dotted keys that differ among `recipes`, except those that another differing key implies."""
    settings = [_flatten_recipe(recipe) for recipe in recipes]
    keys = dict.fromkeys(key for values in settings for key in values)
    varying_keys = [key for key in keys if any(values.get(key) != settings[0].get(key) for values in settings)]
    implied_keys = {f"partner.{key}" for key in varying_keys}
    if {"steps", "epochs"} & set(varying_keys):
        implied_keys |= {"min_steps", "partner.min_steps", "partner.steps"}
    if all((recipe.head == "frame") == supports_frame_head(dict(recipe)) for recipe in recipes):
        implied_keys.add("head")
    if "model.kind" in varying_keys:
        implied_keys |= {key for key in varying_keys if key.startswith("model.") and key != "model.kind"}
    for section in ("partner", "scenes"):
        if len({getattr(recipe, section) is None for recipe in recipes}) > 1:
            implied_keys |= {key for key in varying_keys if key.startswith(f"{section}.")}
            varying_keys.append(section)
    return [key for key in varying_keys if key not in implied_keys]


def _format_value(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.10g}"
    if isinstance(value, Recipe):
        return value.name
    if not isinstance(value, str):
        value = json.dumps(value, default=lambda model: model.model_dump(exclude_defaults=True))
    return textwrap.shorten(value, MAX_VALUE_LENGTH, placeholder=" ...")


def format_settings(recipe: Recipe, keys: Collection[str]) -> list[str]:
    """Return key=value for each of `keys`. Of `steps` and `epochs`, only the one that sets the length is included."""
    settings = _flatten_recipe(recipe) | {"partner": recipe.partner or "", "scenes": recipe.scenes or ""}
    unused_key = "epochs" if recipe.steps else "steps"
    return [f"{key}={_format_value(settings.get(key, 'default'))}" for key in keys if key != unused_key]
