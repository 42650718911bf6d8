"""The trainer's handle on one worker process."""

import multiprocessing
import os
import pickle
import signal
import sys
from collections import deque
from contextlib import suppress
from types import ModuleType

import cloudpickle

from jaxrl.envs.host import worker
from jaxrl.envs.host.guest import GuestLost, describe_exit
from jaxrl.envs.host.layout import Need
from jaxrl.envs.host.table import Host
from jaxrl.errors import JaxrlError, with_remote_traceback
from jaxrl.slots.spec import WorldSpec

_START_SECONDS = 300  # on top of the timeout, for imports and for building the worlds
_CLOSE_SECONDS = 5


class WorkerLost(Exception):
    """A worker died or hung. The message says which."""


class Remote:
    def __init__(self, recipe: bytes, shares: list[range], num_worlds: int) -> None:
        self.owed: deque[int] = deque()  # the lanes of the commands that it has yet to finish
        self.need: Need | None = None  # the request that it is waiting on
        self._has_answered = False
        context = multiprocessing.get_context("spawn")  # JAX's threads make forking unsafe
        self._connection, worker_end = context.Pipe()
        quiet = sys.stdout is sys.stderr  # standard output is reserved for the command's result
        self._process = context.Process(target=worker.main, args=(worker_end, recipe, shares, num_worlds, quiet))
        # Spawning would run the user's script again, and so need a `__main__` guard. The recipe is enough.
        main, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
        try:
            self._process.start()
        finally:
            sys.modules["__main__"] = main
        worker_end.close()

    def step(self, lane: int) -> None:
        self.owed.append(lane)
        self._send_bytes(bytes([lane]))

    def reset(self, lane: int, stream: list[int], cases: list[int] | None = None) -> None:
        self.owed.append(lane)
        self.send("reset", lane, stream, cases)

    def bind(self, spec: WorldSpec, block_name: str) -> None:
        self.need = None
        self.send("bind", spec, block_name)

    def send(self, *message: object) -> None:
        self._send_bytes(cloudpickle.dumps(message))

    def listen(self, timeout: float, host: Host) -> None:
        """Handle one message. An exception in the worker is raised here."""
        try:
            if not self._poll(timeout + (0 if self._has_answered else _START_SECONDS)):
                raise WorkerLost(f"gave no answer for {timeout:g} s (env.worker_timeout)")
            data = self._connection.recv_bytes()
        except (EOFError, OSError):
            raise WorkerLost(self._describe_exit()) from None
        if data == worker.DONE:
            self.owed.popleft()
            self._has_answered = True
            return
        match pickle.loads(data):
            case ("need", need):
                self.need = need
            case ("warn", message, where):
                host.warn(message, where)
            case ("info", info):
                host.note(info)
            case ("error", pickled, text, is_users):
                if isinstance(error := _unpickle_error(pickled, text, is_users), GuestLost):
                    raise WorkerLost(describe_exit(error.status))
                raise error

    def end(self, wait: bool) -> None:
        if wait and self.need is None:
            self._process.join(_CLOSE_SECONDS)
        if sys.platform != "win32" and self._process.pid is not None:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)  # with whatever it has started
        self._process.kill()
        self._process.join()
        self._connection.close()

    def _poll(self, seconds: float) -> bool:
        while True:
            with suppress(InterruptedError):  # raised by Ctrl-C on Windows, though the worker is alive
                return self._connection.poll(seconds)

    def _send_bytes(self, data: bytes) -> None:
        with suppress(OSError):  # a dead worker is noticed at the next `listen`
            self._connection.send_bytes(data)

    def _describe_exit(self) -> str:
        self._process.join(_CLOSE_SECONDS)
        return describe_exit(self._process.exitcode or 0)


def _unpickle_error(pickled: bytes, text: str, is_users: bool) -> Exception:
    try:
        error = pickle.loads(pickled)
    except Exception:
        error = RuntimeError(text.splitlines()[-1])
    return error if isinstance(error, JaxrlError) else with_remote_traceback(error, text, is_users)
