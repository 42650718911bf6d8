"""A worker process. It steps its worlds on command, and everything else goes through shared memory.

On each tick the trainer sends one byte, the lane, and gets `DONE` back. The rare rest is pickled:

    to the worker     ("bind", spec, block name)    ("reset", lane, seed stream)    ("lessons", list)    ("close",)
    to the trainer    ("need", Need)    ("warn", message)    ("error", pickled exception, traceback)
"""

import ctypes
import multiprocessing
import os
import pickle
import signal
import sys
import threading
from collections import deque
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

DONE = b""
_PR_SET_PDEATHSIG = 1


def main(connection: Connection, recipe: bytes, shares: list[range], num_worlds: int, quiet: bool) -> None:
    _tie_to_the_trainer()
    # Before anything imports JAX, the user's code included: the accelerator is the trainer's.
    os.environ["JAX_PLATFORMS"] = "cpu"
    if quiet:
        sys.stdout = sys.stderr
    worker = _Worker(connection, num_worlds)
    try:
        worker.serve(pickle.loads(recipe), shares)
    except Exception as error:
        worker.report(error)


def _tie_to_the_trainer() -> None:
    """Signals are for the trainer, which saves and then closes its workers. If it is killed, they follow."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: None)  # not SIG_IGN, which a simulator started from here would inherit
    if sys.platform != "win32":
        os.setpgrp()  # so that such a simulator is spared the terminal's Ctrl-C, and is ended with its worker
    if sys.platform == "linux":  # this holds even while the environment hangs in C
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)

    def follow() -> None:
        parent = multiprocessing.parent_process()
        assert parent is not None
        parent.join()
        os._exit(1)

    threading.Thread(target=follow, daemon=True).start()


class _Worker:
    """It imports the rest of jaxrl only once `main` has set the process up."""

    spec: Any

    def __init__(self, connection: Connection, num_worlds: int) -> None:
        self._connection, self._num_worlds = connection, num_worlds
        self._put_off: deque[bytes] = deque()
        self._warned: set[str] = set()

    def serve(self, recipe: Any, shares: list[range]) -> None:
        from jaxrl.envs.host.runner import Runner

        source = recipe.build(sum(map(len, shares)))
        self._runner = Runner(source, shares, recipe.config, self)
        while True:
            command = self._put_off.popleft() if self._put_off else self._connection.recv_bytes()
            match ("step", command[0]) if len(command) == 1 else pickle.loads(command):
                case ("step", lane):
                    self._runner.step(lane)
                case ("reset", lane, stream):
                    self._runner.reset(lane, stream)
                case ("bind", spec, name):
                    self._bind(spec, name)
                    continue
                case ("lessons", lessons):
                    self._runner.set_lessons(lessons)
                    continue
                case ("close",):
                    source.close()
                    return
            self._connection.send_bytes(DONE)

    def make_room(self, need: Any) -> None:
        self._send("need", need)
        while True:
            command = self._connection.recv_bytes()
            match () if len(command) == 1 else pickle.loads(command):
                case ("bind", spec, name):
                    self._bind(spec, name)
                    return
                case _:
                    self._put_off.append(command)

    def warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            self._send("warn", message)

    def report(self, error: Exception) -> None:
        import cloudpickle

        from jaxrl.errors import users_traceback

        pickled = b""
        with suppress(Exception):  # the trainer can do with the text alone
            pickled = cloudpickle.dumps(error)
        with suppress(OSError):  # it may be gone
            self._send("error", pickled, users_traceback(error))

    def _bind(self, spec: Any, name: str) -> None:
        from jaxrl.envs.host.exchange import map_exchange
        from jaxrl.envs.host.shared import Block

        self.spec, self._block = spec, Block(name)
        self._runner.bind(spec, map_exchange(spec, self._num_worlds, self._block.buf))

    def _send(self, *message: Any) -> None:
        import cloudpickle

        self._connection.send_bytes(cloudpickle.dumps(message))
