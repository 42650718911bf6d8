"""`jaxrl.evaluate` and `jaxrl.compare`: measuring trained policies in fresh worlds."""

import os
from collections.abc import Callable, Mapping, Sequence
from itertools import combinations
from typing import Any

from jaxrl.errors import ConfigError, suggest, warning_scope
from jaxrl.evaluation.players import PlayerArg, PolicySource, StoredRun, read_policy_source
from jaxrl.evaluation.records import table_paths, write_tables
from jaxrl.evaluation.sample import Sample
from jaxrl.evaluation.session import DEFAULT_EPISODES, as_count, open_eval_session
from jaxrl.evaluation.statistics import Series, estimate, ratings
from jaxrl.metrics.plots.comparison import draw_comparison
from jaxrl.metrics.plots.style import SUFFIXES, save
from jaxrl.metrics.score import learner_prefixes
from jaxrl.rollout.summary import Metrics, with_stats
from jaxrl.storage.files import check_output_path

Location = str | os.PathLike[str]
_Samples = list[tuple[dict[str, str], Sample]]


@warning_scope()
def evaluate(
    run_dir: str | os.PathLike[str],
    *,
    episodes: int | None = None,
    lives: int | None = None,
    deterministic: bool = False,
    best: bool = False,
    against: PlayerArg | None = None,
    trust_code: bool = False,
    records: Location | None = None,
    decisions: Location | None = None,
    env: object = None,
    **overrides: Any,
) -> dict[str, Any]:
    """Play a run's policy on a fixed set of test episodes, without learning, and measure it.

    Args:
        run_dir: The run folder, or one of its checkpoints.
        episodes: How many episodes to play. The default is 100.
        lives: Measure this many lives instead of episodes. Use it if episodes are long or never end.
        deterministic: Take the most likely actions instead of sampling them.
        best: Use the policy that scored best on `checkpoint.best_by`, instead of the latest.
        against: The opponent that plays the other teams: `"random"`, a run folder, a checkpoint, an exported
            safetensors file or a function. The run's policy takes each side in turn.
        trust_code: Allow importing an opponent's custom encoder or memory from a file that this run does not name.
        records: A CSV file to write, with a row for each life.
        decisions: A CSV file to write, with a row for each decision.
        env: The environment, as for `train`. It is required if the run was given its environment as a Python object.
        **overrides: Config keys, as for `train`. `seed` chooses the test episodes.

    Returns:
        A dict with each metric's mean `NAME`, its error `NAME_stderr`, and its 95% interval `NAME_low` to `NAME_high`.
    """
    if episodes is not None and lives is not None:
        raise ConfigError("Count either episodes or lives, not both.")
    wanted = as_count(next(number for number in (lives, episodes, DEFAULT_EPISODES) if number is not None))
    tables, run = table_paths(records, decisions), StoredRun.read(run_dir, best)
    source, opponent = describe_run(run, best), None if against is None else read_policy_source(against)
    with open_eval_session(run, env, overrides, wanted, trust_code=trust_code) as session:
        evaluator, seed = session.evaluator(decisions is not None), session.config.seed
        players_for = session.players(run, opponent, deterministic)
        if lives is None:
            sample = evaluator.episodes(players_for, seed, wanted)
        else:
            sample = next(evaluator.lives(players_for, seed, wanted))
        result = with_stats(sample.result(), session.worlds.take_stats())
        is_fixed = lives is None and evaluator.has_fixed_cases(players_for, seed, wanted)
    write_tables(tables, [({}, sample)])
    return source | {"seed": seed, "fixed_cases": is_fixed} | result


def describe_run(run: StoredRun, best: bool) -> Metrics:
    """The checkpoint, and the update at which its policy was taken."""
    meta = run.checkpoint.meta
    update = (best and meta["best"]["update"]) or meta["progress"]["update"]
    return {"checkpoint": str(run.checkpoint.path.absolute()), "policy_update": update}


@warning_scope()
def compare(
    players: Sequence[PlayerArg] | Mapping[str, PlayerArg],
    *,
    episodes: int = DEFAULT_EPISODES,
    deterministic: bool = False,
    best: bool = False,
    against: PlayerArg | None = None,
    trust_code: bool = False,
    records: Location | None = None,
    decisions: Location | None = None,
    output: Location | None = None,
    metrics: str | Sequence[str] | None = None,
    env: object = None,
    **overrides: Any,
) -> dict[str, Any]:
    """Play several policies on the same test episodes, in the world of the first run among them, and compare them.

    If that world has several teams that all learn, and `against` is not given, the players play each other instead and
    get ratings. The arguments that are not listed here are those of `evaluate`.

    Args:
        players: Two or more run folders, checkpoints, exported safetensors files, functions or `"random"`, as a list or
            as a dict by name. At least one must be a run or a checkpoint.
        output: A plot to write, as `.png`, `.svg` or `.pdf`.
        metrics: The metrics to plot. The default is the match score and the returns of the groups that learn.

    Returns:
        A dict with each player's results under `players`, the names of the main `metrics`, and a list of either the
        `differences` between each pair, with 95% intervals, or the `matches` that they played.
    """
    sources, wanted, tables = _by_name(players), as_count(episodes), table_paths(records, decisions)
    picture = None if output is None else check_output_path(output, SUFFIXES).absolute()
    policies = {name: read_policy_source(source, best) for name, source in sources.items()}
    if not (runs := {name: one for name, one in policies.items() if isinstance(one, StoredRun)}):
        raise ConfigError("One of the players has to be a run, whose world is played.")
    host, rival = next(iter(runs.values())), None if against is None else read_policy_source(against)
    stored = {name: describe_run(run, best) for name, run in runs.items()}
    fixed_cases: list[bool] = []

    def sample(player: PolicySource, opponent: PolicySource | None) -> Sample:
        with open_eval_session(host, env, overrides, wanted, trust_code=trust_code) as session:
            players_for = session.players(player, opponent, deterministic)
            evaluator = session.evaluator(decisions is not None)
            played = evaluator.episodes(players_for, seed, wanted)
            if not fixed_cases:  # one trial serves for all
                fixed_cases.append(evaluator.has_fixed_cases(players_for, seed, wanted))
            return played

    with open_eval_session(host, env, overrides, 2, trust_code=trust_code) as session:
        config, worlds, seed = session.config, session.worlds, session.config.seed
        for policy in policies.values():  # so that none is refused after the others have played
            session.cast(policy)
    if worlds.spec.num_teams > 1 and rival is None and not any(map(config.is_fixed, config.groups)):
        result, samples = _round_robin(policies, sample, wanted)
    else:
        result, samples = _in_pairs({name: sample(policy, rival) for name, policy in policies.items()})
    result["players"] = {name: stored.get(name, {}) | figures for name, figures in result["players"].items()}
    write_tables(tables, samples)
    learners = [name for name in worlds.spec.groups if not config.is_fixed(name)]
    result["metrics"] = _main_metrics(result, metrics, learner_prefixes(config, learners))
    if picture:
        save(draw_comparison(result), picture)
    return {"seed": seed, "episodes": wanted, "fixed_cases": fixed_cases[0]} | result


def _main_metrics(result: Metrics, given: str | Sequence[str] | None, prefixes: list[str]) -> list[str]:
    """Those that were given, or else the score and the learners' returns, leaving out any that repeats another."""
    rows = result.get("matches") or result["players"].values()
    columns = {key: [row.get(key) for row in rows] for row in rows for key in row if isinstance(row[key], int | float)}
    chosen = [given] if isinstance(given, str) else list(given or ())
    for metric in chosen:
        if metric not in columns:
            raise ConfigError(f"No player has a value for '{metric}'. {suggest(metric, columns)}")
    if chosen or "matches" in result:
        return chosen
    for key in ("score", *(prefix + name for name in ("episode_return", "ended_life_return") for prefix in prefixes)):
        if None not in columns.get(key, [None]) and all(columns[key] != columns[other] for other in chosen):
            chosen.append(key)
    return chosen or ["episodes"]


def _in_pairs(samples: Mapping[str, Sample]) -> tuple[Metrics, _Samples]:
    figures, differences = {name: sample.series() for name, sample in samples.items()}, []
    for one, other in combinations(samples, 2):
        differences.append(difference := dict[str, Any](player=one, minus=other))
        for key, series in figures[one].items():
            if isinstance(series, Series) and key in figures[other]:
                difference |= estimate(series, figures[other][key]).named(key) | difference
    result = {"players": {name: sample.result() for name, sample in samples.items()}, "differences": differences}
    return result, [({"player": name}, sample) for name, sample in samples.items()]


def _round_robin(
    policies: Mapping[str, PolicySource], play: Callable[[PolicySource, PolicySource], Sample], episodes: int
) -> tuple[Metrics, _Samples]:
    names, samples, scores = list(policies), _Samples(), {}
    for (first, one), (second, other) in combinations(enumerate(names), 2):
        samples.append(({"player": one, "against": other}, sample := play(policies[one], policies[other])))
        scores[first, second] = sample.series()["score"]
    rated = {name: one.named("rating") for name, one in zip(names, ratings(scores, len(names), episodes), strict=True)}
    return {"players": rated, "matches": [sample.result() | whose for whose, sample in samples]}, samples


def _by_name(players: Sequence[PlayerArg] | Mapping[str, PlayerArg]) -> dict[str, PlayerArg]:
    if not isinstance(players, Mapping | str | os.PathLike):
        players = list(players)
    if isinstance(players, str | os.PathLike) or len(players) < 2:
        raise ConfigError("A comparison needs a list of at least two players.")
    if isinstance(players, Mapping):
        return {str(name): source for name, source in players.items()}
    named: dict[str, PlayerArg] = {}
    for place, source in enumerate(players, 1):
        name = getattr(source, "__name__", type(source).__name__) if callable(source) else os.fspath(source)
        named[f"{name} ({place})" if name in named else name] = source
    return named
