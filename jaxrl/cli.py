"""The command line. It only parses, calls the Python API, and turns failures into exit statuses."""

import json
import os
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated, Any

import typer

import jaxrl
from jaxrl.config.load import load_config, parse_overrides, to_yaml
from jaxrl.errors import ConfigError, Interrupted, JaxrlError, is_from_users_code, users_traceback

app = typer.Typer(
    help="Recurrent PPO for worlds where agents die, respawn, wait their turn or run out of time.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

Settings = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[CONFIG] [key=value ...]",
        help="A YAML file or a shipped config's name, then overrides such as ppo.epochs=4.",
    ),
]
Overrides = Annotated[list[str] | None, typer.Argument(metavar="[key=value ...]", help="Config overrides.")]


@app.command()
def train(
    settings: Settings = None,
    run_dir: Annotated[Path | None, typer.Option(help="The run's folder. [default: a new one in runs/]")] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Go on from the newest whole checkpoint.")] = False,
) -> None:
    """Train a policy. With no arguments, train the built-in arena."""
    config, overrides = _split(settings)
    try:
        jaxrl.train(config, run_dir=run_dir, resume=resume, **overrides)
    except KeyboardInterrupt as stop:
        print(stop if isinstance(stop, Interrupted) else "Stopped at once, without saving.", file=sys.stderr)
        sys.exit(1)


@app.command()
def check(
    settings: Settings = None,
    print_config: Annotated[bool, typer.Option("--print-config", help="Only print the resolved config.")] = False,
) -> None:
    """Run the environment briefly against the contract, and explain what is wrong."""
    config, overrides = _split(settings)
    if print_config:
        print(to_yaml(load_config(config, overrides)), end="")
    else:
        jaxrl.check(config, **overrides)


@app.command("eval")
def evaluate(
    run_dir: Annotated[Path, typer.Argument(metavar="RUN_DIR", help="The run's folder.")],
    overrides: Overrides = None,
    episodes: Annotated[int | None, typer.Option(help="How many episodes to count. [default: 100]")] = None,
    lives: Annotated[int | None, typer.Option(help="Count this many lives instead of episodes.")] = None,
    deterministic: Annotated[bool, typer.Option("--deterministic", help="Take the most likely actions.")] = False,
    best: Annotated[bool, typer.Option("--best", help="Take the best policy instead of the latest.")] = False,
    against: Annotated[str | None, typer.Option(help="The other teams' player: random, or a run's folder.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print only one JSON object.")] = False,
) -> None:
    """Measure a trained policy in fresh worlds."""
    with redirect_stdout(sys.stderr):  # whatever the environment prints must not mix with the result
        options: dict[str, Any] = {"episodes": episodes, "lives": lives, "deterministic": deterministic, "best": best}
        result = jaxrl.evaluate(run_dir, against=against, **options, **_overrides(overrides or []))
    if as_json:
        print(json.dumps(result, allow_nan=False))
    else:
        from jaxrl.training.display import evaluation_table

        print(evaluation_table(result))


def main(arguments: list[str] | None = None) -> None:
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")  # a name that the terminal cannot show is no failure
    try:
        app(arguments, prog_name="jaxrl")
    except JaxrlError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(error.exit_status)
    except Exception as error:
        if not is_from_users_code(error):
            raise
        print(users_traceback(error), end="", file=sys.stderr)
        sys.exit(1)


def _split(settings: list[str] | None) -> tuple[str | None, dict[str, Any]]:
    """The CONFIG, wherever it stands, and the overrides."""
    rest = list(settings or [])
    config = next((word for word in rest if "=" not in word or os.path.isfile(word)), None)  # noqa: PTH113
    if config is not None:
        rest.remove(config)
    return config, _overrides(rest)


def _overrides(words: list[str]) -> dict[str, Any]:
    overrides = parse_overrides(words)
    for key in overrides.keys() & {
        "config",
        "run_dir",
        "resume",
        "episodes",
        "lives",
        "deterministic",
        "best",
        "against",
    }:
        how = "Give the config's name alone" if key == "config" else f"Use the option --{key.replace('_', '-')}"
        raise ConfigError(f"'{key}' is not a config key. {how}.")
    return overrides
