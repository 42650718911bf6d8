"""ML-Agents counts padding in its sizes, so with short lives it learns more often, and from less, than they say."""

import math

from jaxrl.config.schema import Config


def without_padding(config: Config, fill: float) -> Config:
    """With `fill` the share of real decisions. It clears `unity.padded_to`, so a resumed run does not shrink again."""
    buffer_size, shortest = config.unity.buffer_size, config.unity.padded_to or 1

    def shrunk(settings: Config) -> dict[str, int]:
        size = math.ceil(settings.ppo.minibatch_size * fill)
        return {"minibatch_size": size, "sequence_length": min(settings.ppo.sequence_length, max(size, shortest))}

    groups = {
        name: group.model_copy(update={"ppo": group.ppo | shrunk(config.for_group(name))})
        if group.ppo.keys() & {"minibatch_size", "sequence_length"}
        else group
        for name, group in config.groups.items()
    }
    unity = config.unity.model_copy(
        update={"padded_to": None, "buffer_size": buffer_size and math.ceil(buffer_size * fill)}
    )
    return config.model_copy(
        update={"ppo": config.ppo.model_copy(update=shrunk(config)), "groups": groups, "unity": unity}
    )
