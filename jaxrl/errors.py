"""The ways in which a run can fail, and how each is worded for the user."""

import difflib
import importlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, redirect_stdout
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
    """Import an optional dependency, or say how to install it."""
    try:
        with redirect_stdout(StringIO()):  # some print a banner, and standard output may be promised to JSON
            return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ConfigError(f"{error.name} is not installed. Install it: pip install {requirements}") from None
