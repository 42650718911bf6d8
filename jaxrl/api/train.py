"""`jaxrl.train`: from a config to a finished run."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from jaxrl.config.load import ConfigSource
from jaxrl.errors import ConfigError, warning_scope
from jaxrl.launch.request import Request, read_request
from jaxrl.launch.start import run_training
from jaxrl.metrics.loggers import read_metrics
from jaxrl.signals.signal import Signal
from jaxrl.training.hooks.base import Callback, Hook

T = TypeVar("T", Hook, Signal)


@dataclass(frozen=True)
class Run:
    """A run that `train`, `sweep` or `clone` has written to disk.

    Attributes:
        dir: The run folder. Pass it to `evaluate`, `load_policy` or `export`.
    """

    dir: Path

    @property
    def metrics(self) -> list[dict[str, Any]]:
        """The logged metrics, as one dict for each update. They are read from the run's `metrics.jsonl`."""
        return read_metrics(self.dir)


@warning_scope()
def train(
    config: ConfigSource = None,
    *,
    env: object = None,
    run_dir: str | os.PathLike[str] | None = None,
    resume: bool = False,
    callback: Callback | None = None,
    hooks: Sequence[Hook] = (),
    signals: Sequence[Signal] | Mapping[str, Any] | None = None,
    **overrides: Any,
) -> Run:
    """Train a policy until its agents have made `total_steps` decisions, and return the `Run`.

    To train one run in several processes, call `jax.distributed.initialize` and then this function in each of them.

    Args:
        config: A YAML file in jaxrl's or ML-Agents' format, the name of a shipped config, or a dict. Without one, a new
            run uses the defaults and a resumed run uses its stored config.
        env: The environment: an `env.id`, a dict of `env` keys, an environment object, or a function that makes one.
        run_dir: The run folder. The default is a new folder under `runs/`.
        resume: Continue from the newest intact checkpoint in `run_dir`, or start the run if there is none.
        callback: A function that gets each update's metrics. If it returns true, the run saves and stops.
        hooks: `Hook` objects to call after each update. Pass them again when you resume, or `[]` to drop them.
        signals: `Signal` objects, which add rewards or losses. Pass them again when you resume, or `[]` to drop them.
            A dict is read as the config's `signals` section.
        **overrides: Config keys, such as `total_steps=1e6`, `ppo={"epochs": 4}` or `**{"ppo.epochs": 4}`.

    Raises:
        ConfigError: The config or the run folder is not usable.
        ContractError: The environment returned something that the trainer cannot accept.
        KeyboardInterrupt: Ctrl-C or SIGTERM stopped the run, after it was saved.
    """
    request = read_request(config, env, with_signals_section(overrides, signals), run_dir, resume)
    return Run(run_training(with_objects(request, hooks, signals), callback))


def with_signals_section(overrides: dict[str, Any], signals: object) -> dict[str, Any]:
    """As a dict, the argument `signals` is the config's section of that name."""
    return {"signals": signals, **overrides} if isinstance(signals, Mapping) else overrides


def with_objects(request: Request, hooks: object, signals: object) -> Request:
    hooks = None if hooks in ((), None) else _instances(Hook, hooks)
    signals = None if isinstance(signals, Mapping | None) else _instances(Signal, signals)
    return replace(request, hooks=hooks, signals=signals)


def _instances(kind: type[T], given: object) -> list[T]:
    items: list[Any] = list(given) if isinstance(given, list | tuple) else [given]
    for item in items:
        if not isinstance(item, kind):
            name = f"jaxrl.{kind.__name__}"
            advice = f" Write {item.__name__}()." if isinstance(item, type) and issubclass(item, kind) else ""
            raise ConfigError(f"{kind.__name__.lower()}s takes a list of {name} objects, not {item!r:.60}.{advice}")
        if isinstance(item, Hook) and getattr(item.on_update, "__func__", None) is Hook.on_update:
            raise ConfigError(f"The hook {type(item).__name__} does not define on_update(run, metrics).")
    return items
