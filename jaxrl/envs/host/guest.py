"""Worlds that live in the interpreter of `env.python`, behind the same interface as any others."""

import os
import pickle
import shutil
import signal
import subprocess
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, suppress
from functools import lru_cache, partial
from itertools import starmap
from pathlib import Path
from typing import Any

from jaxrl.envs.adapters import wire
from jaxrl.envs.adapters.world import Agent, ArrayReport, TickReport, World, WorldBatch
from jaxrl.errors import ConfigError, EnvKeyError, JaxrlError, with_remote_traceback
from jaxrl.slots.plain import Index, build_space

_CLOSE_SECONDS = 5
# It loads jaxrl by its path, since the folder around it may hold the trainer's NumPy. Any Python can parse this.
_BOOTSTRAP = """
import sys
sys.path[:] = [folder for folder in sys.path if folder]
if sys.version_info < (3, 8):
    sys.exit("It is Python " + sys.version.split()[0] + ", and 3.8 or newer is needed.")
import importlib.util
if not importlib.util.find_spec("numpy"):
    sys.exit("It has no NumPy. Install the simulator there: " + sys.executable + " -m pip install ...")
spec = importlib.util.spec_from_file_location("jaxrl", sys.argv.pop())
sys.modules["jaxrl"] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules["jaxrl"])
importlib.import_module("jaxrl.envs.adapters.guest").main()
"""


class GuestLost(JaxrlError):
    """In a worker, this counts as the loss of that worker, which is then restarted."""

    def __init__(self, status: int) -> None:
        self.status = status

    def __str__(self) -> str:
        return f"The simulator's interpreter (env.python) {describe_exit(self.status)}."


def describe_exit(status: int) -> str:
    if status < 0:
        return f"was killed by signal {-status} ({signal.strsignal(-status)})"
    return f"exited with status {status}"


def find_interpreter(given: str) -> str:
    """`given` is a file, the folder of an environment, or a command."""
    inside = [str(Path(given, name)) for name in ("bin/python", "Scripts/python.exe", "python.exe")]
    if found := next(filter(None, map(shutil.which, [given, *inside])), None):
        return found
    problem = (
        "is not a Python interpreter, or an environment that has one" if Path(given).exists() else "does not exist"
    )
    raise EnvKeyError(f"env.python: {given} {problem}. It is written like sim-venv/bin/python.", ("python",))


class GuestBatch(WorldBatch):
    """It starts a process, and has that make its worlds by one of the guest's methods, `probe` and `build`."""

    def __init__(self, python: str, *making: object) -> None:
        self._python, self._is_waiting = python, False
        # The accelerator is the trainer's, and a notebook's way of showing plots is not installed there.
        variables = {name: value for name, value in os.environ.items() if not value.startswith("module://")}
        command, pipe = (
            [find_interpreter(python), "-c", _BOOTSTRAP, str(Path(__file__).parents[2] / "__init__.py")],
            subprocess.PIPE,
        )
        try:
            self._process: Any = subprocess.Popen(
                command, stdin=pipe, stdout=pipe, env=variables | {"JAX_PLATFORMS": "cpu"}
            )
        except OSError as error:
            raise EnvKeyError(f"env.python: {python} cannot be run ({error.strerror}).", ("python",)) from None
        with ExitStack() as on_failure:
            on_failure.callback(self._end)
            self._await_greeting()
            self.adapter, of_batch, of_world = self.call(*making)
            on_failure.pop_all()
        vars(self).update(of_batch)
        count = len(making[-1]) if isinstance(making[-1], list) else 1
        super().__init__([_GuestWorld(self, index, of_world) for index in range(count)])

    def call(self, *message: object) -> Any:
        self._is_waiting = True
        try:
            wire.send(self._process.stdin, wire.dumps(message))
            result, failure = wire.receive(self._process.stdout)
        except (EOFError, OSError):
            raise GuestLost(self._end()) from None
        self._is_waiting = False
        self._raise_any(failure)
        return result

    def _raise_any(self, failure: tuple[Exception, str, bool] | None) -> None:
        if failure is None:
            return
        error, text, is_users = failure
        if isinstance(error, ConfigError) and ("no module" in str(error) or "not installed" in str(error)):
            error.args = (f"in {self._python}, {error}",)
        raise with_remote_traceback(error, text, is_users) if text else error

    def seed_globals(self, seed: int) -> None:
        self.call("of_batch", "seed_globals", seed)

    def step(self, moves: Iterable[tuple[int, dict[Agent, object], int | None]]) -> Iterator[TickReport]:
        # An `Index` goes as a plain int, which is much quicker to pickle, and the guest makes it an `Index` again.
        sent = [
            (index, [int(one) if type(one) is Index else one for one in actions.values()], seed)
            for index, actions, seed in moves
        ]
        reports, failure = self.call("step", sent)
        yield from starmap(TickReport, reports)
        self._raise_any(failure)

    def reset_arrays(self, indices: list[int], seed: int | None) -> tuple[Any, Any]:
        return self.call("of_batch", "reset_arrays", indices, seed)

    def step_arrays(self, indices: list[int], actions: Any) -> ArrayReport:
        return self.call("of_batch", "step_arrays", indices, actions)

    def close(self) -> None:
        try:
            if not self._is_waiting and self._process.poll() is None:  # or it is still in a step that was given up
                self.call("of_batch", "close")
        finally:
            self._end(0 if self._is_waiting else _CLOSE_SECONDS)

    def _await_greeting(self) -> None:
        for line in self._process.stdout:
            print(line.removesuffix(wire.GREETING).decode(errors="replace"), end="", file=sys.stderr)
            if line.endswith(wire.GREETING):
                return
        how = describe_exit(self._end())
        raise EnvKeyError(f"env.python: {self._python} {how} as it started. Any reason is printed above.", ("python",))

    def _end(self, patience: float = _CLOSE_SECONDS) -> int:
        with suppress(OSError):
            self._process.stdin.close()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(patience)
        self._process.kill()
        self._process.stdout.close()
        return self._process.wait()


class _GuestWorld(World):
    def __init__(self, batch: GuestBatch, index: int, traits: dict[str, object]) -> None:
        super().__init__(None)
        self._batch, self._index = batch, index
        vars(self).update(traits)

    def reset(self, seed: int | None) -> TickReport:
        return TickReport(*self._call("reset", seed))

    def step(self, actions: dict[Agent, object]) -> TickReport:
        return next(self._batch.step([(self._index, actions, None)]))

    def spaces(self, agent: Agent) -> tuple[Any, Any]:
        return _built_spaces(self._call("spaces", agent))

    def declared_agents(self) -> Iterable[Agent]:
        return self._call("declared_agents")

    def observe(self, agent: Agent) -> object:
        return self._call("observe", agent)

    def method(self, name: str) -> Callable[..., object] | None:
        return partial(self._call, "call_method", name) if self._call("has_method", name) else None

    def _call(self, name: str, *arguments: object) -> Any:
        return self._batch.call(name, self._index, *arguments)


@lru_cache(64)
def _built_spaces(described: bytes) -> tuple[Any, Any]:
    observation, action = map(build_space, pickle.loads(described))
    return observation, action
