"""Collects the source that a user-defined class or function depends on, so that any change to it gives a new run."""

import ast
import builtins
import inspect
import re
import site
import symtable
import sys
import textwrap
from collections.abc import Callable, Iterator
from importlib.util import decode_source
from pathlib import Path
from typing import Any

import numpy as np

from earmark.utils.errors import USER_MODULE_PREFIX, EarmarkError
from earmark.utils.files import MEGABYTE, read_bytes

MAX_SOURCE_BYTES = 16 * MEGABYTE
TORCH_FORMATTERS: dict[str, Callable[[Any], str]] = {
    "Tensor": lambda tensor: f"torch.tensor({tensor.tolist()}, dtype={tensor.dtype})",
    "device": lambda device: f"torch.device('{device}')",
    "dtype": str,
}


def _is_installed(path: Path) -> bool:
    """Return whether `path` is in site-packages or the standard library."""
    roots: list[str | Path] = [*site.getsitepackages(), site.getusersitepackages(), Path(inspect.__file__).parent]
    return any(path.resolve().is_relative_to(Path(root).resolve()) for root in roots)


def _is_interactive(definition: Callable[..., Any]) -> bool:
    """Return whether `definition` cannot be imported, because it is in a script, a notebook or a function."""
    has_file = getattr(inspect.getmodule(definition), "__file__", None)
    return definition.__module__ == "__main__" or "<locals>" in definition.__qualname__ or not has_file


def find_source_file(definition: Callable[..., Any]) -> Path | None:
    """Return the file of the user's top-level module that contains `definition`, or None if there is none."""
    if _is_interactive(definition) or "." in definition.__module__ or "." in definition.__qualname__:
        return None
    path = Path(inspect.getfile(definition))
    return None if _is_installed(path) or path.name == "__init__.py" else path


def find_import_root(definition: Callable[..., Any]) -> Path:
    """Return the directory that holds the script or package of `definition`, or else the working directory."""
    package = sys.modules.get(definition.__module__.partition(".")[0])
    if directories := list(getattr(package, "__path__", [])):
        root = Path(directories[0]).parent
    else:
        root = Path(getattr(package, "__file__", None) or "any").resolve().parent
    return Path.cwd() if _is_installed(root) else root


def _iter_imported_names(source: str, package: tuple[str, ...]) -> Iterator[tuple[str, ...]]:
    """Yield each imported name, split at its dots. `from a import b` gives (a, b), as b may be a module."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (tuple(alias.name.split(".")) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) + 1 - node.level] if node.level else ()
            module = node.module.split(".") if node.module else []
            yield from ((*base, *module, alias.name) for alias in node.names)


def read_source(path: Path) -> str:
    """Return the text of a source file, decoded as the interpreter would decode it."""
    try:
        return decode_source(read_bytes(path, MAX_SOURCE_BYTES))
    except SyntaxError, UnicodeError:
        raise EarmarkError(f"{path} is not text that Python can read. Save it as UTF-8.") from None


def has_relative_import(source: str) -> bool:
    return any(isinstance(node, ast.ImportFrom) and node.level for node in ast.parse(source).body)


def read_local_imports(source: str, import_root: Path) -> dict[str, str]:
    """Return the text of each file under `import_root` that `source` imports transitively, by relative path."""
    sources: dict[str, str] = {}
    pending = list(_iter_imported_names(source, ()))
    while pending:
        parts = pending.pop()
        if not parts or parts[0] == "earmark":
            continue
        pending.append(parts[:-1])
        for path in (Path(*parts, "__init__.py"), Path(*parts[:-1], f"{parts[-1]}.py")):
            if path.as_posix() not in sources and (import_root / path).is_file():
                sources[path.as_posix()] = read_source(import_root / path)
                pending += _iter_imported_names(sources[path.as_posix()], path.parent.parts)
    return sources


def _list_functions(definition: Callable[..., Any]) -> list[Any]:
    """Return the function itself, or the methods of a class, unwrapped and only from the same module."""
    members = vars(definition).values() if inspect.isclass(definition) else [definition]
    unwrapped = (inspect.unwrap(member) for member in members if callable(member))
    return [member for member in unwrapped if inspect.isfunction(member) and member.__module__ == definition.__module__]


def _get_source(definition: Callable[..., Any]) -> str:
    try:
        # In a notebook, only a class's methods record which cell defines it.
        if inspect.isclass(definition) and (methods := _list_functions(definition)):
            lines = inspect.findsource(methods[0])[0][vars(definition)["__firstlineno__"] - 1 :]
            return textwrap.dedent("".join(inspect.getblock(lines)))
        return textwrap.dedent(inspect.getsource(definition))
    except OSError, TypeError:
        raise EarmarkError(
            f"The source of {definition.__name__} cannot be found, and a run must keep it. Define it in a .py file."
        ) from None


def _find_global_names(scope: symtable.SymbolTable) -> set[str]:
    names = {symbol.get_name() for symbol in scope.get_symbols() if symbol.is_global() and symbol.is_referenced()}
    return names.union(*map(_find_global_names, scope.get_children()))


def _is_literal(value: object) -> bool:
    if isinstance(value, dict):
        return _is_literal(list(value.items()))
    if isinstance(value, list | tuple):
        return type(value) in (list, tuple) and all(map(_is_literal, value))
    return type(value) in (bool, int, float, str, type(None))


def _format_assignment(name: str, value: object) -> str:
    """Return source code that assigns the constant `value` to `name`, with any import that it needs."""
    value_type = type(value)
    if isinstance(value, np.ndarray | np.generic):
        return f"import numpy\n{name} = numpy.array({value.tolist()}, '{value.dtype}')[()]"
    if value_type.__module__ == "torch" and (formatter := TORCH_FORMATTERS.get(value_type.__name__)):
        return f"import torch\n{name} = {formatter(value)}"
    if not _is_literal(value):
        raise EarmarkError(
            f"Your code uses {name}, a {type(value).__name__} that the run cannot keep a copy of."
            " Build it inside your class, or define both in a .py file."
        )
    return f"{name} = {value!r}"


def _iter_submodule_imports(name: str, value: object, source: str) -> Iterator[str]:
    """Yield imports of the submodules of `value` that `source` uses, which `import package` alone does not load."""
    if inspect.ismodule(value):
        paths = (f"{value.__name__}{path}".split(".") for path in re.findall(rf"\b{name}((?:\.\w+)+)", source))
        module_names = {".".join(parts[:end]) for parts in paths for end in range(2, len(parts) + 1)}
        yield from (f"__import__('{module}')" for module in sorted(module_names & sys.modules.keys()))


def _iter_statements(name: str, value: Any, bound_names: set[str]) -> Iterator[str]:
    """Yield the statements that bind `name` to `value` in a new module, after those of its dependencies."""
    if name in bound_names:
        return
    bound_names.add(name)
    if inspect.ismodule(value):
        yield f"import {value.__name__}" + (f" as {name}" if name != value.__name__ else "")
    elif not (inspect.isclass(value) or inspect.isroutine(value)) or not value.__name__.isidentifier():
        yield _format_assignment(name, value)
    elif not inspect.isbuiltin(value) and (_is_interactive(value) or value.__module__.startswith(USER_MODULE_PREFIX)):
        source, namespace = _get_source(value), dict(vars(inspect.getmodule(value) or sys.modules["__main__"]))
        namespace |= {base.__name__: base for base in getattr(value, "__bases__", ()) if _is_interactive(base)}
        for function in _list_functions(value):
            namespace |= function.__globals__ | dict(inspect.getclosurevars(function).nonlocals)
        global_names = _find_global_names(symtable.symtable(source, name, "exec")) - {value.__name__}
        if unresolved := sorted(global_names - namespace.keys() - vars(builtins).keys()):
            raise EarmarkError(
                f"{name} uses {unresolved[0]}, whose value cannot be found. Make it an argument, and set that."
            )
        for dependency in sorted(global_names & namespace.keys()):
            yield from _iter_statements(dependency, namespace[dependency], bound_names)
            yield from _iter_submodule_imports(dependency, namespace[dependency], source)
        yield f"\n\n{source.rstrip()}\n" + (f"\n{name} = {value.__name__}" if name != value.__name__ else "")
    else:
        yield f"from {value.__module__} import {value.__name__}" + (f" as {name}" if name != value.__name__ else "")


def _collect_constants(definition: Callable[..., Any]) -> dict[str, Any]:
    """Return the literal values among the attributes of `definition` and its functions' globals and defaults."""
    values = dict(vars(definition))
    for function in _list_functions(definition):
        namespace = function.__globals__
        values |= {name: namespace[name] for name in function.__code__.co_names if name in namespace}
        values[f"a default in {function.__name__}"] = [function.__defaults__, function.__kwdefaults__]
    return {name: value for name, value in values.items() if _is_literal(value) and not name.startswith("__")}


def find_changed_values(original: Callable[..., Any], rebuilt: Callable[..., Any]) -> list[str]:
    """Return the names of the constants that were reassigned after definition, or edited in the file since import."""
    rebuilt_constants = _collect_constants(rebuilt)
    return [
        name for name, value in _collect_constants(original).items() if repr(rebuilt_constants.get(name)) != repr(value)
    ]


def build_standalone_source(definition: Callable[..., Any]) -> str:
    """Return the source of a module with `definition` and the imports, constants and definitions that it uses."""
    return "\n".join(_iter_statements(definition.__name__, definition, set())).strip() + "\n"
