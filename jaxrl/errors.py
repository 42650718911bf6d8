"""The ways in which a run can fail, and how each is worded for the user."""

from __future__ import annotations

import contextlib
import difflib
import importlib
import re
import sys
import traceback
from collections.abc import Iterable, Iterator
from io import StringIO
from pathlib import Path
from types import ModuleType

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")
_warned: list[set[str]] = [set()]  # the warnings printed so far, by each command under way


class JaxrlError(Exception):
    """The base class of jaxrl's errors. The command line prints the message without a traceback."""

    exit_status = 1


class ConfigError(JaxrlError, ValueError):
    """The config, an argument or a run folder is not usable as given."""

    exit_status = 2


class ContractError(JaxrlError, ValueError):
    """The environment, or an input to a `Policy`, breaks a rule: an observation has the wrong shape, for example."""

    exit_status = 2


class EnvKeyError(ConfigError):
    """A mistake in a key of `env`, found by code that does not know where the config has it."""

    def __init__(self, message: str, key: tuple[str, ...] = ()) -> None:
        super().__init__(message)
        self.key = key


class Diverged(JaxrlError):
    """The policy's output, or the loss, is no longer finite."""


class PlayStopped(JaxrlError):
    """The user has ended the scene in the Unity Editor. To training that is a normal end."""


class Interrupted(KeyboardInterrupt):
    """A signal stopped the run, after it was saved."""


def suggest(word: object, valid: Iterable[str]) -> str:
    """A sentence that offers the valid word nearest to `word`, or lists them when none is near."""
    by_lower = {option.lower(): option for option in valid}
    if near := difflib.get_close_matches(str(word).lower(), by_lower, n=1, cutoff=0.6):
        return f"Did you mean '{by_lower[near[0]]}'?"
    if not (options := list(by_lower.values())):
        return "There are none to choose from."
    return f"Choose from: {', '.join(options[:20])}{', ...' if len(options) > 20 else ''}."


def first_line(error: BaseException) -> str:
    """Libraries' messages can run to pages."""
    return str(error).partition("\n")[0][:200]


def printable(text: str, lines: bool = False) -> str:
    """With control codes escaped, so that a name cannot affect the terminal. `lines` keeps newlines and tabs."""
    return _CONTROL.sub(lambda code: code[0] if lines and code[0] in "\n\t" else ascii(code[0])[1:-1], text)


def warn(message: str) -> None:
    """Print `message` on standard error, once for each command."""
    if message not in _warned[-1]:
        _warned[-1].add(message)
        print(f"Warning: {printable(message, lines=True)}", file=sys.stderr, flush=True)


@contextlib.contextmanager
def warning_scope() -> Iterator[None]:
    """Marks one command, which repeats the warnings that earlier commands in this process have printed."""
    _warned.append(set())
    try:
        yield
    finally:
        _warned.pop()


_FROM_USER = "_jaxrl_from_user"  # on an exception: its traceback from a worker, or else the empty string


@contextlib.contextmanager
def users_code() -> Iterator[None]:
    """Mark exceptions that come through the user's code, so that the command line shows only their frames.

    The exception itself passes through: a Python caller can catch it by its own type. `SystemExit` does not,
    or a run that was cut short would end with the status of a finished one.
    """
    try:
        yield
    except SystemExit as exit_request:
        frames = reversed(traceback.extract_tb(exit_request.__traceback__))
        where = next(frame for frame in frames if not frame.filename.startswith("<frozen"))
        raise JaxrlError(f"{where.filename}, line {where.lineno}, called exit({exit_request.code!r}).") from None
    except Exception as error:
        files = [Path(frame.f_code.co_filename) for frame, _ in traceback.walk_tb(error.__traceback__)]
        ours = [*_folders_of("jaxrl", "jax", "jaxlib", "flax", "numpy"), Path(contextlib.__file__)]
        if not all(is_within(file, *ours) for file in files):
            vars(error).setdefault(_FROM_USER, "")
        raise


def is_from_users_code(error: BaseException) -> bool:
    return _FROM_USER in vars(error)


def with_remote_traceback(error: Exception, text: str, is_users: bool) -> Exception:
    if is_users:
        vars(error)[_FROM_USER] = text
    error.add_note(f"It was raised in another process:\n{text}")
    return error


def users_traceback(error: BaseException) -> str:
    """The traceback from where the trainer called the user's code, without the frames of JAX and Flax."""
    if remote := vars(error).get(_FROM_USER):
        return remote
    hidden = _folders_of("jaxrl", "jax", "jaxlib", "flax")
    report = traceback.TracebackException.from_exception(error)
    frames = report.stack
    last_of_ours = max(i for i, frame in enumerate(frames) if is_within(Path(frame.filename), hidden[0]))
    theirs = [
        frame
        for frame in frames[last_of_ours + 1 :]
        if not frame.filename.startswith("<frozen") and not is_within(Path(frame.filename), *hidden)
    ]
    report.stack = traceback.StackSummary.from_list(theirs or frames[last_of_ours:][:1])
    report.__notes__ = [note for note in getattr(report, "__notes__", None) or () if "JAX has removed" not in note]
    if "JAX has removed" in str(error.__cause__):
        report.__cause__ = None
    return "".join(report.format())


def is_within(path: Path, *places: Path) -> bool:
    return not {path, *path.parents}.isdisjoint(places)


def _folders_of(*packages: str) -> list[Path]:
    return [Path(module.__file__).parent for module in map(sys.modules.get, packages) if module and module.__file__]


def import_extra(module: str, requirements: str) -> ModuleType:
    """Import an optional dependency, or say how to install it.

    Its banner is dropped, because standard output may be promised to JSON. JaxMARL also sets the streams back
    to `sys.__stdout__` and `sys.__stderr__` on the way, which would cut a notebook off from its output.
    """
    streams = {name: getattr(sys, name) for name in ("stdout", "__stdout__", "stderr")}
    vars(sys).update(stdout=StringIO(), __stdout__=StringIO())
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ConfigError(f"{error.name} is not installed. Install it: pip install {requirements}") from None
    finally:
        vars(sys).update(streams)
