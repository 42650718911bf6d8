"""`jaxrl.record`: demonstrations, as a table with a row for each decision."""

import os
from pathlib import Path
from typing import Any

from jaxrl.config.load import ConfigSource
from jaxrl.errors import ConfigError, warning_scope
from jaxrl.evaluation.players import PlayerArg, StoredRun, read_policy_source
from jaxrl.evaluation.records import DECISION_COLUMNS, decision_rows, write_table
from jaxrl.evaluation.session import DEFAULT_EPISODES, as_count, open_eval_session
from jaxrl.metrics.display import format_number, say
from jaxrl.storage.files import check_output_path
from jaxrl.storage.run_config import config_source
from jaxrl.storage.run_folder import holds_run

_SEED_SALT = 0x5EED_DE30  # so that the episodes differ from the same seed's test set, on which a clone may be judged


@warning_scope()
def record(
    player: PlayerArg,
    output: str | os.PathLike[str],
    config: ConfigSource = None,
    *,
    episodes: int = DEFAULT_EPISODES,
    deterministic: bool = False,
    best: bool = False,
    trust_code: bool = False,
    env: object = None,
    **overrides: Any,
) -> Path:
    """Play episodes, write them as demonstrations for imitation learning, and return the file's path.

    The arguments that are not listed here are those of `evaluate`.

    Args:
        player: A run folder, a checkpoint, an exported safetensors file, or a function of `(obs)` or `(obs, mask)`.
        output: The CSV file to write. It gets a row for each decision.
        config: The world to play in: a config as for `train`, or a run folder. By default a run plays in its own world.
    """
    path, wanted = check_output_path(output, [".csv"]).absolute(), as_count(episodes)
    policy = read_policy_source(player, best)
    if isinstance(config, str | os.PathLike) and Path(config).is_dir() and holds_run(Path(config)):
        config = config_source(Path(config).absolute())
    world = policy if config is None and isinstance(policy, StoredRun) else config
    with open_eval_session(world, env, overrides, wanted, trust_code=trust_code) as session:
        models, weights = session.cast(policy)
        players_for = session.players((models, weights), deterministic=deterministic)
        sample = session.evaluator(keeps_decisions=True).episodes(players_for, session.config.seed ^ _SEED_SALT, wanted)
    if not (rows := [row for row in decision_rows(sample) if row["group"] in models]):
        raise ConfigError("The player took no decision in those episodes, so there is nothing to write.")
    write_table(path, rows, DECISION_COLUMNS)
    lives, earned = len({row["life"] for row in rows}), sum(float(row["reward"]) for row in rows)
    mean = format_number(earned / lives)
    say(f"Wrote {output}: {len(rows):,} decisions in {lives:,} lives, with a mean return of {mean}.")
    return path
