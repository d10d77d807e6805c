"""Reads and writes YAML, and validates hand-written documents against a schema."""

import difflib
import re
from collections.abc import Hashable
from pathlib import Path
from typing import Any, Self, get_args

import yaml
from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from earmark.utils.errors import EarmarkError, format_bullets
from earmark.utils.files import MEGABYTE, decode_text, read_bytes

MAX_YAML_BYTES = MEGABYTE
MAX_YAML_DEPTH = 32
MAX_YAML_VALUES = 100_000


class TypedLoader(yaml.SafeLoader):
    """A safe loader that rejects a duplicate key instead of silently dropping it."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        keys = set()
        for key, _ in node.value:
            if str(key.value) in keys:
                raise yaml.MarkedYAMLError(problem=f"'{key.value}' is given twice", problem_mark=key.start_mark)
            keys.add(str(key.value))
        return super().construct_mapping(node, deep)


class TextLoader(TypedLoader):
    """A loader that leaves every scalar a string for the schema to convert, so that `No` and `007` stay names."""

    yaml_implicit_resolvers = {}


class QuotingDumper(yaml.SafeDumper):
    """A dumper that also quotes strings that only YAML 1.2 parses as numbers, such as `089` or `1e3`."""

    def ignore_aliases(self, data: Any) -> bool:
        return True


QuotingDumper.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"^[-+]?[\d.]+([eE][-+]?\d+)?$"), list("-+.0123456789")
)
YAML_STYLE: dict[str, Any] = {"Dumper": QuotingDumper, "allow_unicode": True, "width": 120}


def dump_yaml(document: object) -> str:
    return str(yaml.dump(document, sort_keys=False, **YAML_STYLE))


def _check_size(text: str) -> None:
    """Raise YAMLError if `text` exceeds a limit. Values are counted with aliases expanded, and none is constructed."""
    if len(text) > MAX_YAML_BYTES:
        raise yaml.YAMLError(f"it is over the limit of {MAX_YAML_BYTES // MEGABYTE} MB")
    anchor_sizes: dict[str | None, int] = {}
    open_collections: list[tuple[str | None, int]] = []
    value_count = 0
    for event in yaml.parse(text, yaml.SafeLoader):
        value_count += anchor_sizes.get(event.anchor, MAX_YAML_VALUES) if isinstance(event, yaml.AliasEvent) else 1
        if isinstance(event, yaml.ScalarEvent):
            anchor_sizes[event.anchor] = 1
        elif isinstance(event, yaml.CollectionStartEvent):
            open_collections.append((event.anchor, value_count))
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start_count = open_collections.pop()
            anchor_sizes[anchor] = value_count - start_count
        if value_count > MAX_YAML_VALUES or len(open_collections) > MAX_YAML_DEPTH:
            raise yaml.YAMLError(f"it is over the limit of {MAX_YAML_VALUES} values or {MAX_YAML_DEPTH} levels")


def parse_yaml(text: str, source: object, loader: type[TypedLoader] = TextLoader) -> Any:
    try:
        _check_size(text)
        return yaml.load(text, loader)
    except (yaml.YAMLError, ValueError) as error:
        mark = getattr(error, "problem_mark", None)
        line = f", line {mark.line + 1}" if mark else ""
        cause = getattr(error, "problem", None) or error
        raise EarmarkError(f"{source}{line} cannot be read as YAML: {cause}. Correct the file.") from None


def read_yaml(path: Path, loader: type[TypedLoader] = TextLoader) -> dict[str, Any]:
    document = parse_yaml(decode_text(read_bytes(path, MAX_YAML_BYTES), path), path, loader)
    if not isinstance(document, dict):
        raise EarmarkError(f"{path} is not a mapping of `key: value` lines. Check that it is the right file.")
    return document


def normalize_key(key: object) -> str:
    return re.sub(r"[\s-]+", "_", str(key).strip().lower())


def normalize_keys(document: Any) -> Any:
    """Return `document` with keys such as `Learning Rate` and `learning-rate` as `learning_rate`, at any depth."""
    if isinstance(document, list):
        return [normalize_keys(item) for item in document]
    if not isinstance(document, dict):
        return document
    normalized = {normalize_key(key): normalize_keys(value) for key, value in document.items()}
    if len(normalized) < len(document):
        raise EarmarkError(f"A key is given twice, in two spellings, among: {', '.join(document)}. Keep one.")
    return normalized


class Schema(BaseModel):
    """A frozen model that rejects unknown keys, accepts decimal commas, and reads a blank optional value as None."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False, str_strip_whitespace=True, validate_default=True)

    @model_validator(mode="before")
    @classmethod
    def _normalize_values(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        if unknown_keys := [str(key) for key in values if key not in cls.model_fields]:
            matches = difflib.get_close_matches(unknown_keys[0], cls.model_fields, 1)
            hint = f"did you mean {matches[0]}?" if matches else f"the keys are {', '.join(cls.model_fields)}"
            raise ValueError(f"unknown key {', '.join(unknown_keys)}; {hint}")
        normalized = dict(values)
        for key, value in values.items():
            annotation = cls.model_fields[key].annotation
            allowed_types = {annotation, *get_args(annotation)}
            if type(None) in allowed_types and value in ("", "null", "~"):
                normalized[key] = None
            elif float in allowed_types and isinstance(value, str):
                if re.fullmatch(r"[1-9]\d{0,2},\d{3}", value.strip()):
                    raise ValueError(f"{key} is {value}: write {value.replace(',', '')} or {value.replace(',', '.')}")
                normalized[key] = value.replace(",", ".")
        return normalized

    @classmethod
    def from_document(cls, document: object, source: object) -> Self:
        try:
            return cls.model_validate(document)
        except ValidationError as error:
            raise EarmarkError(f"{source} is invalid:{format_bullets(_format_errors(error))}") from None


def _format_errors(error: ValidationError) -> list[str]:
    lines = []
    for details in error.errors():
        if details["type"] == "default_factory_not_called":  # only a consequence of another error
            continue
        line = details["msg"].removeprefix("Value error, ")
        if isinstance(details["input"], str | int | float):
            line += f" (it is {details['input']!r})"
        key_path = ".".join(map(str, details["loc"]))
        lines.append(f"{key_path}: {line}" if key_path else line)
    return lines
