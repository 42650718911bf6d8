"""The process that holds worlds in the interpreter of `env.python`. It answers the calls of a `GuestBatch`.

A call is the name of one of `_Guest`'s methods, and its arguments. The answer is the result and None, or else None
and the error.
"""

from __future__ import annotations

import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterable
from contextlib import suppress
from itertools import chain, islice
from typing import Any

from jaxrl.envs.adapters import wire
from jaxrl.envs.adapters.gymnasium import copied
from jaxrl.envs.adapters.making import Maker
from jaxrl.envs.adapters.recognition import is_python
from jaxrl.envs.adapters.running_statistics import refuse_statistics_in_attributes
from jaxrl.envs.adapters.world import MAX_DECLARED, Agent, TickReport, World
from jaxrl.envs.infos import entries_in
from jaxrl.errors import ContractError, JaxrlError, is_from_users_code, users_code, users_traceback
from jaxrl.slots.plain import Index, describe_space

WORLD_TRAITS = ("kind", "can_rest", "takes_turns", "may_pay_dead", "mask_path")
BATCH_TRAITS = ("has_arrays", "vector_size", "is_resizable")
_STOPS = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGBREAK")


def main() -> None:
    """The standard streams carry the calls. The simulator gets no input, and what it prints goes to standard error."""
    calls, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    sys.stdout = sys.stderr
    for name in filter(vars(signal).__contains__, _STOPS):  # they are the trainer's, which saves and then closes this
        signal.signal(getattr(signal, name), lambda *_: None)
    threading.Thread(target=_exit_with, args=(os.getppid(),), daemon=True).start()
    answers.write(wire.GREETING)
    answers.flush()
    guest = _Guest()
    with suppress(EOFError, BrokenPipeError):
        while True:
            name, *arguments = wire.receive(calls)
            try:
                with users_code():
                    answer = wire.dumps((getattr(guest, name)(*arguments), None))
            except Exception as error:
                answer = wire.dumps((None, _described(error)))
            wire.send(answers, answer)


def _exit_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(1)


def _described(error: Exception) -> tuple[Exception, str, bool]:
    """An error that the trainer can unpickle, its traceback, and whether it is the user's."""
    if isinstance(error.__context__, SystemExit):  # as after a crash, the trainer starts another process
        raise error.__context__ from None
    if isinstance(error, JaxrlError):
        return error, "", False
    is_users = is_from_users_code(error)
    text = users_traceback(error) if is_users else traceback.format_exc()
    base = next(base for base in type(error).__mro__ if base.__module__ == "builtins")
    with suppress(TypeError):  # a few take more arguments
        return base(*error.args[:1] if isinstance(error, KeyError) else [str(error)]), text, is_users
    return RuntimeError(str(error)), text, is_users


class _Guest:
    def __init__(self) -> None:
        self._acting: dict[int, list[Agent]] = {}  # by world, so that it gets its own id objects back
        self._others: dict[int, tuple[Iterable[Agent], ...]] = {}
        self._spaces: tuple[Any, bytes] = ((None, None), b"")

    def probe(self, make: Maker, rendered: bool) -> tuple[object, ...]:
        if not is_python(env := make()):
            raise ContractError(
                f"{make.id} gave a {type(env).__name__}. With env.python it has to be an environment of Gymnasium, "
                "PettingZoo, RLlib, gym, EnvPool or PufferLib."
            )
        refuse_statistics_in_attributes(env)
        env, make = make.for_rendering(env) if rendered else (env, make)
        self._batch = make.probe(env)
        return self._traits()

    def build(self, make: Maker, adapter: type[World], worlds: list[int]) -> tuple[object, ...]:
        self._batch = make.build(adapter, worlds)
        return self._traits()

    def of_batch(self, name: str, *arguments: object) -> object:
        return getattr(self._batch, name)(*arguments)

    def reset(self, index: int, seed: int | None) -> tuple[object, ...]:
        return self._fields(index, self._batch.worlds[index].reset(seed))

    def step(self, moves: list[tuple[int, list[object], int | None]]) -> tuple[list[object], object]:
        """The reports up to any error, and that error. The trainer thus knows which world it is from."""
        keyed = [
            (index, dict(zip(self._acting[index], [Index(one) if type(one) is int else one for one in actions])), seed)
            for index, actions, seed in moves
        ]
        reports: list[object] = []
        try:
            with users_code():
                for (index, _, _), report in zip(moves, self._batch.step(keyed)):
                    reports.append(self._fields(index, report))
        except Exception as error:
            return reports, _described(error)
        return reports, None

    def spaces(self, index: int, agent: Agent) -> bytes:
        """Equal spaces give equal bytes, which spares the trainer from building and comparing them."""
        pair = self._batch.worlds[index].spaces(self._own_id(index, agent))
        if any(new is not old for new, old in zip(pair, self._spaces[0])):
            self._spaces = pair, wire.dumps([describe_space(space) for space in pair])
        return self._spaces[1]

    def declared_agents(self, index: int) -> list[Agent]:
        return list(islice(self._batch.worlds[index].declared_agents(), MAX_DECLARED))

    def observe(self, index: int, agent: Agent) -> object:
        return self._batch.worlds[index].observe(self._own_id(index, agent))

    def has_method(self, index: int, name: str) -> bool:
        return self._batch.worlds[index].method(name) is not None

    def call_method(self, index: int, name: str, *arguments: object) -> object:
        method: Any = self._batch.worlds[index].method(name)
        return method(*arguments)

    def _own_id(self, index: int, agent: Agent) -> Agent:
        """An id of a subclass, such as a named tuple, comes back as the plain type."""
        declared = islice(self._batch.worlds[index].declared_agents(), MAX_DECLARED)
        known = chain(self._acting.get(index, ()), *self._others.get(index, ()), declared)
        return next((own for own in known if own == agent), agent)

    def _traits(self) -> tuple[object, ...]:
        first = self._batch.worlds[0]
        of_batch = {name: getattr(self._batch, name) for name in BATCH_TRAITS}
        return type(first), of_batch, {name: getattr(first, name) for name in WORLD_TRAITS}

    def _fields(self, index: int, report: TickReport) -> tuple[object, ...]:
        """Copied, as the next world may write into the same arrays. Of an info only numbers and text are read."""
        self._acting[index], self._others[index] = list(report.acting), (report.waiting, report.rewards)
        report.acting = {agent: (copied(obs), copied(mask)) for agent, (obs, mask) in report.acting.items()}
        report.rewards = {
            agent: float(pay) if isinstance(pay, float) else copied(pay) for agent, pay in report.rewards.items()
        }
        report.died, report.truncated = list(report.died), copied(report.truncated)
        report.infos = {agent: entries_in(info) for agent, info in report.infos.items() if info}
        report.episode_info = report.episode_info and entries_in(report.episode_info)
        return tuple(vars(report).values())
