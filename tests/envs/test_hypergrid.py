import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pulsatrix_jax as pj


@pytest.mark.parametrize(
    ("ndim", "side", "r0", "z"),
    [
        (2, 8, 0.1, 22.4),
        (2, 16, 0.1, 65.6),
        (4, 8, 0.01, 200.96),
        (2, 64, 0.001, 804.096),
        (4, 20, 0.001, 5672),
    ],
)
def test_partition_functions(ndim, side, r0, z):
    env = pj.HyperGrid(ndim, side, r0)
    np.testing.assert_allclose(env.log_partition(), math.log(z), rtol=1e-6)
    np.testing.assert_allclose(env.target_distribution(), env.reward(env.cells()) / z, rtol=1e-4)


@pytest.mark.parametrize(
    ("side", "landscape", "modes"),
    [(8, "standard", [1, 6]), (8, "corners", [0, 7]), (16, "standard", [2, 13])],
)
def test_modes(side, landscape, modes):
    rewards = pj.HyperGrid(1, side, landscape=landscape).reward(np.arange(side)[:, None])
    assert np.flatnonzero(rewards > 2).tolist() == modes


def test_the_far_corner_is_reachable(key):
    env = pj.HyperGrid(2, 3, landscape="corners")
    state, _ = env.reset(key)
    for action in (0, 1, 0, 1):
        state, result = env.step(key, state, action)
        assert (result.reward, result.done) == (0, False)
    assert env.valid_actions_mask(result.observation).tolist() == [False, False, True]
    _, result = env.step(key, state, 2)
    assert (result.reward, result.terminated, env.longest_episode) == (np.float32(2.6), True, 5)


def test_backward_probabilities():
    cells, actions = [[1, 2, 0]] * 4 + [[0, 0, 0]], [0, 1, 2, 3, 3]
    probs = np.exp(pj.HyperGrid(3).backward_log_prob(cells, actions))
    np.testing.assert_allclose(probs, [0.5, 0.5, 0, 1, 1])


def test_the_exact_distribution_equals_a_sum_over_paths(key):
    env = pj.HyperGrid(3, 3)
    mask = env.valid_actions_mask(env.cells())
    probs = np.asarray(pj.Categorical(jax.random.normal(key, mask.shape), mask).probs)
    expected = np.zeros((3, 3, 3))
    for length in range(7):
        for path in itertools.product(range(3), repeat=length):
            if max(map(path.count, range(3))) < 3:
                cell, chance = [0, 0, 0], 1.0
                for move in path:
                    chance *= probs[(*cell, move)]
                    cell[move] += 1
                expected[tuple(cell)] += chance * probs[(*cell, 3)]
    np.testing.assert_allclose(env.final_cell_distribution(probs), expected, rtol=1e-5)
    np.testing.assert_allclose(expected.sum(), 1, rtol=1e-6)


def test_huge_grids_have_a_partition_function_but_no_table():
    env = pj.HyperGrid(200, 100)
    np.testing.assert_allclose(env.log_partition(), 200 * math.log(100) + math.log(0.1), rtol=1e-6)
    with pytest.raises(ValueError, match="cells"):
        env.target_distribution()


def test_bad_input_is_refused():
    for call, message in [
        (lambda: pj.HyperGrid(landscape="hills"), "standard, corners"),
        (lambda: pj.HyperGrid(side_length=1), "side_length"),
        (lambda: pj.HyperGrid().reset_to([8, 0]), "initial_state"),
        (lambda: pj.HyperGrid().reward([0.5, 0]), "cell"),
        (
            lambda: pj.HyperGrid().final_cell_distribution(jnp.full((8, 8, 3), 1 / 3)),
            "allowed actions",
        ),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
