import hashlib
import json
import os
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.sharding import NamedSharding, PartitionSpec

import pulsatrix_jax as pj
from pulsatrix_jax.buffers import packing, sum_tree
from pulsatrix_jax.storage import files, pieces
from tests.helpers import assert_same, numbered, plain
from tests.test_contract import REPLAY, SUBJECTS


def snapshot(folder):
    paths = sorted(path for path in folder.rglob("*") if path.is_file())
    return {path: hashlib.sha1(path.read_bytes()).hexdigest() for path in paths}


def holding(count, capacity=5):
    return pj.ReplayBuffer.like(numbered(0), capacity, seed=count).add(numbered(range(count)))


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    pj.save(path := tmp_path_factory.mktemp("original"), holding(3))
    return path


@pytest.fixture
def saved(original, tmp_path):
    return shutil.copytree(original, tmp_path / "saved")


@pytest.mark.parametrize("count", [3, 5, 7])
def test_a_buffer_keeps_its_capacity_contents_and_later_samples(count, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pj.save("a b/100% #1?", holding(count))
    loaded = pj.load(tmp_path / "a b/100% #1?", like=holding(0))
    assert loaded.capacity == 5
    assert loaded.contents().reward.tolist() == list(range(count))[-5:]
    assert_same(loaded.add(numbered(9)).sample(3), holding(count).add(numbered(9)).sample(3))


@pytest.mark.parametrize("name", ["replay", "frames", "prioritized-window", "rollout"])
def test_vmapped_buffers_come_back_whole_or_in_pieces(name, tmp_path, monkeypatch):
    subject, keys = SUBJECTS[name], jax.random.split(jax.random.key(0), 2)
    state = jax.jit(jax.vmap(lambda key: subject.step(subject.init(key), key)[0]))(keys)
    like = jax.eval_shape(jax.vmap(subject.init), keys)
    pj.save(tmp_path, state)
    assert_same(pj.load(tmp_path, like), state)
    if name != "rollout":
        monkeypatch.setattr(pieces, "PART_BYTES", state.nbytes // 4)
        monkeypatch.setattr(pieces, "MIN_CUT_BYTES", 100)
        pj.save(tmp_path, state)
        assert list(tmp_path.glob("data-*/2"))
        assert_same(pj.load(tmp_path, like), state)


def test_pieces_load_into_numpy_with_all_their_bits(tmp_path, monkeypatch):
    monkeypatch.setattr(pieces, "PART_BYTES", 50)
    monkeypatch.setattr(pieces, "MIN_CUT_BYTES", 1)
    values = np.arange(14).reshape(2, 7) + 2**40
    with jax.enable_x64(True):
        pj.save(tmp_path, jnp.asarray(values))
    assert_same(pj.load(tmp_path, np.zeros_like(values)), values)


def test_every_kind_of_leaf_keeps_its_type(tmp_path, x64):
    def tree(n):
        return {
            "key": jax.random.key(n),
            "philox": jax.random.split(jax.random.key(n, impl="philox4x32"), 3),
            "a/b": [jnp.full((2, 3), n / 3, jnp.bfloat16), jnp.array([jnp.nan, -0.0]) * n],
            "empty": (jnp.zeros((0, 4)), jax.random.split(jax.random.key(0), 0), None, {}),
            "weak": (jnp.asarray(n / 7), jnp.full((2,), n)),
            "python": (n * 2**40, n / 7, n > 0),
            "numpy": (np.arange(3) * n * 2**40, np.float16(n)),
            "flags": jnp.arange(3) == n,
        }

    pj.save(tmp_path, tree(1))
    loaded = pj.load(tmp_path, like=tree(0))
    assert_same(loaded, tree(1))
    assert jax.tree.map(type, loaded) == jax.tree.map(type, tree(1))
    assert not loaded["flags"].committed


def test_a_python_count_and_its_jitted_form_fit_each_other(tmp_path):
    pj.save(tmp_path, {"step": jnp.int32(7)})
    assert pj.load(tmp_path, {"step": 0}) == {"step": 7}
    pj.save(tmp_path, {"step": 8})
    assert_same(pj.load(tmp_path, {"step": jnp.int32(0)}), {"step": jnp.int32(8)})
    pj.save(tmp_path, {"step": 2**40})
    with pytest.raises(ValueError, match="values that fit int32"):
        pj.load(tmp_path, {"step": jnp.int32(0)})


def test_the_layout_in_memory_may_change(tmp_path, monkeypatch, key):
    subject = REPLAY["prioritized"]
    saved = subject.step(subject.init(key, 70), key)[0]
    pj.save(tmp_path, saved)
    contents, weights = plain(saved.contents()), saved.tree.weights
    monkeypatch.setattr(packing, "MAX_PACKED_WORDS", 0)
    monkeypatch.setattr(sum_tree, "CPU_FAN_OUT", 32)
    jax.clear_caches()
    try:
        loaded = pj.load(tmp_path, subject.init(key, 70))
        assert len(loaded.buffer.ring.arrays) > len(saved.buffer.ring.arrays)
        assert (loaded.tree.fan_out, loaded.tree.total) == (32, pytest.approx(weights.sum()))
        assert_same((plain(loaded.contents()), loaded.tree.weights), (contents, weights))
    finally:
        jax.clear_caches()


@pytest.mark.parametrize("axis_type", ["Auto", "Explicit"])
def test_four_seeds_saved_on_two_devices_load_on_one_and_back(axis_type, tmp_path, monkeypatch):
    monkeypatch.setattr(pieces, "PART_BYTES", 500)
    monkeypatch.setattr(pieces, "MIN_CUT_BYTES", 100)

    def build(seed):
        buffer = pj.ReplayBuffer.like(numbered(0), 9, seed)
        return pj.Prioritized.over(buffer.add(numbered(range(4)).replace(reward=seed / 2)))

    mesh = jax.make_mesh((2,), ("seeds",), (jax.sharding.AxisType[axis_type],))
    on_one = jax.jit(jax.vmap(build))(jnp.arange(4))
    on_two = jax.device_put(on_one, NamedSharding(mesh, PartitionSpec("seeds")))
    for state, like in ((on_two, on_one), (on_one, on_two)):
        pj.save(tmp_path, state)
        loaded = pj.load(tmp_path, like)
        assert_same(loaded, like)
        for got, wanted in zip(jax.tree.leaves(loaded), jax.tree.leaves(like), strict=True):
            assert got.sharding.is_equivalent_to(wanted.sharding, got.ndim)


@pytest.mark.parametrize(
    ("like", "message"),
    [
        (lambda: holding(0, 6), "state.capacity: saved 5, now 6"),
        (
            lambda: pj.ReplayBuffer.like(numbered(0).replace(reward=np.float16(0)), 5),
            r"state.items.reward: saved float32\[5\], now float16\[5\]",
        ),
        (
            lambda: pj.ReplayBuffer.like(numbered(0).replace(extras=0), 5),
            "state.items.extras: saved nothing",
        ),
        (
            lambda: pj.TrajectoryBuffer.like(numbered(0), 5, 1, pj.Window(2)),
            "state.num_envs: saved nothing, now 1",
        ),
    ],
)
def test_a_mismatch_is_named(like, message, saved):
    before = snapshot(saved)
    with pytest.raises(ValueError, match=message):
        pj.load(saved, like())
    assert snapshot(saved) == before


@settings(max_examples=40)
@given(st.data())
def test_any_damage_is_noticed_or_harmless(original, tmp_path_factory, data):
    path = shutil.copytree(original, tmp_path_factory.mktemp("damaged") / "copy")
    names = sorted(snapshot(path), key=lambda p: (p.stat().st_size, p.name))
    file = names[data.draw(st.integers(0, 99)) % len(names)]
    contents = bytearray(file.read_bytes())
    place = data.draw(st.integers(0, 10_000)) % len(contents)
    if data.draw(st.booleans()):
        contents[place] ^= 1 << data.draw(st.integers(0, 7))
    else:
        del contents[place:]
    file.write_bytes(contents)
    before = snapshot(path)
    with pytest.raises(ValueError, match=r"damaged|format version"):
        pj.load(path, holding(0))
    assert snapshot(path) == before


def test_data_whose_manifest_is_lost_is_kept(saved):
    (saved / "checkpoint.json").unlink()
    before = snapshot(saved)
    for function in (pj.load, pj.save):
        with pytest.raises(ValueError, match=r"damaged: checkpoint\.json is missing"):
            function(saved, holding(0))
    assert snapshot(saved) == before


def test_a_first_save_that_fails_can_be_repeated(tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(pieces, "write_blocks", lambda *_: 1 / 0)
        pj.save(tmp_path, np.array([2**40]))
    with pytest.raises(FileNotFoundError, match="no save has finished"):
        pj.load(tmp_path, np.array([0]))
    pj.save(tmp_path, np.array([2**40]))
    with pytest.raises(ValueError, match="enable x64"):
        pj.load(tmp_path, jax.ShapeDtypeStruct((1,), np.int64))


def test_a_newer_checkpoint_is_neither_read_nor_replaced(saved):
    manifest = saved / "checkpoint.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"version": 99}))
    before = snapshot(saved)
    for function in (pj.load, pj.save):
        with pytest.raises(ValueError, match=r"format version 99.*upgrade"):
            function(saved, holding(0))
    assert snapshot(saved) == before


@pytest.mark.parametrize("step", ["arrays", "manifest"])
def test_a_failed_write_leaves_the_previous_checkpoint(step, saved, monkeypatch):
    write_blocks, replace = pieces.write_blocks, os.replace

    def fail(*arguments):
        if step == "arrays":
            write_blocks(*arguments)
        elif arguments[1].name != "checkpoint.json":
            return replace(*arguments)
        raise OSError("No space left on device")

    before = snapshot(saved)
    monkeypatch.setattr(*((pieces, "write_blocks") if step == "arrays" else (os, "replace")), fail)
    with pytest.raises(OSError, match="No space"):
        pj.save(saved, holding(5))
    assert snapshot(saved) == before
    assert_same(pj.load(saved, holding(0)), holding(3))


def test_a_save_retires_only_its_own_data(saved):
    (saved / "data-notes").mkdir()
    (saved / f"data-{'0' * 32}").mkdir()  # What a killed save leaves.
    pj.save(saved, holding(5))
    assert len(list(saved.iterdir())) == 3 and (saved / "data-notes").exists()
    assert_same(pj.load(saved, holding(0)), holding(5))


def test_a_load_outlives_a_save_that_overtakes_it(saved, monkeypatch):
    def overtaken(*arguments):
        monkeypatch.undo()
        pj.save(saved, holding(5))
        return pieces.read_blocks(*arguments)

    monkeypatch.setattr(pieces, "read_blocks", overtaken)
    assert_same(pj.load(saved, holding(0)), holding(5))


def test_mistakes_are_refused_and_lose_nothing(saved, tmp_path):
    (thesis := tmp_path / "thesis.tex").write_text("precious")
    before, buffer = snapshot(tmp_path), holding(2)
    donated = jnp.ones(3)
    donated.delete()
    for error, message, call in [
        (FileExistsError, "holds other files", lambda: pj.save(tmp_path, buffer)),
        (NotADirectoryError, "is a file", lambda: pj.save(thesis, buffer)),
        (FileNotFoundError, "no such folder", lambda: pj.load(tmp_path / "x", buffer)),
        (FileNotFoundError, "has no checkpoint.json", lambda: pj.load(tmp_path, buffer)),
        (ValueError, "path first", lambda: pj.save(buffer, saved)),
        (ValueError, "local or mounted", lambda: pj.save("gs://bucket/x", buffer)),
        (ValueError, "outside jit", lambda: jax.jit(lambda b: pj.save(saved, b))(buffer)),
        (ValueError, "state.name: expected an array", lambda: pj.save(saved, {"name": "x"})),
        (ValueError, "at least one array", lambda: pj.save(saved, None)),
        (ValueError, "was donated", lambda: pj.save(saved, donated)),
        (ValueError, "two arrays", lambda: pj.save(saved, {"a.b": 1, "a": {"b": 2}})),
    ]:
        with pytest.raises(error, match=message):
            call()
    with files.claim_folder(saved), pytest.raises(BlockingIOError, match="in use"):
        pj.save(saved, buffer)
    assert snapshot(tmp_path) == before
