"""Code that a config names, as `FILE.py:name` or `package.module:name`."""

from __future__ import annotations

import ast
import hashlib
import importlib
import importlib.util
import os
import pkgutil
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from itertools import chain
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

from jaxrl.errors import ConfigError, is_within, suggest, users_code

T = TypeVar("T")
NOT_SAVED = "Python object, not saved: "
_STANDARD_LIBRARY = Path(os.__file__).parent, Path(sys.base_prefix, "DLLs")
_hidden_helpers: dict[Path, dict[str, ModuleType]] = {}  # by folder, its modules whose names another folder has taken


def pin(reference: T, folders: Iterable[Path]) -> T | str:
    """Make a file's path absolute, from the first of `folders` that has it, so that a run opens from anywhere."""
    file, _, name = str(reference).rpartition(":")
    path = find(file, folders, Path.is_file) if file.endswith(".py") else None
    return f"{path}:{name}" if path else reference


def find(name: str | os.PathLike[str], folders: Iterable[Path], test: Callable[[Path], bool]) -> Path | None:
    for folder in folders:
        with suppress(OSError, RuntimeError):  # a name that is too long, or the home folder of an unknown user
            if test(path := folder / Path(name).expanduser()):
                return path.resolve()
    return None


def without_folder(reference: str) -> str:
    file, _, name = reference.rpartition(":")
    return f"{Path(file).name}:{name}" if file.endswith(".py") else reference


def relocate(reference: str, folders: Iterable[Path]) -> str:
    """If the file is no longer where it was, one of the same name in `folders`."""
    is_in_place = find(reference.rpartition(":")[0], [Path()], Path.is_file)
    return reference if is_in_place else pin(without_folder(reference), folders)


def checksum(file: Path) -> str | None:
    """Line endings do not count, since a checkout on another system changes them."""
    with suppress(OSError):
        return hashlib.sha256(b"\n".join(file.read_bytes().splitlines())).hexdigest()[:16]
    return None


def import_reference(reference: str, other_prefixes: Iterable[str] = ()) -> Any:
    """`other_prefixes` are offered when there is no such module."""
    where, _, name = reference.rpartition(":")
    module = _import_file(Path(where)) if where.endswith(".py") else import_module(where, other_prefixes)
    if not hasattr(module, name):
        callables = [key for key, value in vars(module).items() if callable(value) and not key.startswith("_")]
        raise ConfigError(f"{where} has no '{name}'. {suggest(name, callables)}")
    return getattr(module, name)


def import_module(name: str, alternatives: Iterable[str] = ()) -> ModuleType:
    _make_importable(Path.cwd())
    is_local = name.partition(".")[0] in _module_names(Path.cwd())
    try:
        with _own_helpers(Path.cwd()) if is_local else nullcontext(), users_code():
            return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise  # the module is there, and something that it imports is not
        parent = sys.modules.get(str(error.name).rpartition(".")[0])
        if parent is not None and hasattr(parent, "__path__"):
            alternatives = [found.name for found in pkgutil.iter_modules(parent.__path__, f"{parent.__name__}.")]
        advice = suggest(name, alternatives) if alternatives else ""
        raise ConfigError(f"there is no module '{name}'. {advice}".strip()) from None


def _import_file(path: Path) -> ModuleType:
    if not path.is_file():
        beside = [str(file) for file in path.parent.glob("*.py")]
        advice = suggest(path, beside) if beside else "If it has moved, give its new path." * path.is_absolute()
        raise ConfigError(f"there is no file {path}. {advice}".strip())
    path = path.resolve()
    # Not the file's own name: a game called random.py must not replace that module.
    name = f"_jaxrl_file_{hashlib.sha256(bytes(path)).hexdigest()[:12]}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    _make_importable(path.parent)
    with _own_helpers(path.parent, path), users_code():
        spec.loader.exec_module(module)
    return module


@contextmanager
def _own_helpers(folder: Path, *files: Path) -> Iterator[None]:
    """While `files` are imported, the modules in their folder replace those of the same names from other projects."""
    taken = {name for name in _module_names(folder) if _is_from_another_folder(name, folder)}
    if not taken:
        yield
        return

    def take_out() -> dict[str, ModuleType]:
        return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in taken}

    others, before = take_out(), set(sys.modules)
    sys.modules.update(_hidden_helpers.get(folder, {}))
    sys.path.insert(0, str(folder))
    try:
        yield
        loaded = [Path(getattr(sys.modules[name], "__file__", None) or "") for name in sys.modules.keys() - before]
    finally:
        sys.path.remove(str(folder))
        _hidden_helpers[folder] = take_out()
        sys.modules.update(others)
    for file in (*files, *loaded):
        if file.suffix == ".py" and is_within(file, folder) and (late := _late_imports(file) & taken):
            raise ConfigError(
                f"{file} imports {min(late)} inside a function, where it would get another folder's module of that "
                "name. Import it at the top of the file, or rename it."
            )


def _module_names(folder: Path) -> set[str]:
    names = {file.stem for file in folder.glob("*.py")} | {file.parent.name for file in folder.glob("*/*.py")}
    return {name for name in names if name.isidentifier() and not name.startswith("__") and name != "jaxrl"}


def _is_from_another_folder(name: str, folder: Path) -> bool:
    """Whether `import name` gives a module that is neither installed nor in `folder`."""
    with suppress(ValueError):  # a module that was made by hand has no spec
        if (spec := importlib.util.find_spec(name)) and spec.origin not in ("built-in", "frozen"):
            home = Path(next(iter(spec.submodule_search_locations or ()), spec.origin or folder / name)).parent
            is_installed = {"site-packages", "dist-packages"} & set(home.parts) or is_within(home, *_STANDARD_LIBRARY)
            return home.resolve() != folder and not is_installed
    return False


def _late_imports(file: Path) -> set[str]:
    """The top-level modules that are imported inside functions."""
    functions = (node for node in ast.walk(ast.parse(file.read_bytes())) if isinstance(node, ast.FunctionDef))
    names = []
    for node in chain.from_iterable(map(ast.walk, functions)):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            names.append(file.parent.name if node.level else str(node.module))
    return {name.partition(".")[0] for name in names}


def _make_importable(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.append(str(folder))


def read_wrappers(value: object) -> list[object]:
    """Each becomes a name, or a dict of one name with its arguments."""
    entries = value if isinstance(value, list | tuple) else [] if value is None else [value]
    return [_read_wrapper(entry) for entry in entries]


def _read_wrapper(entry: object) -> object:
    pairs = list(entry.items()) if isinstance(entry, Mapping) else [(entry, None)]
    name, kwargs = pairs[0] if len(pairs) == 1 else (None, None)
    if not (callable(name) or (isinstance(name, str) and ":" in name)) or not isinstance(kwargs, Mapping | None):
        raise ValueError(
            "must list wrappers, each written like gymnasium.wrappers:FlattenObservation or "
            "{gymnasium.wrappers:TimeLimit: {max_episode_steps: 200}}"
        )
    module, attribute = getattr(name, "__module__", ""), getattr(name, "__qualname__", "")
    if module != "__main__" and getattr(sys.modules.get(module), attribute, None) is name:
        name = f"{module}:{attribute}"  # a class that can be imported is saved with the run by its name
    return {name: dict(kwargs)} if kwargs else name
