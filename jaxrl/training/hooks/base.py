"""`jaxrl.Hook`, which the built-in hooks implement too, and the adapters that run the user's code as hooks."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from jaxrl.errors import ConfigError
from jaxrl.metrics.loggers import strict
from jaxrl.rollout.summary import Metrics
from jaxrl.runtime.interrupts import interruptible
from jaxrl.training.run import ActiveRun

Callback = Callable[[Metrics], object]


class Hook:
    """The base class of code that runs between updates. Pass instances to `train`, as in `hooks=[MyHook()]`."""

    def on_update(self, run: ActiveRun, metrics: Metrics) -> object:
        """Called after each update. Return true to save and stop the run.

        Args:
            run: `run.dir` is the run folder, and `run.policy(group=None, seed=0)` returns the current `Policy`.
            metrics: The update's metrics. Numbers that you add under new names are logged with them.
        """
        return None


@dataclass
class UserHook(Hook):
    """The user's hook gets a copy of the metrics, since resuming and the lessons rely on the run's values."""

    hook: Hook

    def on_update(self, run: ActiveRun, metrics: Metrics) -> object:
        before, given = strict(metrics), strict(metrics)
        with interruptible():
            stops = self.hook.on_update(run, given)
        who = f"The hook {type(self.hook).__name__}"
        for key, value in given.items():
            if key in before and value is not before[key]:
                raise ConfigError(f"{who} sets the metric '{key}', which the run has already. Give it another name.")
            number = np.asarray(value, object if isinstance(value, list | tuple) else None)
            is_number = number.size == 1 and number.dtype.kind in "biuf"
            if not isinstance(key, str) or not (is_number or value is None):
                raise ConfigError(
                    f"{who} sets the metric {key!r} to {value!r:.60}. A metric is a name with one number."
                )
            metrics.setdefault(key, value if value is None else number.item() + 0)  # True is logged as 1
        return stops


@dataclass
class CallbackHook(Hook):
    callback: Callback

    def on_update(self, run: ActiveRun, metrics: Metrics) -> object:
        with interruptible():
            return self.callback(strict(metrics))
