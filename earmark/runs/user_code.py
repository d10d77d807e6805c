"""Loads a user-defined network or loss. Only code that the user names is executed, never the copy in a run."""

import inspect
import linecache
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import invalidate_caches
from os import PathLike, fspath
from pathlib import Path
from types import ModuleType
from typing import Any

from earmark.runs.recipe import CodeOrigin, Role
from earmark.runs.user_sources import (
    build_standalone_source,
    find_changed_values,
    find_import_root,
    find_source_file,
    has_relative_import,
    read_local_imports,
    read_source,
)
from earmark.utils.documents import normalize_key
from earmark.utils.errors import USER_MODULE_PREFIX, EarmarkError, format_names
from earmark.utils.files import hash_values

Definition = Callable[..., Any]
CodeReference = str | PathLike[str] | Definition  # FILE:NAME, or the class or function itself


@dataclass(frozen=True)
class UserCode:
    role: Role
    origin: CodeOrigin
    definition: Definition
    files: Mapping[str, str]  # the source of its file, then of the local modules that it imports, by relative path

    @classmethod
    def from_reference(cls, role: Role, reference: CodeReference) -> UserCode:
        if isinstance(reference, str | PathLike):
            return cls._from_file(role, *_parse_reference(role, fspath(reference)))
        if not (inspect.isclass(reference) or inspect.isfunction(reference)) or not reference.__name__.isidentifier():
            raise EarmarkError(
                f"The {role} is an instance of {type(reference).__name__}, or has no name. Give the class or"
                f" function itself, and its arguments as settings, such as {{'{role}.size': 8}}."
            )
        if path := find_source_file(reference):
            code = cls._from_file(role, path, reference.__name__)
        else:
            source, filename = build_standalone_source(reference), f"{reference.__name__}.py"
            location = f"<{filename} {hash_values(source)[:6]}>"
            linecache.cache[location] = len(source), None, source.splitlines(True), location  # for tracebacks
            code = cls._from_source(role, reference.__name__, filename, source, location, find_import_root(reference))
        if changed_names := find_changed_values(reference, code.definition):
            raise EarmarkError(
                f"{format_names(changed_names)} of {reference.__name__} differs from its source, which is what a run"
                f" uses. Reload it if it was edited; or make the value an argument, and set it as {role}.NAME."
            )
        return code

    @classmethod
    def _from_file(cls, role: Role, path: Path, name: str) -> UserCode:
        source = read_source(path)
        return cls._from_source(role, name, path.name, source, str(path.resolve()), path.resolve().parent)

    @classmethod
    def _from_source(
        cls, role: Role, name: str, filename: str, source: str, location: str, import_root: Path
    ) -> UserCode:
        """Execute `source` as a new module, and return its definition `name`. `location` is shown in tracebacks.

        Even a class that is already in memory is rebuilt, so that the executed code is the code that the run records.
        """
        bytecode = compile(source, location, "exec", dont_inherit=True)
        if has_relative_import(source):
            raise EarmarkError(
                f"{location} is run as a script, so it cannot use relative imports. Write: from blocks import X"
            )
        files = {filename: source} | read_local_imports(source, import_root)
        origin = _build_origin(name, files)
        module_name = f"{USER_MODULE_PREFIX}{origin.hash}"
        module = sys.modules[module_name] = ModuleType(module_name)
        module.__file__ = location
        with _use_import_root(import_root, list(files)[1:]):
            exec(bytecode, vars(module))
        if not callable(definition := getattr(module, name, None)):
            names = [key for key, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__]
            raise EarmarkError(f"{location} has no class or function {name}. It has: {format_names(names) or 'none'}.")
        return cls(role, origin, definition, files)

    def has_origin(self, origin: CodeOrigin) -> bool:
        """Return whether the name and source hash match. The filename is ignored, as the file may be renamed."""
        return (self.origin.name, self.origin.hash) == (origin.name, origin.hash)

    def bind_arguments(self, arguments: Mapping[str, Any], positional_names: tuple[str, ...]) -> dict[str, Any]:
        """Return a recipe's `arguments` with the definition's spelling of each name, after checking its signature.

        `positional_names` are the arguments that Earmark passes first, by position.
        """
        signature = inspect.signature(self.definition)
        parameter_names = {normalize_key(name): name for name in signature.parameters}
        keywords = {parameter_names.get(key, key): value for key, value in arguments.items()}
        try:
            signature.bind(*positional_names, **keywords)
        except TypeError as error:
            call = ", ".join([*positional_names, *(f"{key}={value!r}" for key, value in keywords.items())])
            raise EarmarkError(
                f"{self.origin.name}{signature} cannot be called as {self.origin.name}({call}): {error}."
                f" Further arguments come from --set {self.role}.NAME=VALUE."
            ) from None
        return keywords


def load_user_code(
    networks: CodeReference | Iterable[CodeReference] | None,
    losses: CodeReference | Iterable[CodeReference] | None = None,
) -> list[UserCode]:
    def list_references(value: CodeReference | Iterable[CodeReference] | None) -> Iterable[CodeReference]:
        return [value] if isinstance(value, str | PathLike) or callable(value) else value or []

    network_code = [UserCode.from_reference("network", network) for network in list_references(networks)]
    return network_code + [UserCode.from_reference("loss", loss) for loss in list_references(losses)]


def _parse_reference(role: Role, reference: str) -> tuple[Path, str]:
    """Return the path and the name in a FILE:NAME reference."""
    filename, _, name = reference.rpartition(":")
    if not (filename and name.strip().isidentifier()):
        raise EarmarkError(f"--{role} is '{reference}'. Give the file and the name in it, as in --{role} mine.py:Name.")
    path = Path(filename).expanduser()
    if path.suffix == ".ipynb":
        raise EarmarkError(f"{path} is a notebook. Put {name} in a .py file, or pass it to earmark in the notebook.")
    return path, name.strip()


def _build_origin(name: str, files: Mapping[str, str]) -> CodeOrigin:
    (filename, source), *imported = files.items()
    return CodeOrigin(name=name, file=filename, hash=hash_values(source, sorted(imported)))


@contextmanager
def _use_import_root(import_root: Path, filenames: list[str]) -> Iterator[None]:
    """Temporarily put `import_root` first on `sys.path`, as for a script, and force `filenames` to be reimported.

    They may have been edited, or another network may have imported modules with the same names.
    """
    packages = {Path(filename).with_suffix("").parts[0] for filename in filenames}
    saved_modules = {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in packages}
    invalidate_caches()
    sys.path.insert(0, str(import_root))
    saved_bytecode_flag, sys.dont_write_bytecode = sys.dont_write_bytecode, True
    try:
        yield
    finally:
        sys.dont_write_bytecode = saved_bytecode_flag
        sys.modules.update(saved_modules)
        sys.path.remove(str(import_root))
        if filenames and str(import_root) not in sys.path:
            sys.path.append(str(import_root))  # for imports inside functions
