import itertools

import jax
import jax.numpy as jnp
import pytest
from flax import struct

import pulsatrix_jax as pj
from pulsatrix_jax.envs.registry import ENVIRONMENTS


class Walk(pj.Environment):
    max_steps: int = 5
    observation_space = pj.Box(0.0, 9.0, (1,))
    action_space = pj.Discrete(2)

    def initial_physics(self, key):
        return jax.random.poisson(key, 0.1) * 0.0  # This sampler needs a threefry key.

    def dynamics(self, key, physics, action):
        return physics + 1, 1.0, False

    def observe(self, physics):
        return physics[None]


@pytest.mark.parametrize(
    "env",
    [
        Walk(),
        pj.FrameStack(type("FromZero", (Walk,), {"initial_physics": lambda s, k: 0.0})()),
        pj.FrameStack(pj.HyperGrid(), 2, "zero"),
        *(build() for build in ENVIRONMENTS.values()),
    ],
    ids=lambda env: type(env).__name__,
)
def test_sound_environments_pass(env):
    assert pj.check_env(env) is None


counter = itertools.count()
FAULTS = {
    "is outside observation_space": {"dynamics": lambda s, k, x, a: (x + 5, 1.0, False)},
    "reward that is not finite": {"dynamics": lambda s, k, x, a: (x, 1 / x, False)},
    "time limit is no termination": {"dynamics": lambda s, k, x, a: (x + 1, 1.0, x == 4)},
    "jnp.where for `if`": {"dynamics": lambda s, k, x, a: (x, 1.0 if a else 0.0, False)},
    "two different runs": {"dynamics": lambda s, k, x, a: (x, next(counter), False)},
    r"the reward from .* expected shape \(\)": {"dynamics": lambda s, k, x, a: (x, x[None], False)},
    r"return \(physics, reward, terminated\)": {"dynamics": lambda s, k, x, a: (x, 1.0)},
    "start floats as 0.0": {
        "initial_physics": lambda s, k: 0,
        "dynamics": lambda s, k, x, a: (x + 0.5, 0, False),
    },
    r"observe: expected shape \(1,\)": {"observe": lambda s, x: x},
    "no action is allowed": {"valid_actions_mask": lambda s, x: jnp.full(2, x[0] < 2)},
    "one bool for each": {"valid_actions_mask": lambda s, x: jnp.ones(2)},
    "expected uint8, got float": {"observation_space": pj.Box(0, 9, 1, jnp.uint8)},
    "expected uint8, got int32": {
        "observation_space": pj.Box(0, 9, 1, jnp.uint8),
        "observe": lambda s, x: jnp.array([300], jnp.int32),
    },
    "at most high": {"observation_space": pj.Box(9.0, 0.0, 1)},
    "gives a pj.Box": {"action_space": 2},
    "pytree_node=False": {"__annotations__": {"mode": str}, "mode": "easy"},
    "cannot be hashed": {
        "__annotations__": {"sizes": list},
        "sizes": struct.field(pytree_node=False, default_factory=list),
    },
}


@pytest.mark.parametrize("message", FAULTS)
def test_each_fault_gets_its_own_advice(message):
    with pytest.raises(ValueError, match=message):
        pj.check_env(type("Faulty", (Walk,), FAULTS[message])(), 20)
