"""`init_from`: a new run that begins with an earlier one's weights and statistics."""

import zlib
from collections.abc import Callable, Mapping

import jax
import numpy as np

from jaxrl.config.schema import Config
from jaxrl.config.validate import mistake_at
from jaxrl.errors import ConfigError
from jaxrl.policy.model import Model, Weights
from jaxrl.runtime import cluster
from jaxrl.storage.policies import check_group_fits, counterparts, read_policies, weights_from


def earlier_weights(config: Config, models: Mapping[str, Model], say: Callable[[str], None]) -> dict[str, Weights]:
    """For the groups that the earlier run has a policy for."""
    with cluster.together():
        weights = _read(config, models, say)
    checksum = zlib.crc32(b"".join(np.asarray(array).tobytes() for array in jax.tree.leaves(weights)))
    cluster.refuse_differences("weights in init_from", {"their checksum": checksum})
    return weights


def _read(config: Config, models: Mapping[str, Model], say: Callable[[str], None]) -> dict[str, Weights]:
    assert config.init_from is not None
    try:
        checkpoint, arrays = read_policies(config.init_from, best=False)
        sources = counterparts(checkpoint, {name: model.group for name, model in models.items()})
        for name, source in sources.items():
            check_group_fits(checkpoint, source, models[name])
    except ConfigError as error:
        raise mistake_at(config, ("init_from",), f"init_from: {error}") from None
    fresh = [f"'{name}'" for name in models if name not in sources]
    note = f" It has no policy for {', '.join(fresh)}, which starts afresh." if fresh else ""
    say(f"Starting from the weights in {checkpoint.path}.{note}")
    return {name: weights_from(arrays, {source: models[name]})[source] for name, source in sources.items()}
