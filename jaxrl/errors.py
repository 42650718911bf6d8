"""The ways in which a run can fail, and how each is worded for the user."""

import difflib
import importlib
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from io import StringIO
from types import ModuleType


class JaxrlError(Exception):
    """A failure whose message says all there is to say, so the command line prints no traceback."""

    exit_status = 1


class ConfigError(JaxrlError, ValueError):
    """The config, an argument or a run folder is not usable as given."""

    exit_status = 2


class ContractError(JaxrlError, ValueError):
    """The environment breaks the slot contract."""

    exit_status = 2


class Interrupted(KeyboardInterrupt):
    """A signal stopped the run, after it was saved."""


def suggest(word: object, valid: Iterable[str]) -> str:
    """A sentence that offers the valid word nearest to `word`, or lists them when none is near."""
    by_lower = {option.lower(): option for option in valid}
    if near := difflib.get_close_matches(str(word).lower(), by_lower, n=1, cutoff=0.6):
        return f"Did you mean '{by_lower[near[0]]}'?"
    options = list(by_lower.values())
    return f"Choose from: {', '.join(options[:20])}{', ...' if len(options) > 20 else ''}."


_FROM_USERS_CODE = "_jaxrl_from_users_code"


@contextmanager
def users_code() -> Iterator[None]:
    """Mark whatever is raised inside as the user's own, so that only their frames are shown.

    The exception itself passes through: a Python caller can catch it by its own type.
    """
    try:
        yield
    except Exception as error:
        setattr(error, _FROM_USERS_CODE, True)
        raise


def is_from_users_code(error: BaseException) -> bool:
    return hasattr(error, _FROM_USERS_CODE)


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
