"""The arguments `hooks` and `signals`."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from jaxrl.errors import ConfigError
from jaxrl.signals.signal import Signal
from jaxrl.storage.checkpoints import Checkpoint
from jaxrl.training.hook import Hook

T = TypeVar("T", Hook, Signal)


def instances(kind: type[T], given: object) -> list[T]:
    items: list[Any] = list(given) if isinstance(given, list | tuple) else [] if given is None else [given]
    for item in items:
        if not isinstance(item, kind):
            name = f"jaxrl.{kind.__name__}"
            advice = f" Write {item.__name__}()." if isinstance(item, type) and issubclass(item, kind) else ""
            raise ConfigError(f"{kind.__name__.lower()}s takes a list of {name} objects, not {item!r:.60}.{advice}")
        if isinstance(item, Hook) and getattr(item.on_update, "__func__", None) is Hook.on_update:
            raise ConfigError(f"The hook {type(item).__name__} does not define on_update(run, metrics).")
    return items


def sorted_out(signals: Any, overrides: dict[str, Any]) -> tuple[Sequence[Signal] | None, dict[str, Any]]:
    """As a dict, the argument `signals` is the config's section of that name."""
    return (None, {"signals": signals, **overrides}) if isinstance(signals, Mapping) else (signals, overrides)


def refuse_to_drop_signals(checkpoint: Checkpoint | None, given: object) -> None:
    meta = checkpoint.meta if checkpoint else {}
    saved = {name for of_group in meta.get("signals", {}).values() for name in of_group}
    if given is None and (names := sorted(saved.difference(meta.get("built_in_signals", ())))):
        raise ConfigError(
            f"This run learns with signals ({', '.join(names)}), which a checkpoint cannot rebuild. Pass them again "
            "from Python, as signals=[...], or pass signals=[] to go on without them."
        )
