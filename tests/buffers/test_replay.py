import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import chisquare

import pulsatrix_jax as pj
from pulsatrix_jax.buffers.ring import Cursor
from tests.helpers import assert_close, numbered, plain

ROW = np.zeros(3, np.float32)
STEP = pj.Transition(ROW, 1, 0.5, ROW, False)


@pytest.mark.parametrize("count", [1, 2, 5, 6, 11])
def test_matches_a_list_at_every_head_position(count):
    for head in range(11):
        buffer = pj.ReplayBuffer.like(0, 5)
        for item in range(head):
            buffer = buffer.add(item)
        buffer = buffer.add(np.arange(head, head + count))
        assert buffer.contents().tolist() == list(range(head + count))[-5:]


@given(
    st.lists(st.lists(st.booleans(), min_size=6, max_size=6), max_size=5), st.sampled_from([4, 7])
)
def test_masked_adds_match_a_list(masks, capacity):
    buffer, model = pj.ReplayBuffer.like(0, capacity), []
    for index, mask in enumerate(masks):
        items, mask = 6 * index + np.arange(6).reshape(2, 3), np.reshape(mask, (2, 3))
        buffer, model = buffer.add(items, mask), [*model, *items[mask]][-capacity:]
        assert (buffer.size, buffer.contents().tolist()) == (len(model), model)
        if model:
            buffer, batch = buffer.sample(1)
            assert batch[0] in model


def test_slots_past_65535_are_drawn_as_often():
    buffer = pj.ReplayBuffer.like(0, 3e5).add(np.arange(200_000))
    counts = np.bincount(buffer.sample(200_000)[1] // 2000)
    assert len(counts) == 100
    assert chisquare(counts).pvalue > 0.001


def test_sampling_follows_the_seed_and_moves_on(key):
    first, twin, other = (
        pj.ReplayBuffer.like(0, 99, seed).add(np.arange(99)) for seed in (1, 1, 2)
    )
    after, batch = first.sample(9)
    assert batch.tolist() == twin.sample(9)[1].tolist() != other.sample(9)[1].tolist()
    assert after.sample(9)[1].tolist() != batch.tolist()
    assert first.draw(key, 9).tolist() == other.draw(key, 9).tolist()


def test_the_true_successor_is_kept_at_an_episode_end():
    steps = pj.Transition(
        *np.float32([[1, 2, 100], [0, 0, 0], [0, 0, 0], [2, 3, 101]]), False, np.arange(3) == 1
    )
    buffer = pj.ReplayBuffer.like(pj.Transition(0.0, 0.0, 0.0, 0.0, False), 3).add(steps)
    batch = jax.vmap(lambda key: buffer.draw(key, 3))(jax.random.split(jax.random.key(0), 30))
    pairs = zip(
        batch.observation.ravel().tolist(), batch.next_observation.ravel().tolist(), strict=True
    )
    assert set(pairs) == {(1, 2), (2, 3), (100, 101)}


def test_every_dtype_comes_back_bit_for_bit(x64, key):
    items = {
        "floats": np.float32([[np.nan, -0.0, 1e-42], [np.inf, 1, 2]]),
        "wide": np.arange(200.0).reshape(2, 100) + 1e-9,
        "ints": (np.int32([-(2**31), 7]), np.int8([-128, 1]), np.uint32([2**32 - 1, 0])),
        "half": [jnp.bfloat16([1.5, -2]), np.float16([[1, 2], [3, 4]])],
        "flags": np.eye(2, dtype=bool),
        "key": jax.random.split(key),
        "complex": np.complex64([1j, 2]),
        "nothing": np.zeros((2, 0), np.float32),
    }
    items = jax.tree.map(jnp.asarray, items)
    got = pj.ReplayBuffer.like(jax.tree.map(lambda x: x[0], items), 3).add(items).contents()
    assert jax.tree.map(jax.typeof, got) == jax.tree.map(jax.typeof, items)
    for a, b in zip(jax.tree.leaves(plain(got)), jax.tree.leaves(plain(items)), strict=True):
        assert a.tobytes() == b.tobytes()


@pytest.mark.parametrize("width", [1, 16, 17, 64, 96, 97])
def test_rows_of_any_width_are_read_whatever_they_hold(width):
    """Reads prefetch through the stored words, which must never leak into the choice of row."""
    items = np.random.default_rng(0).integers(0, 2**32, (9, width), np.uint32)
    items[:3] = np.uint32([0, 1, 2**32 - 1])[:, None]
    buffer = pj.ReplayBuffer.like(items[0], 9).add(items)
    np.testing.assert_array_equal(buffer.contents(), items)


def test_frames_take_only_their_bytes():
    buffer = pj.ReplayBuffer.like(np.zeros((84, 84), np.uint8), 10)
    assert buffer.nbytes == 70_560
    assert repr(buffer) == "ReplayBuffer(0/10 items; item: uint8[84, 84]; 70.56 kB)"


def test_the_original_interface():
    buffer = pj.ReplayBuffer.create(4, 3, 1)
    assert (buffer.capacity, buffer.observation_dim, buffer.action_dim) == (4, 3, 1)
    buffer = buffer.add(pj.Transition(np.ones((1, 3)), np.ones((1, 1)), 2.0, np.ones((1, 3)), True))
    buffer = buffer.add(STEP).add(pj.Transition([1, 2, 3], [0], 1, [4, 5, 6], False))
    got = buffer.contents()
    assert (got.action.tolist(), got.reward.tolist()) == ([[1], [1], [0]], [2, 0.5, 1])
    assert (got.terminated.tolist(), got.observation.dtype) == ([True, False, False], np.float32)
    assert buffer.can_sample(3) and not buffer.can_sample(4)


def test_a_default_flag_passes_through_jit():
    rows = np.ones((2, 3), np.float32)
    steps = pj.Transition(rows, np.arange(2), rows[:, 0], rows, np.ones(2, bool))
    empty = pj.ReplayBuffer.create(4, 3, 1)
    stored = jax.jit(pj.ReplayBuffer.add)(empty, steps).contents()
    assert stored.truncated.tolist() == [False, False]
    assert_close(stored, empty.add(steps).contents())


@pytest.mark.parametrize(
    ("items", "mask", "message"),
    [
        (
            STEP.replace(observation=np.zeros(1)),
            None,
            r"observation: expected shape \(3,\), got \(1,\)",
        ),
        (STEP.replace(next_observation=np.zeros((2, 3))), None, "next_observation"),
        (STEP.replace(reward=np.zeros(2)), None, "reward"),
        (
            STEP.replace(observation=np.zeros((2, 3)), next_observation=np.zeros((2, 3))),
            None,
            "action",
        ),
        (STEP.replace(terminated=1.0), None, "terminated: expected bool, got float"),
        ({"observation": ROW}, None, r"items: expected Transition\(observation, action"),
        (STEP, np.ones(2, bool), "mask"),
    ],
)
def test_bad_items_name_the_field(items, mask, message):
    for add in (pj.ReplayBuffer.add, jax.jit(pj.ReplayBuffer.add)):
        with pytest.raises(ValueError, match=message):
            add(pj.ReplayBuffer.create(4, 3, 1), items, mask)


@pytest.mark.parametrize(
    ("dtype", "item"),
    [
        (np.uint8, 0.5),
        (np.uint8, 256),
        (np.float16, 70000.0),
        (jnp.bfloat16, np.int32(257)),
        (np.uint8, -1),
        (np.uint8, np.int32(1)),
        (np.int32, np.int64(2**31)),
        (jnp.bfloat16, np.float32(1)),
    ],
)
def test_lossy_values_are_refused(dtype, item):
    with pytest.raises(ValueError, match="item: expected"):
        pj.ReplayBuffer.like(np.zeros((), dtype), 2).add(item)


def test_python_numbers_that_fit_are_accepted():
    buffer = pj.ReplayBuffer.like((np.zeros(2, np.uint8), jnp.bfloat16(0)), 1).add(
        ([1, 255], np.inf)
    )
    assert [x.tolist() for x in buffer.contents()] == [[[1, 255]], [np.inf]]


def test_the_number_of_choices_is_not_action_dim():
    with pytest.raises(ValueError, match="action_dim=1, not the number of choices"):
        pj.ReplayBuffer.create(4, 3, 2).add(STEP)


def test_sampling_more_than_is_stored():
    empty = pj.ReplayBuffer.like(numbered(0), 4)
    one = empty.add(numbered(7))
    sample = jax.jit(pj.ReplayBuffer.sample, static_argnums=1)
    for call in (lambda: one.sample(2), jax.jit(lambda: one.sample(2)), lambda: empty.sample(1)):
        with pytest.raises(ValueError, match="batch_size: expected at most the buffer's size"):
            call()
    for batch_size in (0, 5):
        with pytest.raises(ValueError, match="batch_size"):
            sample(one, batch_size)
    assert sample(one, 4)[1].reward.tolist() == [7] * 4
    blank = sample(empty, 4)[1]
    assert np.isnan(blank.reward).all() and np.isnan(blank.observation).all()
    assert not blank.action.any() and not blank.terminated.any()


def test_a_batch_of_buffers_prints_and_asks_for_vmap():
    buffers = jax.vmap(lambda seed: pj.ReplayBuffer.like(0, 4, seed).add(1))(jnp.arange(2))
    assert "[1, 1]/4 items" in repr(buffers)
    assert "?/4 items" in repr(jax.tree.map(lambda _: object(), buffers))
    with pytest.raises(ValueError, match=r"jax\.vmap"):
        buffers.add(1)


@pytest.mark.parametrize("mask", [None, jnp.ones(3, bool)])
def test_the_largest_ring_wraps_without_overflow(mask):
    capacity = 2**31 - 1
    cursor, slots = Cursor(jnp.uint32(capacity - 7), jnp.int32(capacity - 7), capacity), []
    for _ in range(8):
        cursor, claimed = cursor.claim(3, mask)
        slots += claimed.tolist()
    assert slots == [(capacity - 7 + i) % capacity for i in range(24)]
    assert cursor.size == capacity
    assert cursor.slots(jnp.arange(24)).tolist() == slots[::-1]


@pytest.mark.parametrize("dtype", [jnp.int4, jnp.uint4, jnp.float4_e2m1fn, jnp.float8_e4m3fn])
def test_leaves_narrower_than_a_word_are_stored(dtype, tmp_path):
    items = {"one": jnp.array([1, 6], dtype), "row": jnp.array([[0, 1, 2], [3, 4, 6]], dtype)}
    buffer = pj.ReplayBuffer.like(jax.tree.map(lambda x: x[0], items), 3).add(items)
    pj.save(tmp_path, buffer)
    contents = jax.tree.map(lambda x: (x.dtype, x.tolist()), pj.load(tmp_path, buffer).contents())
    assert contents == jax.tree.map(lambda x: (x.dtype, x.tolist()), items)
