"""A task with nested observations, and any of several action spaces, that many tests share."""

import jax
import jax.numpy as jnp
from flax import struct

import pulsatrix_jax as pj

OBSERVATIONS = pj.Dict(
    {
        "image": pj.Box(0, 255, (5, 5, 1), jnp.uint8),
        "rest": pj.Tuple((pj.Discrete(3), pj.Box(-1.0, 1.0, (2,)))),
    }
)
ACTIONS = {
    "dict": pj.Dict({"picks": pj.MultiDiscrete((2, 3)), "dial": pj.Box(10.0, 20.0, ())}),
    "discrete": pj.Discrete(12),
    "boxes": pj.Tuple(
        (pj.Box(0.0, 1.0, ()), pj.Box(jnp.array([0.0, 10]), jnp.array([2.0, 20]), (1, 2)))
    ),
}


class Panel(pj.Environment):
    """Each step asks for the image's lit corner, the goal, and a dial setting from the vector.

    Each right answer pays a third, so no part of an observation can be ignored.
    """

    max_steps: int | None = 4
    actions: str = struct.field(pytree_node=False, default="dict")
    observation_space = OBSERVATIONS

    @property
    def action_space(self):
        return ACTIONS[self.actions]

    def initial_physics(self, key):
        corner, goal, vector = pj.fast_split(key, 3)
        return {
            "corner": pj.Discrete(2).sample(corner),
            "goal": pj.Discrete(3).sample(goal),
            "vector": OBSERVATIONS["rest"][1].sample(vector),
            "solved": False,
        }

    def dynamics(self, key, physics, action):
        is_high = (physics["vector"][0] > 0).astype(jnp.int32)
        if self.actions == "dict":
            answers = *action["picks"], action["dial"] > 15
        elif self.actions == "discrete":
            answers = action % 2, action // 2 % 3, action // 6
        else:
            answers = action[0].round(), action[1][0, 0].round(), action[1][0, 1] > 15
        answers = jnp.stack([x.astype(jnp.int32) for x in answers])
        right = answers == jnp.stack([physics["corner"], physics["goal"], is_high])
        return self.initial_physics(key) | {"solved": right.all()}, right.mean(), False

    def observe(self, physics):
        corner = 4 * physics["corner"]
        image = jnp.zeros((5, 5, 1), jnp.uint8).at[corner, corner].set(255)
        return {"image": image, "rest": (physics["goal"], physics["vector"])}

    def measures(self, physics):
        return {"success": physics["solved"]}


class Bandit(pj.Environment):
    """One step, which pays the sum of the action, or 1 for the goal's own action."""

    observation_space: pj.Space = pj.Box(0.0, 1.0, (1,))
    action_space: pj.Space = pj.Discrete(4)

    def initial_physics(self, key):
        return self.observation_space.sample(key)

    def dynamics(self, key, physics, action):
        if self.is_discrete:
            return physics, action == answer(physics), True
        return physics, sum(x.sum(dtype=jnp.float32) for x in jax.tree.leaves(action)), True

    def observe(self, physics):
        return physics


def answer(goal):
    return (goal * goal // 3 + goal // 5) % 4
