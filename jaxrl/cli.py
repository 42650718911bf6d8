"""The command line. It only parses, calls the Python API, and turns failures into exit statuses."""

import errno
import json
import os
import shlex
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer

import jaxrl
from jaxrl.config.load import parse_overrides, parse_values
from jaxrl.config.mlagents.translate import AS_PPO, AsksForSAC
from jaxrl.errors import ConfigError, Interrupted, JaxrlError, is_from_users_code, printable, users_traceback
from jaxrl.versions import check_jax_and_flax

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
        help="A YAML file or the name of a shipped config, then overrides such as ppo.epochs=4.",
    ),
]
Overrides = Annotated[list[str] | None, typer.Argument(metavar="[key=value ...]", help="Overrides, such as seed=1.")]
RunDir = Annotated[Path, typer.Argument(metavar="RUN_DIR", help="The run folder, or one of its checkpoints.")]
Output = Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="The file to write.")]
Deterministic = Annotated[bool, typer.Option("--deterministic", help="Take the most likely actions; do not sample.")]
Best = Annotated[bool, typer.Option("--best", help="Use the run's best policy instead of its latest.")]
Against = Annotated[
    str | None, typer.Option(help="Who plays the other teams: random, a run, a safetensors file or FILE.py:function.")
]
TrustCode = Annotated[bool, typer.Option("--trust-code", help="Allow importing the opponent's custom modules.")]
_OPTIONS = {"run_dir", "resume", "episodes", "lives", "deterministic", "best", "against", "output", "ticks", "fps", "x"}
_OPTIONS |= {"seeds", "grid", "cluster", "coordinator", "processes", "process_id", "trust_code", "jobs"}
_OPTIONS |= {"records", "decisions", "metric"}
_ARGUMENTS = {"config", "runs", "players", "player", "demos", "metrics", "timeline", "callback", "hooks"}  # in Python


@app.command()
def train(
    context: typer.Context,
    settings: Settings = None,
    run_dir: Annotated[Path | None, typer.Option(help="The run folder. [default: a new one in runs/]")] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Continue from the newest intact checkpoint.")] = False,
    force: Annotated[bool, typer.Option("--force", help="Move an existing run aside and start again.")] = False,
    run_id: Annotated[str | None, typer.Option(help="Use RESULTS_DIR/RUN_ID as the run folder.")] = None,
    results_dir: Annotated[str | None, typer.Option(help="The folder for --run-id. [default: results]")] = None,
    initialize_from: Annotated[str | None, typer.Option(metavar="RUN_ID", help="Copy that run's weights.")] = None,
    inference: Annotated[bool, typer.Option("--inference", help="Play the run's policy without learning.")] = False,
    seed: Annotated[int, typer.Option(help="Sets the config key seed.", show_default=False)] = -1,
    num_envs: Annotated[int | None, typer.Option(help="Sets env.num_envs.")] = None,
    env: Annotated[str | None, typer.Option(metavar="PATH", help="A Unity build. Sets env.id=unity:PATH.")] = None,
    no_graphics: Annotated[bool, typer.Option("--no-graphics", help="Sets unity.no_graphics.")] = False,
    time_scale: Annotated[float | None, typer.Option(help="Sets unity.time_scale.")] = None,
    base_port: Annotated[int | None, typer.Option(help="Sets unity.base_port.")] = None,
    num_areas: Annotated[int | None, typer.Option(help="Sets unity.num_areas.")] = None,
    timeout_wait: Annotated[float | None, typer.Option(help="Sets unity.timeout.")] = None,
    width: Annotated[int | None, typer.Option(help="Sets unity.width.")] = None,
    height: Annotated[int | None, typer.Option(help="Sets unity.height.")] = None,
    quality_level: Annotated[int | None, typer.Option(help="Sets unity.quality_level.")] = None,
    target_frame_rate: Annotated[int | None, typer.Option(help="Sets unity.target_frame_rate.")] = None,
    capture_frame_rate: Annotated[int | None, typer.Option(help="Sets unity.capture_frame_rate.")] = None,
    max_lifetime_restarts: Annotated[int | None, typer.Option(help="Sets env.max_restarts; -1 is no limit.")] = None,
    deterministic: Annotated[bool, typer.Option("--deterministic", help="With --inference, act greedily.")] = False,
    load: Annotated[bool, typer.Option("--load", hidden=True)] = False,
    torch_device: Annotated[str | None, typer.Option(hidden=True)] = None,
    restarts_rate_limit_n: Annotated[int | None, typer.Option(hidden=True)] = None,
    restarts_rate_limit_period_s: Annotated[int | None, typer.Option(hidden=True)] = None,
    no_graphics_monitor: Annotated[bool, typer.Option("--no-graphics-monitor", hidden=True)] = False,
    debug: Annotated[bool, typer.Option("--debug", hidden=True)] = False,
    train: Annotated[bool, typer.Option("--train", hidden=True)] = False,
    torch: Annotated[bool, typer.Option("--torch", hidden=True)] = False,
    tensorflow: Annotated[bool, typer.Option("--tensorflow", hidden=True)] = False,
    env_args: Annotated[list[str] | None, typer.Option(metavar="...", help="Pass all later words to Unity.")] = None,
    cluster: Annotated[bool, typer.Option("--cluster", help="Join the other tasks of a SLURM job or TPU pod.")] = False,
    coordinator: Annotated[str | None, typer.Option(metavar="HOST:PORT", help="The address of process 0.")] = None,
    processes: Annotated[int | None, typer.Option(help="How many processes join at --coordinator.")] = None,
    process_id: Annotated[int | None, typer.Option(help="The number of this process, counted from 0.")] = None,
) -> None:
    """Train a policy. With no arguments, train the built-in arena."""
    check_jax_and_flax()
    from jaxrl.mlagents.flags import only_play, read_flags
    from jaxrl.runtime.cluster import join

    config, overrides = _split(settings)
    if cluster or (coordinator, processes, process_id) != (None, None, None):
        join(coordinator, processes, process_id)
    with _explaining_interruption():
        command = read_flags(config, overrides, run_dir, context.params)
        if command.inference:
            only_play(command, deterministic)
        else:
            jaxrl.train(command.config, run_dir=command.run_dir, resume=command.resume, **command.overrides)


@app.command()
def sweep(
    settings: Settings = None,
    seeds: Annotated[int | None, typer.Option(help="How many seeds, counting up from seed. [default: 3]")] = None,
    grid: Annotated[list[str] | None, typer.Option(metavar="KEY=A,B,...", help="Values to try. Repeatable.")] = None,
    run_dir: Annotated[Path | None, typer.Option(help="The sweep's folder. [default: a new one in runs/]")] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Continue every run that has not finished.")] = False,
    jobs: Annotated[int, typer.Option(help="How many runs train at once, each in a process of its own.")] = 1,
) -> None:
    """Train each combination of settings with several seeds, and print a table of the results."""
    config, overrides = _split(settings)
    pairs = [word.partition("=")[::2] for word in grid or []]
    if len(values := {key.strip(): parse_values(key, listed) for key, listed in pairs}) < len(pairs):
        raise ConfigError("--grid names a key twice. Give all its values at once, as in --grid KEY=A,B.")
    with _explaining_interruption():
        jaxrl.sweep(config, seeds=seeds, grid=values or None, run_dir=run_dir, resume=resume, jobs=jobs, **overrides)


@app.command()
def check(
    settings: Settings = None,
    print_config: Annotated[
        bool, typer.Option("--print-config", help="Only print the final config, with the origin of each key.")
    ] = False,
) -> None:
    """Test a config and its environment with random actions, and report any problems."""
    config, overrides = _split(settings)
    if print_config:
        check_jax_and_flax()
        from jaxrl.api.check import resolved_yaml

        with redirect_stdout(sys.stderr):  # whatever the environment prints must not mix with the result
            text = resolved_yaml(config, overrides)
        print(text)
    else:
        jaxrl.check(config, **overrides)


@app.command("eval")
def evaluate(
    run_dir: RunDir,
    others: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[OTHER ...] [key=value ...]",
            help="Players to compare with (runs, safetensors files, FILE.py:function or random), then overrides.",
        ),
    ] = None,
    episodes: Annotated[int | None, typer.Option(help="How many episodes to play. [default: 100]")] = None,
    lives: Annotated[int | None, typer.Option(help="Measure this many lives instead of episodes.")] = None,
    deterministic: Deterministic = False,
    best: Best = False,
    against: Against = None,
    trust_code: TrustCode = False,
    records: Annotated[Path | None, typer.Option(metavar="FILE.csv", help="Write a row for each life.")] = None,
    decisions: Annotated[Path | None, typer.Option(metavar="FILE.csv", help="Write a row for each decision.")] = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", metavar="FILE", help="Plot the comparison.")] = None,
    metric: Annotated[list[str] | None, typer.Option(help="A metric to compare by. Repeatable.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the result as one JSON object.")] = False,
) -> None:
    """Measure a trained policy on test episodes, or compare several policies on the same episodes."""
    players, options = _names_and_overrides(others)
    if players and lives is not None:
        raise ConfigError("A comparison goes by episodes, so it takes no --lives. env.max_episode_ticks shortens them.")
    if (output or metric) and not players:
        option = "--output draws" if output else "--metric is for"
        raise ConfigError(f"{option} a comparison, so name a second player. --records writes a table.")
    given = {"episodes": episodes, "lives": lives, "output": output, "against": against, "metrics": metric or None}
    options |= {name: value for name, value in given.items() if value is not None}
    options |= {"deterministic": deterministic, "best": best, "trust_code": trust_code}
    options |= {"records": records, "decisions": decisions}
    with redirect_stdout(sys.stderr):  # whatever the environment prints must not mix with the result
        result = jaxrl.compare([str(run_dir), *players], **options) if players else jaxrl.evaluate(run_dir, **options)
    if as_json:
        print(json.dumps(result, allow_nan=False))
    else:
        from jaxrl.metrics.table import comparison_table, evaluation_table

        print(comparison_table(result) if players else evaluation_table(result))


@app.command()
def record(
    player: Annotated[str, typer.Argument(metavar="RUN_DIR", help="A run, a safetensors file or FILE.py:function.")],
    output: Output,
    settings: Settings = None,
    episodes: Annotated[int, typer.Option(help="How many episodes to record.")] = 100,
    deterministic: Deterministic = False,
    best: Best = False,
    trust_code: Annotated[bool, typer.Option("--trust-code", help="Allow importing custom modules.")] = False,
) -> None:
    """Record demonstrations, as a CSV file with a row for each decision."""
    config, overrides = _split(settings)
    overrides |= {"episodes": episodes, "deterministic": deterministic, "best": best, "trust_code": trust_code}
    jaxrl.record(player, output, config, **overrides)


@app.command()
def clone(
    demos: Annotated[str, typer.Argument(metavar="DEMOS", help="A table, a .demo file, a folder or minari:ID.")],
    settings: Settings = None,
    run_dir: Annotated[Path | None, typer.Option(help="The run folder. [default: a new one in runs/]")] = None,
) -> None:
    """Train a policy from demonstrations alone, by behavioural cloning."""
    config, overrides = _split(settings)
    with _explaining_interruption():
        jaxrl.clone(demos, config, run_dir=run_dir, **overrides)


@app.command()
def play(
    run_dir: RunDir,
    output: Output,
    overrides: Overrides = None,
    episodes: Annotated[int, typer.Option(help="How many episodes to show.")] = 1,
    ticks: Annotated[int | None, typer.Option(help="Stop after this many frames. [default: 500 an episode]")] = None,
    fps: Annotated[float, typer.Option(help="Frames per second, with one frame for each tick.")] = 10,
    deterministic: Deterministic = False,
    best: Best = False,
    against: Against = None,
    trust_code: TrustCode = False,
) -> None:
    """Write a GIF of a trained policy playing."""
    options = _overrides(overrides or []) | {"deterministic": deterministic, "best": best, "trust_code": trust_code}
    jaxrl.play(run_dir, output, episodes=episodes, ticks=ticks, fps=fps, against=against, **options)


@app.command()
def plot(
    output: Output,
    runs: Annotated[list[str] | None, typer.Argument(metavar="RUN_DIR...", help="The run folders.")] = None,
    metric: Annotated[list[str] | None, typer.Option(help="A metric to draw in its own panel. Repeatable.")] = None,
    x: Annotated[str, typer.Option("--x", help="Axis: decisions, env_steps, wall_seconds or update.")] = "decisions",
    timeline: Annotated[
        bool, typer.Option("--timeline", help="Draw a timeline of slots, for one run or [CONFIG] [key=value ...].")
    ] = False,
    ticks: Annotated[int, typer.Option(help="The length of the timeline, in ticks.")] = 150,
) -> None:
    """Draw learning curves with intervals over seeds, or a timeline of one world's slots."""
    places, overrides = _names_and_overrides(runs) if timeline else (runs or [], {})
    jaxrl.plot(places, output, metrics=metric, x=x, timeline=timeline, ticks=ticks, **overrides)


@app.command()
def export(
    run_dir: RunDir,
    output: Output,
    format: Annotated[str | None, typer.Option(help="onnx, unity, stablehlo or safetensors.")] = None,
    group: Annotated[str | None, typer.Option(help="The group to export, if the run has several.")] = None,
    best: Best = False,
    trust_code: Annotated[bool, typer.Option("--trust-code", help="Allow importing custom modules.")] = False,
) -> None:
    """Export a trained policy to a file. By default, the file's suffix chooses the format."""
    jaxrl.export(run_dir, output, format=format, group=group, best=best, trust_code=trust_code)


def main(arguments: list[str] | None = None) -> None:
    run_command(lambda: _run(sys.argv[1:] if arguments is None else arguments))


def _run(arguments: list[str]) -> None:
    """As for `mlagents-learn`, `--env-args` takes the whole rest of the line."""
    place = [*arguments, "--env-args"].index("--env-args")
    try:
        app(arguments[:place] + [f"--env-args={word}" for word in arguments[place + 1 :]], prog_name="jaxrl")
    except AsksForSAC as error:
        if arguments[0] != "train":
            raise
        command = shlex.join(["jaxrl", *arguments[:place], AS_PPO, *arguments[place:]])
        raise ConfigError("\n".join([*str(error).splitlines()[:-1], f"  {command}"])) from None


def run_command(command: Callable[[], object]) -> None:
    """Run `command`, and turn its failures into messages and exit statuses."""
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")  # a name that the terminal cannot show is no failure
    try:
        with _explaining_interruption():
            command()
    except JaxrlError as error:
        _fail(f"Error: {printable(str(error), lines=True)}", error.exit_status)
    except Exception as error:
        if is_from_users_code(error):
            _fail(users_traceback(error).rstrip("\n"), 1)
        if isinstance(error, OSError) and error.errno in (errno.ENAMETOOLONG, errno.EACCES, errno.ELOOP):
            _fail(f"Error: {error.strerror}: {printable(str(error.filename))}", ConfigError.exit_status)
        raise


def _fail(message: str, status: int) -> NoReturn:
    cluster = sys.modules.get("jaxrl.runtime.cluster")  # importing it would load JAX
    if cluster and cluster.process_count() > 1:
        print(f"[process {cluster.process_index()}] {message}", file=sys.stderr)
        cluster.leave(status)
    print(message, file=sys.stderr)
    sys.exit(status)


@contextmanager
def _explaining_interruption() -> Iterator[None]:
    """A command that saves needs this inside it too, since Typer would exit in silence."""
    try:
        yield
    except KeyboardInterrupt as stop:
        _fail(str(stop) if isinstance(stop, Interrupted) else "Stopped at once, without saving.", 1)


def _names_and_overrides(words: list[str] | None) -> tuple[list[str], dict[str, Any]]:
    keys = [word for word in words or [] if "=" in word and not os.path.exists(word)]  # noqa: PTH110
    return [word for word in words or [] if word not in keys], _overrides(keys)


def _split(settings: list[str] | None) -> tuple[str | None, dict[str, Any]]:
    """The CONFIG, wherever it stands, and the overrides."""
    rest = list(settings or [])
    config = next((word for word in rest if "=" not in word or os.path.isfile(word)), None)  # noqa: PTH113
    if config is not None:
        rest.remove(config)
    return config, _overrides(rest)


def _overrides(words: list[str]) -> dict[str, Any]:
    overrides = parse_overrides(words)
    # As in Python, `signals` with a dict is the config's section. Other values would be taken for Signal objects.
    arguments = _ARGUMENTS if isinstance(overrides.get("signals", {}), dict) else {*_ARGUMENTS, "signals"}
    for key in overrides.keys() & {*arguments, *_OPTIONS}:
        how = f"Some commands have the option --{key.replace('_', '-')}" if key in _OPTIONS else "See --help"
        raise ConfigError(f"'{key}' is not a config key. {how}.")
    return overrides
