"""All that is needed to build more worlds of a Python environment, in this process or in a worker."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import cloudpickle

from jaxrl.config.schema import Config
from jaxrl.config.validate import error_at
from jaxrl.envs.adapters.making import Maker
from jaxrl.envs.adapters.world import World, WorldBatch
from jaxrl.envs.host.guest import GuestBatch
from jaxrl.envs.host.registrations import registrations
from jaxrl.errors import ConfigError, EnvKeyError


@dataclass(frozen=True)
class Recipe:
    make: Maker
    adapter: type[World]
    config: Config

    def build(self, worlds: Iterable[int]) -> WorldBatch:
        with locating_keys(self.config):
            if python := self.config.env.python:
                return GuestBatch(python, "build", self.make, self.adapter, list(worlds))
            return self.make.build(self.adapter, worlds)

    def pickle_for_workers(self) -> bytes:
        """cloudpickle also handles lambdas and what a notebook has defined."""
        try:
            return cloudpickle.dumps((self, [] if self.make.is_guest else registrations()))
        except Exception as error:
            raise ConfigError(
                f"The environment cannot be sent to workers ({error}). Set env.workers=0, or use FILE.py:factory."
            ) from None


@contextmanager
def locating_keys(config: Config) -> Iterator[None]:
    """Say where the config has a key that turns out to be wrong."""
    try:
        yield
    except EnvKeyError as error:
        raise error_at(config, ("env", *error.key), str(error)) from None
