"""From a request to a run under way: hold the folder, resolve the config, build the trainer, and begin or restore."""

import shlex
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

import jax

from jaxrl.config.load import to_data, translation_notes
from jaxrl.config.schema import EVAL, Config
from jaxrl.config.values import flatten
from jaxrl.envs.host.worlds import HostWorlds
from jaxrl.envs.registry import OBJECT
from jaxrl.envs.worlds import Worlds
from jaxrl.errors import ConfigError, Interrupted, JaxrlError, first_line
from jaxrl.evaluation.players import Roles
from jaxrl.launch.memory import check_growth, check_memory, explaining_out_of_memory
from jaxrl.launch.request import Request
from jaxrl.launch.resolve import resolve, say_choices
from jaxrl.metrics.display import format_number, say
from jaxrl.mlagents.run_files import unity_hooks, writing_models
from jaxrl.policy.memory.base import fusing
from jaxrl.runtime import cluster
from jaxrl.runtime.devices import describe_device, find_device, find_devices, split_cpu, use_compilation_cache
from jaxrl.signals.signal import Signal
from jaxrl.storage import orbax_arrays, run_folder
from jaxrl.storage.checkpoint_writer import set_aside_after
from jaxrl.storage.checkpoints import Checkpoint, list_checkpoints, open_checkpoint, validate_meta
from jaxrl.storage.files import CONFIG_FILE, GRID_FILE
from jaxrl.storage.policies import stored_spaces
from jaxrl.training.checkpointing import restore
from jaxrl.training.held_out import held_out_env, open_held_out
from jaxrl.training.hooks.base import Callback
from jaxrl.training.kernels import verified_rows
from jaxrl.training.loop import run_loop
from jaxrl.training.run import ActiveRun, begin
from jaxrl.training.setup import Setup
from jaxrl.training.trainer import Trainer

_MIN_SHARE = 128  # decisions of a minibatch, below which a core would do more summing of gradients than learning
_MIN_PYTHON_SHARE = 2048  # the same, where a rollout has first to be copied to the devices


def run_training(request: Request, callback: Callback | None = None) -> Path:
    """Train one run to its end, and return its folder."""
    with holding(request) as request:
        if (request.folder / GRID_FILE).is_file():
            raise ConfigError(f"{request.name} holds a sweep. Use `jaxrl sweep` to go on with it.")
        checkpoint = last_checkpoint(request)
        with writing_models(request.config, request.folder), open_trainer(request, checkpoint) as trainer:
            run = open_run(trainer, request.folder, checkpoint, say)
            if not run_loop([run], request.hooks or (), callback, unity_hooks(run)):
                when = f"after update {run.progress.update}, and saved" if run.progress.update else "before any update"
                raise Interrupted(f"Stopped {when}. {how_to_resume('train', request)}")
            best = run.best
            name = best.metric if best.metric.startswith(EVAL) else f"smoothed {best.metric}"
            note = f" The best {name} was {format_number(best.score)}, at update {best.update}."
            say(f"Finished {run.progress.decisions:,} decisions, saved in {request.name}.{note if best.update else ''}")
    return request.folder.resolve()


@contextmanager
def holding(request: Request) -> Iterator[Request]:
    """Lock the run folder and set JAX up. The request comes back with the folder that was taken."""
    config = request.config
    with cluster.propagate_errors():
        device = find_device(config.platform)
    cluster.check_equal("configs", flatten(to_data(config)))
    use_compilation_cache()
    with (
        jax.default_device(device),
        explaining_out_of_memory(),
        _leaders_folder(request) as folder,
        _explaining_lost_process(folder),
    ):
        name = request.name.with_name(folder.name) if request.is_numbered else request.name
        name = folder if cluster.process_count() > 1 else name
        say(f"Training {config.env.id} on {describe_device(device)} with JAX {jax.__version__}, in {name}")
        if request.resume and not (run_folder.holds_run(folder) or (folder / CONFIG_FILE).is_file()):
            say(f"There is no run in {name} to resume, so this is a new one.")
        for note in translation_notes(config):
            say(note)
        with run_folder.explaining_disk_errors(name):
            yield replace(request, name=name, folder=folder)


def last_checkpoint(request: Request) -> Checkpoint | None:
    """The one to resume from. A run that had the user's hooks or signals needs them again."""
    with cluster.propagate_errors():
        has_one = request.start or list_checkpoints(request.folder)
        checkpoint = validate_meta(open_checkpoint(request.start or request.folder)) if has_one else None
    cluster.check_equal("checkpoints", {"the newest": checkpoint and checkpoint.path.name})
    meta = checkpoint.meta if checkpoint else {}
    saved = {name for of_group in meta.get("signals", {}).values() for name in of_group}
    with cluster.propagate_errors():
        if request.signals is None:
            _refuse_without("signals", sorted(saved.difference(meta.get("built_in_signals", ()))))
        if request.hooks is None and cluster.is_leader():  # only the first process calls hooks
            _refuse_without("hooks", meta.get("hooks", []))
    for name in sorted(set(meta.get("hooks", ())) - {type(hook).__name__ for hook in request.hooks or ()}):
        say(f"The hook {name} is dropped.")
    return checkpoint


def _refuse_without(argument: str, names: list[str]) -> None:
    if names:
        raise ConfigError(
            f"This run has {argument} ({', '.join(names)}), which a checkpoint cannot rebuild. Pass them again from "
            f"Python, as {argument}=[...], or pass {argument}=[] to go on without them."
        )


@contextmanager
def open_trainer(request: Request, checkpoint: Checkpoint | None) -> Iterator[Trainer]:
    with cluster.propagate_errors():
        known = stored_spaces(checkpoint) if checkpoint else None
        roles, eval_env = Roles(request.config), held_out_env(request.config, request.env)
    with resolve(request.config, request.env, known, request.folder) as (config, worlds):
        say_choices(config)
        orbax_arrays.import_in_background()  # the worlds are open, so none forks in the middle of the import
        setup = make_setup(config, worlds, request.signals, roles)
        with open_held_out(setup, eval_env, known) as held_out, fusing(verified_rows(setup)):
            trainer = Trainer(setup, held_out)
            if isinstance(worlds, HostWorlds):
                worlds.check_room = lambda spec: check_growth(trainer.setup, spec)
            yield trainer


def make_setup(config: Config, worlds: Worlds, signals: Sequence[Signal] | None, roles: Roles) -> Setup:
    """For a resolved config. Refuses a run that has nothing to train, or does not fit in memory."""
    setup = Setup.of(worlds, config, select_devices(config, worlds), signals or (), roles)
    if not setup.learning:
        raise ConfigError("Every group has `random` or `plays` set, so there is nothing to train.")
    with cluster.propagate_errors():
        check_memory(setup)
    if (layout := setup.collector.layout).size > 1:
        where = f" in {cluster.process_count()} processes" if cluster.process_count() > 1 else ""
        say(f"{layout.worlds} worlds are spread over {layout.size} devices{where}.")
    return setup


def select_devices(config: Config, worlds: Worlds) -> list[jax.Device]:
    """All that the config allows. Of a CPU that jaxrl has split by itself, only as many as make a run faster."""
    devices = find_devices(config.platform, config.devices)
    if config.devices or devices[0].platform != "cpu" or not split_cpu():
        return devices
    if worlds.is_vectorised and not config.ppo.overlap:  # only the update is shared out, so that has to be large
        return devices[: max(config.ppo.minibatch_size // _MIN_PYTHON_SHARE, 1)]
    if not worlds.is_parallel or any(group.plays is not None for group in config.groups.values()):
        return devices[:1]  # Python code runs on one core
    return devices[: max(config.ppo.minibatch_size // max(config.ppo.sequence_length, _MIN_SHARE), 1)]


def open_run(trainer: Trainer, folder: Path, checkpoint: Checkpoint | None, say: Callable[[str], None]) -> ActiveRun:
    if checkpoint is None:
        return replace(begin(trainer, say), dir=folder.resolve())
    run = replace(restore(trainer, checkpoint, say), dir=folder.resolve())
    if cluster.is_leader():
        for path in set_aside_after(checkpoint.run_dir, run.progress.update):
            say(f"The later checkpoint {path.stem} is now {path}.")
    progress, total = run.progress, run.config.total_steps
    say(f"Resuming after update {progress.update}, at {progress.decisions:,} of {total:,} decisions.")
    if progress.decisions < total:
        for name, hyper in trainer.setup.hypers(progress.decisions).items():
            old, new = progress.learning_rates[name], float(hyper.learning_rate)
            if old != new:
                whose = f" of '{name}'" if len(trainer.setup.models) > 1 else ""
                say(f"The learning rate{whose} was {old:.3g} for the last update, and is {new:.3g} for the next.")
    else:
        say("The run is finished. To extend it, give a larger total_steps.")
    return run


def how_to_resume(command: str, request: Request) -> str:
    """As a command, unless the run has objects that only Python can give."""
    is_object = request.config.env.id.startswith(f"{OBJECT}:")
    objects = {"env": is_object, "hooks": request.hooks, "signals": request.signals}
    where = str(request.name if request.name.absolute() == request.folder else request.folder)
    if needed := "".join(f"{name}=..., " for name, given in objects.items() if given):
        return f"To go on:\n  jaxrl.{command}({needed}run_dir={where!r}, resume=True)"
    how = ", in each process and with its cluster options" if cluster.process_count() > 1 else ""
    return f"To go on{how}:\n  jaxrl {command} --run-dir {shlex.quote(where)} --resume"


@contextmanager
def _explaining_lost_process(folder: Path) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, ValueError) as error:
        if not cluster.is_from_lost_process(error):
            raise
        state = "No checkpoint had been written yet"
        if saved := list_checkpoints(folder):
            seconds = time.time() - saved[-1].stat().st_mtime
            state = f"The last checkpoint, of update {int(saved[-1].name)}, is {seconds:,.0f} seconds old and whole"
        problem = f"Another process has been lost ({first_line(error)})."
        raise JaxrlError(f"{problem} {state}: start all processes again with --resume.") from None


@contextmanager
def _leaders_folder(request: Request) -> Iterator[Path]:
    """The first process locks the folder, and the others use the same one."""
    folder = request.folder
    with ExitStack() as stack:
        with cluster.propagate_errors():
            if cluster.is_leader():
                folder = stack.enter_context(run_folder.hold(folder, request.is_numbered))
                run_folder.refuse_to_overwrite(folder, request.resume)
        leaders = Path(cluster.from_all(str(folder))[0])
        with cluster.propagate_errors():
            if not run_folder.is_held(leaders):
                raise ConfigError(f"{leaders} is out of reach. All processes need the run folder on a shared disk.")
        yield leaders
