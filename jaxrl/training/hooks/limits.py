"""Logging the multipliers of `limits`, and saying when a limit is not kept."""

import math
from collections.abc import Sequence

from jaxrl.envs.infos import SUM
from jaxrl.errors import suggest, warn
from jaxrl.metrics.display import format_number
from jaxrl.rollout.summary import Metrics, named_groups, to_python
from jaxrl.signals import limit
from jaxrl.training.hooks.base import Hook
from jaxrl.training.run import ActiveRun

_NEVER_SEEN = "limits has '{name}', but no info has had that number so far, so nothing is limited. {advice}"
_PATIENCE = 100  # lives
_TOLERANCE = 0.1  # of the bound, since a cost that is held at its bound is above it half of the time
_NOT_MET = (
    "The limit {name}: {bound} is not met{whose}: a life's {name}_sum is about {cost}{when}. No policy may be able to "
    "keep it. Otherwise, train for longer."
)


def never_seen(name: str, known: Sequence[str]) -> str:
    return _NEVER_SEEN.format(name=name, advice=suggest(name, known) if known else "")


def ended_lives(totals: Metrics) -> int:
    return totals.get("deaths", 0) + totals.get("truncations", 0)


class Limits(Hook):
    def __init__(self, run: ActiveRun) -> None:
        self._warned: set[str] = set()
        self._unseen, self._lives_before = set(run.config.limits), ended_lives(run.progress.totals)

    def on_update(self, run: ActiveRun, metrics: Metrics) -> None:
        worlds, named = run.trainer.collector.worlds, named_groups(run.trainer.setup.models)
        has_waited = ended_lives(metrics) - self._lives_before >= (1 if run.finished else _PATIENCE)
        for name, bound in run.config.limits.items():
            if metrics.get(name + SUM) is not None or any(key.endswith(name + SUM) for key in run.best.costs):
                self._unseen.discard(name)
            if name in self._unseen and has_waited and self._is_new(name):
                warn(never_seen(name, worlds.stat_names))
            for group, learner in run.state.learners.items():
                prefix, whose = (f"{group}/", f" by '{group}'") if group in named else ("", "")
                state = run.trainer.layout.local_part(learner.signal_states[limit.PREFIX + name])
                multiplier, integral, lives = to_python([state[key] for key in ("multiplier", "integral", "lives")])
                metrics[f"limits/{prefix}{name}/multiplier"] = multiplier
                total, count = run.best.costs.get(prefix + name + SUM, (0, 0))
                is_over = count and total / count > bound + _TOLERANCE * abs(bound)
                is_at_ceiling = math.exp(integral) > 0.99 * limit.MAX_MULTIPLIER
                if run.finished and not lives.count:
                    warn(f"No life has ended, so the limit {name} had no effect. Set env.max_episode_ticks.")
                elif is_over and (run.finished or (is_at_ceiling and self._is_new(prefix + name + SUM))):
                    when = " at the end of the run" if run.finished else ", although the cost now outweighs the reward"
                    cost = format_number(total / count)
                    warn(_NOT_MET.format(name=name, bound=format_number(bound), whose=whose, cost=cost, when=when))

    def _is_new(self, topic: str) -> bool:
        is_new = topic not in self._warned
        self._warned.add(topic)
        return is_new
