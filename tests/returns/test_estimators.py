import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import rlax
from hypothesis import given
from hypothesis import strategies as st

import pulsatrix_jax as pj
from tests.helpers import assert_close, per_device, row, stack

GAMMA, LAMBDA = 0.9, 0.7
ESTIMATORS = [
    pj.gae,
    pj.vtrace,
    pj.lambda_returns,
    pj.discounted_returns,
    pj.n_step_returns,
    pj.q_lambda,
    pj.retrace,
]
every_estimator = pytest.mark.parametrize("estimator", ESTIMATORS)


def steps(*shape, seed=0):
    rng = np.random.default_rng(seed)
    rewards, values, final, behavior, target = rng.normal(size=(5, *shape)).astype(np.float32)
    terminated, truncated = rng.random((2, *shape)) < 0.15
    done = terminated | truncated
    done[-1] = True
    return {
        "rewards": rewards,
        "values": values,
        "q_values": values,
        "next_values": np.where(done, final, np.roll(values, -1, 0)),
        "next_q_values": rng.normal(size=(*shape, 3)).astype(np.float32),
        "behavior_log_probs": behavior / 2,
        "target_log_probs": target / 2,
        "terminated": terminated,
        "truncated": truncated,
    }


def call(estimator, data, **options):
    offered = {"gamma": GAMMA, "gae_lambda": LAMBDA, "lambda_": LAMBDA, "n": 3, **data, **options}
    wanted = inspect.signature(estimator).parameters
    return estimator(**{name: x for name, x in offered.items() if name in wanted})


@functools.partial(jax.jit, static_argnums=0)
def rlax_on_one_episode(estimator, d):
    r, v, next_v, discount = d["rewards"], d["values"], d["next_values"], GAMMA * ~d["terminated"]
    ratio = jnp.exp(d["target_log_probs"] - d["behavior_log_probs"])
    if estimator is pj.gae:
        values = jnp.concatenate([v, next_v[-1:]])
        advantages = rlax.truncated_generalized_advantage_estimation(r, discount, LAMBDA, values)
        return advantages, advantages + v
    if estimator is pj.vtrace:
        out = rlax.vtrace_td_error_and_advantage(v, next_v, r, discount, ratio, LAMBDA, 1.5, 1.5)
        return out.pg_advantage, out.errors + v
    if estimator is pj.lambda_returns:
        return rlax.lambda_returns(r, discount, next_v, LAMBDA)
    if estimator is pj.discounted_returns:
        return rlax.discounted_returns(r, discount, next_v)
    if estimator is pj.n_step_returns:
        return rlax.n_step_bootstrapped_returns(r, discount, next_v, 3)
    if estimator is pj.q_lambda:
        q, actions = jnp.zeros_like(d["next_q_values"]), jnp.zeros(len(r), jnp.int32)
        return rlax.q_lambda(q, actions, r, discount, d["next_q_values"], LAMBDA)
    c = LAMBDA * jnp.minimum(1, ratio)
    return rlax.general_off_policy_returns_from_q_and_v(v[1:], next_v, r, discount, c[1:])


@every_estimator
def test_matches_rlax_episode_by_episode(estimator):
    data = steps(21)
    data["terminated"] = np.isin(np.arange(21), [4, 10])
    data["truncated"] = np.isin(np.arange(21), [9, 10, 15])
    ends = data["terminated"] | data["truncated"]
    data["next_values"] = np.where(ends, data["rewards"] + 3, np.roll(data["values"], -1))
    ours = call(estimator, data, rho_bar=1.5)
    for episode in np.split(np.arange(21), [5, 10, 11, 16]):
        assert_close(row(ours, episode), rlax_on_one_episode(estimator, row(data, episode)))


@given(st.integers(0, 2**16), st.floats(0, 1), st.floats(0, 1))
def test_on_policy_identities(seed, gamma, lambda_):
    data = steps(19, 2, seed=seed) | {"gamma": gamma}
    data["target_log_probs"] = data["behavior_log_probs"]
    for weight in (1.0, lambda_):
        advantages, returns = call(pj.gae, data, gae_lambda=weight)
        assert_close(call(pj.vtrace, data, lambda_=weight), (advantages, returns))
        assert_close(call(pj.lambda_returns, data, lambda_=weight), returns)
        assert_close(call(pj.retrace, data, lambda_=weight), returns)
    assert_close(call(pj.n_step_returns, data, n=1e6), call(pj.discounted_returns, data))
    assert_close(call(pj.n_step_returns, data, n=1), call(pj.lambda_returns, data, lambda_=0))


def test_vtrace_clips_rho_and_c_apart():
    advantages, returns = pj.vtrace(
        rewards=[1, 1],
        values=[0, 0],
        next_values=[0, 0],
        terminated=[0, 1],
        truncated=[0, 0],
        behavior_log_probs=[-200, -200],
        target_log_probs=[0, 0],
        gamma=1,
        rho_bar=2,
        c_bar=0.5,
    )
    assert (returns.tolist(), advantages.tolist()) == ([3, 2], [6, 2])


def test_a_truncation_bootstraps_but_stops_the_trace():
    advantages, _ = pj.gae(
        rewards=[0, 0],
        values=[1, 100],
        next_values=[1, 100],
        terminated=[False, False],
        truncated=[True, False],
        gamma=1,
        gae_lambda=1,
    )
    assert advantages.tolist() == [0, 0]


@every_estimator
def test_batch_axes_transforms_and_accelerators(estimator):
    data = [steps(18, 2, 3, seed=seed) for seed in range(2)]
    run = functools.partial(call, estimator)
    expected = stack([run(d) for d in data])
    assert_close(run(row(data[1], np.s_[:, 1, 2])), row(expected, np.s_[1, :, 1, 2]))
    assert_close(jax.jit(jax.vmap(run))(stack(data)), expected)
    assert_close(per_device(run)(stack(data)), expected)
    assert jax.export.export(jax.jit(run), platforms=["cuda", "tpu"])(data[0]).out_avals


@every_estimator
def test_nan_in_padding_and_after_terminations_goes_nowhere(estimator):
    data = steps(12)
    mask = np.arange(12) < 8
    flags = {name: data.pop(name) for name in ("terminated", "truncated")}
    flags["terminated"][2] = True
    expected = call(estimator, row(data | flags, np.s_[:8]))
    data = {name: x.copy() for name, x in data.items()}
    for x in data.values():
        x[8:] = np.nan
    data["next_values"][2] = data["next_q_values"][2] = np.nan

    def total(data, **options):
        outputs = call(estimator, data | flags, mask=mask, **options)
        return sum((x**2).sum() for x in jax.tree.leaves(outputs)), outputs

    gradient = functools.partial(jax.grad(total, has_aux=True), stop_gradient=False)
    gradients, outputs = jax.jit(gradient)(data)
    assert_close(outputs, jax.tree.map(lambda x: np.pad(x, (0, 4)), expected))
    assert all(np.isfinite(x).all() and not x[8:].any() for x in gradients.values())
    assert gradients["rewards"][:8].all()
    assert not any(x.any() for x in jax.jit(jax.grad(total, has_aux=True))(data)[0].values())


@pytest.mark.parametrize("stop_gradient", [False, True])
def test_a_vmapped_estimator_can_be_differentiated(stop_gradient):
    def total(rewards):
        data = {"rewards": rewards, "terminated": False, "truncated": False, "gamma": 0.5}
        return (pj.discounted_returns(**data, stop_gradient=stop_gradient) + rewards).sum()

    gradient = jax.grad(lambda rewards: jax.vmap(total)(rewards).sum())(jnp.ones((2, 3)))
    assert gradient.tolist() == [[1, 1, 1] if stop_gradient else [2, 2.5, 2.75]] * 2


def test_sums_run_in_float32_or_wider(x64):
    ones = jnp.ones(1000, jnp.bfloat16)
    flags = {"terminated": False, "truncated": False, "gamma": 1.0}
    returns = pj.discounted_returns(rewards=ones, next_values=ones, **flags)
    assert (returns.dtype, returns[0]) == (jnp.float32, 1001)
    assert pj.discounted_returns(rewards=np.ones(3), **flags).dtype == (
        np.float64 if x64 else np.float32
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"values": np.zeros(2)}, r"values: expected shape \(3,\), got \(2,\)"),
        ({"next_values": np.zeros((3, 1))}, "next_values"),
        ({"terminated": np.zeros(1, bool)}, "terminated"),
        ({"mask": np.ones(4, bool)}, "mask"),
        ({"rewards": 1.0}, "rewards"),
        ({"gamma": 1.01}, "gamma"),
        ({"gamma": jnp.array(np.nan)}, "gamma"),
        ({"gae_lambda": -0.1}, "gae_lambda"),
        ({"terminated": np.full(3, 0.99)}, "terminated"),
    ],
)
def test_bad_input_names_the_field_even_when_closed_over(change, message):
    for transform in (lambda f: f, jax.jit):
        with pytest.raises(ValueError, match=message):
            transform(lambda: call(pj.gae, steps(3) | change))()


def test_standardize_ignores_what_is_masked():
    got = pj.standardize([1.0, np.nan, 3.0], [True, False, True])
    assert got.tolist() == [-1, 0, 1]
    assert pj.standardize([5.0, 5.0]).tolist() == [0, 0]
