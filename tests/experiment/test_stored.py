"""Checkpoints that earlier releases wrote must open, whole, in this one.

`python -m tests.experiment.test_stored` adds the archive for a new format. Never replace one.
"""

import json
import shutil
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pulsatrix_jax as pj
from pulsatrix_jax.agents import DQN, IMPALA, PPO, SAC, GFlowNet
from pulsatrix_jax.storage.checkpoint import VERSION
from tests.helpers import assert_close, numbered, plain

FIXTURES = Path(__file__).parents[1] / "fixtures"
SMALL = {"hidden_sizes": (3,), "num_envs": 2}
STEPS = SMALL | {"num_steps": 4, "normalize_observations": True, "normalize_rewards": True}
REPLAY = STEPS | {"capacity": 12, "batch_size": 2, "num_gradient_steps": 1, "learning_starts": 0}
AGENTS = {
    "ppo": PPO(pj.Pendulum(), num_minibatches=1, **STEPS),
    "sharded-ppo": PPO(pj.Acrobot(), num_minibatches=1, num_shards=2, **STEPS),
    "impala": IMPALA(pj.FrameStack(pj.MountainCar(), 2), **STEPS),
    "dqn": DQN(pj.CartPole(), prioritized=True, **REPLAY),
    "sac": SAC(pj.ContinuousMountainCar(), **REPLAY),
    "gflownet": GFlowNet(pj.HyperGrid(side_length=3), **SMALL),
}
HALF = numbered(0).replace(observation=jnp.zeros(2, jnp.bfloat16), action=np.uint8(0))
BUFFERS = {
    "replay": lambda: pj.ReplayBuffer.like(numbered(0), 5),
    "n-step": lambda: pj.TrajectoryBuffer.like(numbered(0), 8, 2, pj.NStep(2, 0.5), frame_stack=2),
    "prioritized": lambda: pj.Prioritized.over(
        pj.TrajectoryBuffer.like(numbered(0), 10, 2, pj.Window(2)), alpha=1
    ),
    "rollout": lambda: pj.RolloutBuffer.like(HALF, 2, 1),
}


def filled(name):
    buffer = BUFFERS[name]()
    if name == "rollout":
        buffer = buffer.add(0, 0, jnp.full(2, 1.5, jnp.bfloat16), 7, 1.0, 0.25, -2.0, True, False)
        return buffer.compute_advantages(jnp.zeros(1), 0.5, 0.5)
    buffer = buffer.add(numbered(np.arange(14).reshape(7, 2)))
    if name == "prioritized":
        buffer = buffer.update_priorities(pj.Handles(jnp.array([1]), jnp.uint32([1])), [8.0])
    return buffer


def meaning(name, state):
    """What a user would see of a state, through nothing that depends on its layout."""
    if name in AGENTS:
        agent = AGENTS[name]
        if name == "gflownet":
            return agent.distribution(state), state.key
        observations = state.env_state.observation.reshape(2, *agent.env.observation_space.shape)
        actions = agent.act(state.key, state, observations)
        return observations, actions, state.params, state.key, state.normalizer.returns.variance
    if name == "rollout":
        return state.get_batch()
    return state.contents(), state.key, state.tree.weights if name == "prioritized" else None


def numbers(tree):
    return [leaf.astype(float).tolist() for leaf in jax.tree.leaves(plain(tree))]


@pytest.fixture(scope="module", params=range(1, VERSION + 1), ids="format-{}".format)
def stored(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stored")
    shutil.unpack_archive(FIXTURES / f"format-{request.param}.tar.gz", folder, filter="data")
    return folder, json.loads((folder / "expected.json").read_text())


@pytest.mark.parametrize("name", [*BUFFERS, *AGENTS])
def test_a_stored_state_means_what_it_did(name, stored, key):
    folder, expected = stored
    like = jax.eval_shape(AGENTS[name].init, key) if name in AGENTS else BUFFERS[name]()
    see = jax.jit(meaning, static_argnums=0) if name in AGENTS else meaning
    seen = numbers(see(name, pj.load(folder / name, like)))
    assert_close(seen, expected[name])
    if name in BUFFERS:
        assert seen == numbers(meaning(name, filled(name)))


def test_a_stored_run_loads_and_goes_on(stored):
    folder, expected = stored
    agent = pj.load_run(folder / "run", eval_episodes=1).agent
    assert agent == AGENTS["ppo"]
    run = pj.fit(agent, 24, 1, folder / "run", eval_episodes=1, progress=False)
    assert run.steps.tolist() == [8, 16, 24]
    assert run.metrics["value_loss"][:, :2].tolist() == expected["run"]


def write_archive():
    archive = FIXTURES / f"format-{VERSION}"
    assert not archive.with_suffix(".tar.gz").exists()
    states = {name: filled(name) for name in BUFFERS}
    states |= {name: pj.train(jax.random.key(0), a, 16)[0] for name, a in AGENTS.items()}
    with tempfile.TemporaryDirectory() as folder:
        for name, state in states.items():
            pj.save(Path(folder, name), state)
        run = pj.fit(AGENTS["ppo"], 16, 1, Path(folder, "run"), eval_episodes=1)
        (run.out / "curve.png").unlink()
        expected = {name: numbers(meaning(name, state)) for name, state in states.items()}
        expected["run"] = run.metrics["value_loss"].tolist()
        Path(folder, "expected.json").write_text(json.dumps(expected))
        shutil.make_archive(str(archive), "gztar", folder)


if __name__ == "__main__":
    write_archive()
