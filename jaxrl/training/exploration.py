"""`signals.auto`: turning on the novelty bonus in a world whose rewards lead nowhere."""

from dataclasses import dataclass

from jaxrl.config.signals import IntrinsicConfig, SignalsConfig
from jaxrl.ppo.report import LearnReport
from jaxrl.reporting.display import say
from jaxrl.rollout.summary import Metrics
from jaxrl.runtime import cluster
from jaxrl.storage.run_config import write_config
from jaxrl.training.hook import Hook, LiveRun
from jaxrl.training.run import ActiveRun

_TICKS, _DECISIONS = 256, 16_000  # to have seen before judging
_RARE = 2000  # decisions to a death


def is_stuck(totals: Metrics, reports: list[LearnReport]) -> bool:
    """The world has paid nothing at all; or it has only cost, and hardly any life has found an end."""
    is_silent = not any(report.target.mean or report.target.variance for report in reports)
    return is_silent or (totals["reward_total"] < 0 and totals["deaths"] * _RARE < totals["decisions"])


@dataclass
class AutoExploration(Hook):
    """Runs that need no bonus are spared its time, at the price of a second compilation for those that do."""

    active: ActiveRun

    def on_update(self, run: LiveRun, metrics: Metrics) -> None:
        active, setup = self.active, self.active.trainer.setup
        config, totals = setup.config, active.progress.totals
        if not config.signals.auto or config.signal_names or setup.signals or active.finished:
            return
        has_seen_enough = metrics["update"] * config.ppo.rollout_length >= _TICKS and totals["decisions"] >= _DECISIONS
        reports = [report for report in active.latest.report.learning.values() if report.target.count]
        if has_seen_enough and reports and is_stuck(totals, reports):
            say(f"After update {metrics['update']}, no reward leads anywhere yet, so signals.rnd is turned on.")
            # A bonus that stayed would go on drawing the policy away from what it has found.
            fading = IntrinsicConfig(steps=(totals["decisions"] + config.total_steps) // 2)
            config = config.model_copy(update={"signals": SignalsConfig(rnd=fading)})
            active.state = active.trainer.take_on_signals(config, active.state)
            if cluster.is_leader():
                write_config(run.dir, config)
