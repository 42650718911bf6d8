"""Keeping a traced program on disk. JAX's cache spares only the compiling: it traces again to find its entry."""

import hashlib
import os
import pickle
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any

import jax
from jax import export

from jaxrl.runtime.devices import cache_folder
from jaxrl.versions import installed

Keep = Callable[[str, Callable[..., Any], tuple[Any, ...]], Callable[..., Any] | None]  # a name, then as for `kept`
_MOST_KEPT = 64  # each takes a few hundred kilobytes


def programs_folder() -> Path | None:
    """None where the user has turned JAX's cache off, or has one of their own, and beside an accelerator."""
    if jax.__version_info__ < (0, 10):  # 0.7.2 cannot call an export that takes a key on several devices
        return None
    compiled = jax.config.values["jax_compilation_cache_dir"]
    folder = cache_folder() if compiled and jax.default_backend() == "cpu" else None
    return folder / "traced" if folder and compiled == str(folder / "compiled") else None


def kept(
    function: Callable[..., Any], arguments: tuple[Any, ...], facts: str, folder: Path
) -> Callable[..., Any] | None:
    """`function`, for arguments of these types. `facts` are all else that it depends on, outside this package."""
    arrays, structure = jax.tree.flatten(arguments)
    types = [(jax.typeof(array), getattr(array, "sharding", None)) for array in arrays]
    key = repr((facts, structure, types, sorted(jax.config.values.items()), installed(), _source_digest()))
    path = folder / hashlib.sha256(key.encode()).hexdigest()
    if (entry := _read(path)) is None:
        try:
            entry = _traced(function, arrays, structure)
        except (
            NotImplementedError,
            ValueError,
        ):  # JAX cannot export all that it can run; a mistake shows again in `jit`
            return None
        with suppress(OSError):
            _write(path, entry)
    data, results = pickle.loads(entry)
    program = export.deserialize(data)  # a new one too, so that JAX's cache sees the same program on every start
    return lambda *arguments: results.unflatten(program.call(*jax.tree.leaves(arguments)))


def _traced(function: Callable[..., Any], arrays: list[Any], structure: Any) -> bytes:
    results = None

    def flat(*arrays: Any) -> list[Any]:
        nonlocal results
        leaves, results = jax.tree.flatten(function(*structure.unflatten(arrays)))
        return leaves

    return pickle.dumps((export.export(jax.jit(flat))(*arrays).serialize(), results))


def _read(path: Path) -> bytes | None:
    with suppress(OSError):
        data = path.read_bytes()
        if data[:32] == hashlib.sha256(data[32:]).digest():
            path.touch()
            return data[32:]
    return None


def _write(path: Path, entry: bytes) -> None:
    path.parent.mkdir(mode=0o700, exist_ok=True)
    with NamedTemporaryFile(dir=path.parent, delete=False) as file:
        file.write(hashlib.sha256(entry).digest() + entry)
    Path(file.name).replace(path)
    for old in sorted(path.parent.iterdir(), key=os.path.getmtime)[:-_MOST_KEPT]:
        old.unlink()


@cache
def _source_digest() -> str:
    return hashlib.sha256(b"".join(map(Path.read_bytes, sorted(Path(__file__).parents[1].rglob("*.py"))))).hexdigest()
