"""Older formats. `tests/test_promises.py` opens and resumes whole runs of each."""

import chex
import jax.numpy as jnp
import numpy as np
import safetensors.numpy

from jaxrl.storage import migrate


def test_a_config_gains_only_the_keys_that_decide_how_its_policy_acts():
    data = {"network": {"hidden": 8, "channels": "last"}, "ppo": {"epochs": 2}}
    assert migrate.config(data) == {
        "network": {
            "hidden": 8,
            "channels": "last",
            "least_spread": 1e-4,
            "goals": False,
            "layer_norm": False,
            "pointers": {},
        },
        "ppo": {"epochs": 2},
        "unity": {"float_images": "declared"},
    }
    assert data["network"] == {"hidden": 8, "channels": "last"}
    assert migrate.config({"network": "malformed"})["network"] == "malformed"


def test_format_2_holds_bfloat16_as_bytes(tmp_path):
    array = np.arange(6).reshape(2, 3).astype(jnp.bfloat16)
    stored = {"bfloat16:training/a:b/c": array[..., None].view(np.uint8), "policy/other": np.ones(1)}
    safetensors.numpy.save_file(stored, tmp_path / "arrays.safetensors")
    read = migrate.read_item(tmp_path, {"format_version": 2}, "training")
    chex.assert_trees_all_equal(read, {"a:b/c": array}, strict=True)
