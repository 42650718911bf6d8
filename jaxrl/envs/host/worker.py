"""A worker process. It steps its worlds on command, and everything else goes through shared memory.

On each tick the trainer sends one byte, the lane, and gets `DONE` back. Other messages are rare, and are pickled:

    to the worker     ("bind", spec, block name)    ("reset", lane, seed stream, cases)
                      ("lessons", list)    ("close",)
    to the trainer    ("need", Need)    ("warn", message, where)    ("info", LastInfo)
                      ("error", pickled exception, traceback, whether it is the user's)
"""

from __future__ import annotations

import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import threading
import traceback
from collections import deque
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING, Any

import cloudpickle

from jaxrl.errors import is_from_users_code, users_traceback
from jaxrl.runtime.interrupts import OTHER_STOPS

if TYPE_CHECKING:
    from jaxrl.envs.host.layout import Need
    from jaxrl.envs.host.recipe import Recipe
    from jaxrl.envs.host.registrations import Registration
    from jaxrl.envs.infos import LastInfo
    from jaxrl.slots.spec import WorldSpec

DONE = b""
_GUARD = "trap '' HUP INT QUIT TERM USR1 USR2; read line; kill -s KILL 0"
_guards: list[subprocess.Popen[bytes]] = []  # kept, as Python warns if a running one is collected


def main(connection: Connection, recipe: bytes, shares: list[range], num_worlds: int, quiet: bool) -> None:
    _exit_with_trainer()
    # Before anything imports JAX, the user's code included: the accelerator is the trainer's.
    os.environ["JAX_PLATFORMS"] = "cpu"
    if quiet:
        sys.stdout = sys.stderr
    worker = _Worker(connection, num_worlds)
    try:
        worker.serve(shares, *pickle.loads(recipe))
    except Exception as error:
        if isinstance(error.__context__, SystemExit):
            raise error.__context__ from None  # as after a crash, the trainer starts another
        worker.report(error)


def _exit_with_trainer() -> None:
    """Leave signals to the trainer, which saves and then closes its workers. If the trainer is killed, exit too."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    for number in (signal.SIGINT, signal.SIGTERM, *OTHER_STOPS):
        signal.signal(number, lambda *_: None)  # not SIG_IGN, which a simulator started from here would inherit
    if sys.platform != "win32":
        os.setpgrp()  # so that such a simulator is spared the terminal's Ctrl-C, and is ended with its worker
        # A worker that is killed cannot end what it has started, so a shell in its group waits for the trainer's end.
        # It then kills the whole group, even a worker whose environment hangs in C.
        null = subprocess.DEVNULL
        _guards.append(subprocess.Popen(_GUARD, shell=True, stdin=parent.sentinel, stdout=null, stderr=null))

    def follow() -> None:
        parent.join()
        os._exit(1)

    threading.Thread(target=follow, daemon=True).start()


class _Worker:
    """Imports that load JAX are inside the methods, so that they happen after `main` has set up the process."""

    spec: WorldSpec

    def __init__(self, connection: Connection, num_worlds: int) -> None:
        self._connection, self._num_worlds = connection, num_worlds
        self._deferred: deque[tuple[Any, ...]] = deque()
        self._warned: set[str] = set()
        self.summed: dict[str, None] = {}

    def serve(self, shares: list[range], recipe: Recipe, registrations: list[Registration]) -> None:
        from jaxrl.envs.host.arrays import runner_for
        from jaxrl.envs.host.registrations import register

        register(registrations)
        batch = recipe.build(world for share in shares for world in share)
        _, self.spec, block = self._receive()
        self._runner = runner_for(batch, shares, recipe.config, self)
        self._bind(self.spec, block)
        while True:
            match self._deferred.popleft() if self._deferred else self._receive():
                case ("step", lane):
                    self._runner.step(lane)
                case ("reset", lane, stream, cases):
                    self._runner.reset(lane, stream, cases)
                case ("bind", spec, name):
                    self._bind(spec, name)
                    continue
                case ("lessons", lessons):
                    self._runner.set_lessons(lessons)
                    continue
                case ("close",):
                    batch.close()
                    return
            self._connection.send_bytes(DONE)

    def make_room(self, need: Need) -> None:
        self._send("need", need)
        while (command := self._receive())[0] != "bind":
            self._deferred.append(command)
        self._bind(*command[1:])

    def warn(self, message: str, where: str = "") -> None:
        if message not in self._warned:
            self._warned.add(message)
            self._send("warn", message, where)

    def note(self, info: LastInfo) -> None:
        self._connection.send_bytes(pickle.dumps(("info", info)))

    def report(self, error: Exception) -> None:
        pickled = b""
        with suppress(Exception):  # the trainer falls back on the traceback's text
            pickled = cloudpickle.dumps(error)
        is_users = is_from_users_code(error)
        with suppress(OSError):  # the trainer may have exited
            self._send("error", pickled, users_traceback(error) if is_users else traceback.format_exc(), is_users)

    def _bind(self, spec: WorldSpec, name: str) -> None:
        from jaxrl.envs.host.exchange import Block, map_exchange

        self.spec, self._block = spec, Block(name)
        self._runner.bind(spec, map_exchange(spec, self._num_worlds, self._block.buf))

    def _receive(self) -> tuple[Any, ...]:
        data = self._connection.recv_bytes()
        return ("step", data[0]) if len(data) == 1 else pickle.loads(data)

    def _send(self, *message: object) -> None:
        self._connection.send_bytes(cloudpickle.dumps(message))
