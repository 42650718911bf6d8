"""A behaviour's reward signals and cloning, as jaxrl's `signals`."""

from collections.abc import Iterator
from typing import Any

from jaxrl.config.mlagents.schema import Behavior, Exploration

_MOST_BONUS = 0.1  # ML-Agents' default of 1 multiplies an error that soon is tiny, and jaxrl's bonus never shrinks


def translate_signals(trainer: Behavior) -> dict[str, Any]:
    """Strengths count against the extrinsic one, as only their ratios matter to standardised advantages."""
    given, cloning = trainer.reward_signals, trainer.behavioral_cloning
    extrinsic, gail = given.extrinsic.strength if given.extrinsic else 0, given.gail

    def bonus(own: Exploration | None) -> object:
        return own and {"strength": min(own.strength / (extrinsic or 1), _MOST_BONUS), "gamma": own.gamma}

    return {
        "auto": False,
        "world_reward": extrinsic > 0,
        "rnd": bonus(given.rnd),
        "curiosity": bonus(given.curiosity),
        "gail": gail
        and {"demos": gail.demo_path, "strength": gail.strength / (extrinsic or 1)}
        | {"use_actions": gail.use_actions, "learning_rate": gail.learning_rate},
        "cloning": cloning
        and {"demos": cloning.demo_path, "strength": cloning.strength, "steps": cloning.steps or None},
    }


def discount(trainer: Behavior) -> float:
    given = trainer.reward_signals
    return next(signal.gamma for signal in (given.extrinsic, given.gail, given.curiosity, given.rnd) if signal)


def signal_notes(trainer: Behavior) -> Iterator[str]:
    given = trainer.reward_signals
    if given.curiosity or given.rnd:
        yield f"The strength of curiosity and rnd counts in spreads of the returns, and is at most {_MOST_BONUS}."
    if given.gail and given.gail.gamma != discount(trainer):
        yield "GAIL's reward is discounted by the extrinsic gamma."
    if not (given.extrinsic and given.extrinsic.strength):
        yield "There is no extrinsic reward signal, so the scene's rewards are reported and not learnt from."
