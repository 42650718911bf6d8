"""The command line of `gpu_program.py`."""

import json
import os
import sys
from pathlib import Path
from typing import Annotated, Any

import jax
import numpy as np
import typer
from benchmarks.timing import peak_bytes
from jax.experimental import topologies
from rich import box
from rich.console import Console
from rich.table import Column, Table

from accelerators import thunks
from accelerators.cards import CARDS, Card
from accelerators.dump import Dump
from jaxrl.commands.sizing import describe_sizes, sized
from jaxrl.config.load import load_config, parse_overrides
from jaxrl.config.schema import Config
from jaxrl.envs.jax.worlds import JaxWorlds
from jaxrl.envs.registry import open_worlds
from jaxrl.errors import ConfigError, JaxrlError, first_line, suggest
from jaxrl.rollout.collector import Conditions
from jaxrl.runtime.backend import ACCELERATOR, using
from jaxrl.selfplay.league import League
from jaxrl.training.setup import Setup
from jaxrl.training.state import TrainState
from jaxrl.training.trainer import Trainer

_COLUMNS = {
    "turns": "In an update",
    "ops": "Ops",
    "kernels": "Kernels",
    "copies": "Copies",
    "graphs": "Graphs",
    "waits": "Host waits",
}
_JAX_SHARE = 0.75  # of a card's memory, which JAX does not go past

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)


@app.command()
def main(
    config: Annotated[str, typer.Argument(help="A YAML file or a shipped config's name.")],
    dump: Annotated[Path, typer.Option(metavar="DIR", help="A new folder for XLA's dump and counts.json.")],
    overrides: Annotated[list[str] | None, typer.Argument(metavar="[key=value ...]")] = None,
    card: Annotated[str, typer.Option(metavar="|".join(CARDS))] = "h100",
    cards: Annotated[int, typer.Option(min=1, help="How many of them.")] = 1,
    occupancy: Annotated[float, typer.Option(min=0.01, max=1, help="The share of slots that decide.")] = 0.75,
) -> None:
    """Compile the training step for a GPU that is not there, and count what it launches."""
    try:
        if card.lower() not in CARDS:
            raise ConfigError(f"There is no card '{card}'. {suggest(card, CARDS)}")
        if dump.exists() and (not dump.is_dir() or any(dump.iterdir())):
            raise ConfigError(f"{dump} is not an empty folder. Give --dump a new one.")
        settings = load_config(config, parse_overrides(overrides or []))
        with using(ACCELERATOR):
            settings, compiled = _compile(settings, CARDS[card.lower()], cards, dump)
    except JaxrlError as error:
        print(f"Error: {error}", file=sys.stderr)
        raise typer.Exit(error.exit_status) from None
    found = {"card": CARDS[card.lower()].name, "cards": cards, "jax": jax.__version__, "occupancy": occupancy}
    found |= {"sizes": describe_sizes(settings)} | _measure(Dump(dump), compiled, occupancy)
    (dump / "counts.json").write_text(json.dumps(found, indent=1), encoding="utf-8")
    _show(found)


def _compile(config: Config, card: Card, count: int, dump: Path) -> tuple[Config, Any]:
    jax.config.update("jax_platforms", "cpu")  # a card that is there stays out of it
    jax.config.update("jax_enable_compilation_cache", False)  # a hit would leave no dump
    devices = _absent_devices(card, count)
    with open_worlds(config) as worlds:
        if not isinstance(worlds, JaxWorlds):
            raise ConfigError(f"{config.env.id} steps in Python, so its ticks are no part of a GPU's program.")
        config = sized(config, worlds, devices, int(_JAX_SHARE * card.memory_bytes))
        trainer = Trainer(Setup.of(worlds.with_count(config.env.num_envs), config, devices))
    types = _input_types(trainer)
    lowered = trainer.step.lower(*trainer.layout.types(types, trainer.specs(types[-1])))
    dump.mkdir(parents=True, exist_ok=True)
    return config, lowered.compile({"xla_dump_to": os.fspath(dump.resolve())})


def _absent_devices(card: Card, count: int) -> list[Any]:
    jax.devices()  # which loads the plug-ins
    options = {"target_config": card.target_config(), "topology": f"1x1x{count}"}
    try:
        described = topologies.get_topology_desc("", "cuda", **options)
    except (RuntimeError, NotImplementedError) as error:
        advice = 'On Linux with Python 3.12 or newer: pip install ".[gpu-compiler]"'
        raise ConfigError(f"XLA's CUDA compiler is not at hand ({first_line(error)}). {advice}") from None
    return described.devices


def _input_types(trainer: Trainer) -> Any:
    config, key = trainer.setup.config, jax.eval_shape(jax.random.key, 0)
    learners, opponents = jax.eval_shape(lambda key: trainer.new_learners(key, trainer.setup.learning), key), None
    if config.self_play.enabled:
        weights = {name: learner.weights for name, learner in learners.items()}
        opponents = jax.eval_shape(
            lambda pool: League.found(config, pool, trainer.setup.spec.num_teams).opponents(), weights
        )
    conditions = Conditions(np.zeros(len(config.env.params), np.int32), opponents)
    return TrainState(key, learners, trainer.episode_types(conditions)), trainer.setup.hypers(0), conditions


def _measure(dump: Dump, compiled: Any, occupancy: float) -> dict[str, Any]:
    """Each group has a gradient step of its own."""

    def row(turns: int | None, counts: thunks.Counts, size: int) -> dict[str, Any]:
        return {key: counts[key] for key in _COLUMNS} | {"turns": turns, "ops": thunks.ops(counts), "bytes": size}

    def rows(name: str) -> list[dict[str, Any]]:
        return [
            row(loop.turns(occupancy), thunks.count_turn(program, loop, occupancy), dump.bytes_written(loop))
            for loop in program.walk()
            if loop.is_loop_named(name)
        ]

    program = dump.program()
    return {
        "tick": rows("ticks"),
        "gradient step": rows("gradient_steps"),
        "update": [row(1, thunks.count([program], occupancy), peak_bytes(compiled))],
        "unknown_loops": [
            thunk.scope for thunk in program.walk() if thunk.kind == "While" and not thunk.turns(occupancy)
        ],
    }


def _show(found: dict[str, Any]) -> None:
    table = Table("", *(Column(name, justify="right") for name in (*_COLUMNS.values(), "MB")), box=box.SIMPLE)
    for name in ("tick", "gradient step", "update"):
        for row in found[name]:
            table.add_row(name, *(f"{row[key]:,}" for key in _COLUMNS), f"{row['bytes'] / 1e6:,.0f}")
    title = f"{found['cards']} x {found['card']}, JAX {found['jax']}, {found['occupancy']:.0%} occupancy"
    notes = [f"Counted as one turn, since its bound is traced: {scope}" for scope in found["unknown_loops"]]
    lines = (title, found["sizes"], table, "These are counts for each card, and not timings.", *notes)
    Console(width=120).print(*lines, sep="\n", highlight=False, markup=False)
