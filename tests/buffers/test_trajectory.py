import functools

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import pulsatrix_jax as pj
from tests.helpers import assert_close, numbered, random_policy, row


@functools.partial(jax.jit, static_argnums=1)
def many(buffer, count=300):
    """`count` samples as NumPy-like rows, more than a small buffer allows in one batch."""
    keys = jax.random.split(jax.random.key(0), count)
    return row(jax.vmap(lambda key: buffer.draw(key, 1))(keys), np.s_[:, 0])


def one_stream(view, capacity, steps, **options):
    buffer = pj.TrajectoryBuffer.like(numbered(0), capacity, 1, view, **options)
    return buffer.add(row(steps, np.s_[:, None]))


@pytest.mark.parametrize(("terminated", "discount"), [(False, 0.25), (True, 0)])
def test_n_step_stops_at_an_episode_end(terminated, discount):
    steps = numbered([0, 1, 100], [0, terminated, 0], [0, 1, 0]).replace(
        reward=np.float32([1, 1, np.nan])
    )
    batch = many(one_stream(pj.NStep(3, 0.5), 4, steps))
    first = row(batch, np.argmin(batch.observation))
    assert (first.reward, first.discount, first.next_observation) == (1.5, discount, 1.5)
    assert (first.terminated, first.truncated) == (terminated, True)


def test_no_sample_crosses_a_skipped_step():
    steps = row(numbered(range(6), terminated=[0, 0, 1, 0, 0, 0]), np.s_[:, None])
    buffer = pj.TrajectoryBuffer.like(numbered(0), 6, 1, pj.NStepPath(3, 0.5))
    buffer = buffer.add(steps, np.arange(6) != 2)
    assert not buffer.contents().done.any()
    batch = jax.device_get(many(buffer))
    seen = np.c_[batch.action, batch.next_observation, batch.discount]
    seen = np.unique(np.c_[seen, batch.path_observations, batch.path_discounts], axis=0)
    assert seen.tolist() == [
        [0, 1.5, 0.25, 1, 1, 0.5, 0],
        [1, 1.5, 0.5, 1, 1, 0, 0],
        [3, 5.5, 0.125, 4, 5, 0.5, 0.25],
        [4, 5.5, 0.25, 5, 5, 0.5, 0],
        [5, 5.5, 0.5, 5, 5, 0, 0],
    ]
    # Steps that overwrite those before a gap do not inherit it.
    assert many(buffer.add(steps.replace(terminated=False))).discount.min() == 0.125
    assert len(np.unique(many(buffer.add(steps.replace(terminated=False))).next_observation)) == 4


def test_windows_never_cross_the_write_head():
    batch = many(one_stream(pj.Window(3), 5, numbered(range(7))))
    windows = {
        tuple(w[m].tolist())
        for w, m in zip(*jax.device_get((batch.steps.action, batch.mask)), strict=True)
    }
    assert windows == {(2, 3, 4), (3, 4, 5), (4, 5, 6), (5, 6), (6,)}


ends = st.lists(st.sampled_from([0, 0, 0, 1, 2, 3]), min_size=6, max_size=6)
adds = st.lists(
    st.tuples(ends, st.lists(st.booleans(), min_size=3, max_size=3)), min_size=1, max_size=6
)


@pytest.mark.parametrize("frame_stack", [None, 3])
@pytest.mark.parametrize("view", [pj.NStep(3, 0.5), pj.Window(3)], ids=["n-step", "window"])
@given(adds)
def test_matches_a_list_per_environment(view, frame_stack, adds):
    buffer = pj.TrajectoryBuffer.like(numbered(0), 8, 2, view, frame_stack=frame_stack)
    streams, before_gaps = [[], []], set()

    def is_last(step):
        return step.terminated or step.truncated or int(step.action) in before_gaps

    for index, (ends, mask) in enumerate(adds):
        ends = np.reshape(ends, (3, 2))
        steps = numbered(1 + 6 * index + np.arange(6).reshape(3, 2), ends & 1, ends & 2)
        buffer = buffer.add(steps, mask)
        for env, stream in enumerate(streams):
            for step, is_kept in ((row(steps, (t, env)), mask[t]) for t in range(3)):
                if not is_kept:
                    before_gaps.update(int(step.action) for step in stream[-1:])
                    continue
                if frame_stack:
                    fresh = not stream or is_last(stream[-1])
                    older = [step.observation] * 2 if fresh else list(stream[-1].observation[1:])
                    seen = np.array([*older, step.observation, step.next_observation])
                    step = step.replace(observation=seen[:-1], next_observation=seen[1:])
                stream.append(step)

    expected = {}
    for stream in (stream[-4:] for stream in streams):
        for start in range(len(stream)):
            path = []
            for step in stream[start : start + 3]:
                path.append(step)
                if is_last(step):
                    break
            expected[int(path[0].action)] = path
    assert buffer.size == len(expected)
    if not expected:
        return

    batch = jax.device_get(many(buffer))
    starts = batch.action if isinstance(view, pj.NStep) else batch.steps.action[:, 0]
    assert set(starts.tolist()) == set(expected)
    for start, path in expected.items():
        got, first, last = row(batch, np.argmax(starts == start)), path[0], path[-1]
        if isinstance(view, pj.NStep):
            assert got.reward == sum(0.5**i * step.reward for i, step in enumerate(path))
            assert got.discount == (0 if last.terminated else 0.5 ** len(path))
            assert (got.terminated, got.truncated) == (last.terminated, last.truncated)
            assert np.array_equal(got.observation, first.observation)
            assert np.array_equal(got.next_observation, last.next_observation)
        else:
            padded = path + [jax.tree.map(np.zeros_like, first)] * (3 - len(path))
            assert_close(got.steps, jax.tree.map(lambda *xs: np.stack(xs), *padded))
            assert got.mask.tolist() == [i < len(path) for i in range(3)]


@pytest.mark.parametrize("padding", ["reset", "zero"])
def test_stacks_are_what_gymnasium_showed_the_agent(padding):
    env = gymnasium.make("CartPole-v1", max_episode_steps=6)
    env = gymnasium.wrappers.FrameStackObservation(env, 4, padding_type=padding)
    example = pj.CartPole().example_transition()
    buffer = pj.TrajectoryBuffer.like(
        example, 15, 1, pj.NStep(1, 1), frame_stack=4, padding=padding
    )
    seen, (stack, _) = [], env.reset(seed=0)
    for index in range(23):
        following, _, terminated, truncated, _ = env.step(index % 2)
        buffer = buffer.add(
            pj.Transition(stack[-1:], index, 1.0, following[-1:], terminated, truncated)
        )
        seen.append((stack, following))
        stack = env.reset()[0] if terminated or truncated else following
    batch = many(buffer)
    assert set(batch.action.tolist()) == set(range(8, 23))
    np.testing.assert_array_equal(
        np.stack([batch.observation, batch.next_observation], 1), np.array(seen)[batch.action]
    )


@pytest.mark.parametrize("padding", ["reset", "zero"])
def test_stacks_agree_with_the_wrapper(padding, key):
    env = pj.CartPole(max_steps=5)
    envs = pj.VectorEnv(pj.FrameStack(env, 3, padding), 2)
    _, steps, _ = pj.rollout(key, envs, envs.reset(key)[0], random_policy(envs), 12)
    frames = steps.replace(
        observation=steps.observation[:, :, -1],
        next_observation=steps.next_observation[:, :, -1],
    )
    view = pj.NStep(2, 0.9)
    whole = pj.TrajectoryBuffer.like(envs.env.example_transition(), 16, 2, view)
    lean = pj.TrajectoryBuffer.like(
        env.example_transition(), 16, 2, view, frame_stack=3, padding=padding
    )
    assert_close(many(lean.add(frames)), many(whole.add(steps)), 0)


def test_a_stack_of_four_takes_two_frames_per_transition():
    frame = np.zeros((84, 84), np.uint8)
    example = pj.Transition(frame, 0, 0.0, frame, False)
    buffer = pj.TrajectoryBuffer.like(example, 1000, 8, pj.NStep(3, 0.99), frame_stack=4)
    assert buffer.nbytes <= 2.1 * 1000 * frame.nbytes
    assert "0/1,000 items; 8 envs; NStep of 3; stacks of 4; observation: uint8[84, 84]" in repr(
        buffer
    )


def test_windows_carry_extras():
    example = numbered(0).replace(extras={"memory": np.zeros(2, np.float32)})
    steps = numbered([[1], [2]]).replace(extras={"memory": np.float32([[[1, 1]], [[2, 2]]])})
    batch = many(pj.TrajectoryBuffer.like(example, 4, 1, pj.Window(2)).add(steps))
    np.testing.assert_array_equal(batch.steps.extras["memory"][..., 1], batch.steps.reward)


def test_an_empty_buffer_gives_blanks_under_a_trace():
    assert np.isnan(many(one_stream(pj.NStep(2, 0.9), 4, numbered([]))).discount).all()
    batch = many(one_stream(pj.Window(2), 4, numbered([])))
    assert np.isnan(batch.steps.reward).all() and not batch.mask.any()


def test_gamma_can_be_vmapped():
    def reward(gamma):
        return many(one_stream(pj.NStep(2, gamma), 2, numbered([4, 1]))).reward.max()

    assert jax.vmap(reward)(jnp.array([0.0, 0.5])).tolist() == [4, 4.5]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((numbered(0), 7, 2, pj.Window(2)), "multiple of num_envs"),
        ((numbered(0), 8, 2, pj.Window(5)), "view"),
        ((numbered(0), 8, 2, 3), "view"),
        ((numbered(0), 8, 2, pj.NStep(2, 1.5)), "gamma"),
        ((numbered([0, 1]), 8, 2, pj.Window(2)), "one step of one environment"),
        (({"x": 0}, 8, 2, pj.Window(2)), "Transition"),
    ],
)
def test_bad_settings_are_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        pj.TrajectoryBuffer.like(*arguments)


def test_adds_must_be_whole_time_steps():
    buffer = pj.TrajectoryBuffer.like(numbered(0), 8, 2, pj.Window(2))
    for steps, mask in [
        (numbered(0), None),
        (numbered([[1], [2]]), None),
        (numbered([1, 2]), [1, 0]),
    ]:
        with pytest.raises(ValueError, match=r"items|mask"):
            buffer.add(steps, mask)
