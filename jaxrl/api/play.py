"""`jaxrl.play`: a GIF of a policy playing one world."""

import os
from itertools import islice
from numbers import Real
from pathlib import Path
from typing import Any

from jaxrl.errors import ConfigError, warning_scope
from jaxrl.evaluation.players import StoredRun, read_policy_source
from jaxrl.evaluation.session import as_count, open_eval_session
from jaxrl.evaluation.video import frames_of, to_gif
from jaxrl.storage.files import check_output_path, write_atomically

_TICKS_PER_EPISODE = 500


@warning_scope()
def play(
    run_dir: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    episodes: int = 1,
    ticks: int | None = None,
    fps: float = 10,
    deterministic: bool = False,
    best: bool = False,
    against: str | os.PathLike[str] | None = None,
    trust_code: bool = False,
    env: object = None,
    **overrides: Any,
) -> Path:
    """Write a GIF of a run's policy playing, with one frame for each tick, and return the file's path.

    The arguments that are not listed here are those of `evaluate`.

    Args:
        output: The `.gif` file to write.
        episodes: How many episodes to show.
        ticks: Stop after this many frames, even in the middle of an episode. The default is 500 for each episode.
        fps: Frames per second, from 0.1 to 50.
    """
    path, episodes = check_output_path(output, [".gif"]), as_count(episodes)
    ticks = as_count(_TICKS_PER_EPISODE * episodes if ticks is None else ticks)
    if not isinstance(fps, Real) or not 0.1 <= fps <= 50:
        raise ConfigError(f"fps must be between 0.1 and 50, not {fps!r}.")
    run, opponent = StoredRun.read(run_dir, best), None if against is None else read_policy_source(against)
    target = path.absolute()  # an environment may change the working directory
    with open_eval_session(run, env, overrides, 1, trust_code=trust_code, rendered=True) as session:
        endless = frames_of(session.config, session.worlds, session.players(run, opponent, deterministic))
        frames = []
        for image, is_last in islice(endless, ticks):
            frames.append((image, is_last))
            episodes -= is_last
            if not episodes:
                break
    write_atomically(target, to_gif(frames, round(1000 / fps)))
    cut = "" if is_last else " The episode goes on; --ticks shows more of it."
    print(f"Wrote {path}: {len(frames)} frames.{cut}")
    return path
