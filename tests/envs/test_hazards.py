from types import SimpleNamespace

import jax
import jax.numpy as jnp
import pytest

from jaxrl.commands import start
from jaxrl.config.load import load_config
from jaxrl.envs.builtin import arena
from jaxrl.envs.jax.hazards import can_lose_abs, has_max_of_abs
from jaxrl.envs.registry import open_worlds


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: abs(x).max(-1), True),
        (lambda x: jnp.maximum(abs(x)[:, 0], x[:, 1]), True),
        (lambda x: jax.lax.map(jax.jit(lambda row: abs(row).max()), x), True),
        (lambda x: abs(x.astype(float)).max(-1), False),
        (lambda x: abs(x).sum(-1).max(), False),
    ],
)
def test_a_maximum_of_absolute_integers_is_found(function, expected):
    assert has_max_of_abs(jax.make_jaxpr(function)(jnp.zeros((3, 2), int)).jaxpr) == expected


@pytest.mark.parametrize("env", ["arena", {"id": "arena", "kwargs": {"teams": 2}}, "ecosystem", "walk"], ids=str)
def test_no_built_in_world_has_one(env):
    with open_worlds(load_config({"env": env})) as worlds:
        assert not has_max_of_abs(worlds.step_jaxpr)


def test_only_hopper_and_later_cards_are_at_risk():
    cards = [SimpleNamespace(compute_capability=own) for own in ("7.5", "8.9", "9.0", "12.0", "gfx90a")]
    assert [can_lose_abs(card) for card in [*cards, jax.devices("cpu")[0]]] == [False, False, True, True, False, False]


def test_a_run_on_such_a_card_is_warned(monkeypatch, capsys):
    monkeypatch.setattr(arena, "distances", lambda these, those: abs(these[:, None] - those[None]).max(-1))
    monkeypatch.setattr(start, "can_lose_abs", lambda device: True)
    with start.opened("arena", None, "run", False, {}) as request, start.open_trainer(request, None, ()):
        assert "Convert to float32 before the abs" in capsys.readouterr().err
