"""The loop of updates, and its reasons to stop."""

import shlex
import threading
from contextlib import closing, suppress
from pathlib import Path

from jaxrl.config import cluster
from jaxrl.config.schema import Config
from jaxrl.envs.host.worlds import Abandoned
from jaxrl.envs.registry import OBJECT
from jaxrl.errors import Interrupted
from jaxrl.training.books import Books
from jaxrl.training.display import Display
from jaxrl.training.signals import stop_requests


def run_to_the_end(books: Books, run_dir: Path) -> None:
    """However it ends, what was learnt is saved. Only a failure among several processes leaves no way to."""
    config = books.trainer.config
    with stop_requests() as stop, closing(Display(config.total_steps, books.shown_keys())) as display:
        books.trainer.watch(stop)
        try:
            with suppress(Abandoned):
                _update_until(stop, books, display)
        except Exception as error:
            cluster.raise_if_lost(error)
            if cluster.process_count() == 1:
                books.save_and_wait()
            raise
        books.save_and_wait()
    if not books.finished:
        update = books.session.progress.update
        raise Interrupted(f"Stopped after update {update}, and saved. {how_to_go_on('train', config, run_dir)}")


def how_to_go_on(command: str, config: Config, run_dir: Path) -> str:
    if config.env.id.startswith(f"{OBJECT}:"):
        return f"To go on:\n  jaxrl.{command}(env=..., run_dir={str(run_dir)!r}, resume=True)"
    where = ", in each process and with its cluster options" if cluster.process_count() > 1 else ""
    return f"To go on{where}:\n  jaxrl {command} --run-dir {shlex.quote(str(run_dir))} --resume"


def _update_until(stop: threading.Event, books: Books, display: Display) -> None:
    """Signals, clocks and callbacks differ from process to process, so all act on what any one has seen."""
    trainer, session = books.trainer, books.session
    stopped = False
    while not (books.finished or stopped):
        advance = trainer.advance(session.state, session.progress.decisions, session.conditions)
        display.show(books.enter(advance, trainer.compilations))
        seen = [stop.is_set(), books.called_off, books.save_is_due]
        stopped, books.called_off, save_is_due = map(bool, cluster.largest_of_all(seen))
        if save_is_due:
            books.save()
