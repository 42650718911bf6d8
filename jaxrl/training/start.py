"""All that comes before a first update: the folder, the devices, the worlds, and a new or restored session."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax

from jaxrl.config import cluster
from jaxrl.config.load import Source, to_data, translation_notes
from jaxrl.config.runtime import describe_device, find_device, find_devices, use_compilation_cache
from jaxrl.config.schema import Config
from jaxrl.config.unity import UNITY
from jaxrl.config.values import flatten
from jaxrl.envs.registry import config_and_env, open_worlds
from jaxrl.errors import ConfigError
from jaxrl.storage import run_folder
from jaxrl.storage.checkpoints import Checkpoint, open_latest, saved_in, set_aside_newer
from jaxrl.storage.policies import stored_spaces
from jaxrl.training.backends import DeviceTrainer, trainer_for
from jaxrl.training.display import say
from jaxrl.training.limits import check_memory, explaining_a_full_disk, explaining_exhaustion
from jaxrl.training.session import Session, begin, restore
from jaxrl.training.trainer import Trainer


@dataclass(frozen=True)
class Request:
    """What was asked for, resolved."""

    config: Config
    env: Any  # if it was given as an object
    folder: Path
    source: Source  # of the config


@contextmanager
def opened(
    source: Source,
    env: Any,
    run_dir: str | os.PathLike[str] | None,
    resume: bool,
    overrides: Mapping[str, Any],
    kind: str = "",
) -> Iterator[Request]:
    """With the folder held and JAX set up. `kind` ends the name of a new folder."""
    new = False
    if run_dir is None:
        config = config_and_env(source, env, overrides)[0]
        run_dir, new = run_folder.default_run_dir(config, resume, kind), not resume and not config.stock
    folder = Path(run_dir).expanduser()
    with cluster.together():
        if resume and source is None and (folder / run_folder.CONFIG_FILE).is_file():
            source = folder / run_folder.CONFIG_FILE
        config, env = config_and_env(source, env, overrides)
        device = find_device(config.platform)
    cluster.refuse_differences("configs", flatten(to_data(config)))
    use_compilation_cache()
    with (
        jax.default_device(device),
        explaining_exhaustion(),
        cluster.explaining_losses(),
        _held(folder, new, resume) as folder,
    ):
        say(f"Training {config.env.id} on {describe_device(device)} with JAX {jax.__version__}, in {folder}")
        if resume and not (folder / run_folder.CONFIG_FILE).is_file():
            say(f"There is no run in {folder} to resume, so this is a new one.")
        for note in translation_notes(config):
            say(note)
        with explaining_a_full_disk(folder):
            yield Request(config, env, folder, source)


def last_checkpoint(folder: Path) -> Checkpoint | None:
    with cluster.together():
        checkpoint = open_latest(folder) if saved_in(folder) else None
    cluster.refuse_differences("checkpoints", {"the newest": checkpoint and checkpoint.path.name})
    return checkpoint


@contextmanager
def open_trainer(request: Request, checkpoint: Checkpoint | None, runs: int = 1) -> Iterator[Trainer]:
    config = request.config
    _check_fits_cluster(config)
    with ExitStack() as stack:
        with cluster.together():
            share = config.with_env(num_envs=cluster.share_of(config.env.num_envs))
            known = stored_spaces(checkpoint) if checkpoint else None
            worlds = stack.enter_context(open_worlds(share, request.env, known))
        spaces = {
            f"{field} of '{name}'": repr(getattr(group, field))
            for name, group in worlds.spec.groups.items()
            for field in ("observation_space", "action_space", "world_state_size")
        }
        cluster.refuse_differences("spaces", {"the groups": list(worlds.spec.groups)} | spaces)
        trainer = trainer_for(worlds, config, find_devices(config.platform, config.devices))
        if not trainer.learning:
            raise ConfigError("Every group is set to play at random, so there is nothing to train.")
        layout, device = trainer.layout, find_device(config.platform)
        # Simulated devices share one memory, and Python worlds are all collected on the first device.
        all_on_one = device.platform == "cpu" or not isinstance(trainer, DeviceTrainer)
        with cluster.together():
            check_memory(trainer, device, layout.rows if all_on_one else layout.each, runs)
        if layout.size > 1:
            where = f" in {cluster.process_count()} processes" if cluster.process_count() > 1 else ""
            say(f"{layout.worlds} worlds are spread over {layout.size} devices{where}.")
        yield trainer


def open_session(trainer: Trainer, checkpoint: Checkpoint | None, say: Callable[[str], None]) -> Session:
    if checkpoint is None:
        return begin(trainer, say)
    session = restore(trainer, checkpoint, say)
    if cluster.is_leader():
        set_aside_newer(checkpoint)
    progress, total = session.progress, trainer.config.total_steps
    say(f"Resuming after update {progress.update}, at {progress.decisions:,} of {total:,} decisions.")
    if progress.decisions < total:
        for name, hyper in trainer.hypers(progress.decisions).items():
            old, new = progress.learning_rates[name], float(hyper.learning_rate)
            if old != new:
                whose = f" of '{name}'" if len(trainer.models) > 1 else ""
                say(f"The learning rate{whose} was {old:.3g} for the last update, and is {new:.3g} for the next.")
    else:
        say("The run is finished. To extend it, give a larger total_steps.")
    return session


@contextmanager
def _held(folder: Path, new: bool, resume: bool) -> Iterator[Path]:
    """The leader's folder is everyone's."""
    with ExitStack() as stack:
        with cluster.together():
            if cluster.is_leader():
                folder = stack.enter_context(run_folder.hold(folder, new))
                run_folder.refuse_to_overwrite(folder, resume)
        leaders = Path(cluster.from_all(str(folder.absolute()))[0])
        with cluster.together():
            if not run_folder.is_held(leaders):
                raise ConfigError(f"{leaders} is out of reach. All processes need the run folder on a shared disk.")
        yield folder if cluster.is_leader() else leaders


def _check_fits_cluster(config: Config) -> None:
    processes = cluster.process_count()
    if processes > 1 and config.env.id.startswith(UNITY):
        raise ConfigError("A Unity run has one process. For more scenes, raise env.num_envs.")
    if config.env.num_envs < processes:
        raise ConfigError(f"env.num_envs counts the worlds of all {processes} processes, so it must be at least that.")
