import io
import sys
import types

import jax.numpy as jnp
import numpy as np
import pytest
from flax import struct
from PIL import Image, ImageSequence

import pulsatrix_jax as pj
from pulsatrix_jax.pictures import animation, plots
from pulsatrix_jax.pictures.run_html import run_html

INSTALL = r'pip install "pulsatrix-jax\[plot\]"'


class Counter(pj.Environment):
    """Adds its action to a count, and draws the count as a grey. It ends at 20."""

    observation_space = pj.Box(0.0, 99.0, (1,))
    action_space = pj.Discrete(3)

    def initial_physics(self, key):
        return 0

    def dynamics(self, key, count, action):
        return count + action, action, count + action >= 20

    def observe(self, count):
        return count[None]

    def draw(self, count):
        return jnp.full((2, 4, 3), 10 * count, jnp.uint8)


class Fixed(pj.agents.Agent):
    steps_per_update = initial_state = update = None

    def act(self, key, state, observations, greedy=True):
        return jnp.full(len(observations), state.params if greedy else 1)


class FixedState(struct.PyTreeNode):
    key: object
    params: object


def one(key, observations):
    return jnp.ones(len(observations), int), None


def counts(movie):
    return (movie.frames[:, 0, 0, 0] // 10).tolist()


def run(agent="PPO", returns=((1, 2, 3), (3, np.nan, 7)), **summary):
    return types.SimpleNamespace(
        steps=np.array([10, 20, 30]),
        metrics={"episode_return": np.array(returns)},
        summary={"agent": agent, "env": "CartPole", **summary},
    )


def hide(monkeypatch, package):
    for name in [package, *sys.modules]:
        if name.partition(".")[0] == package:
            monkeypatch.setitem(sys.modules, name, None)


def test_an_episode_is_shown_from_its_start_to_its_true_end(key, monkeypatch):
    movie = animation.animate(key, Counter(), one)
    assert counts(movie) == list(range(21)) and movie.length == movie.total_reward == 20
    assert counts(animation.animate(key, Counter(), one, max_steps=2)) == [0, 1, 2]
    assert counts(animation.animate(key, Counter(max_steps=3), one)) == [0, 1, 2, 3]
    thinned = animation.animate(key, Counter(), one, max_frames=4, steps_per_second=10)
    assert counts(thinned) == [0, 7, 14, 20] and thinned.frame_seconds == pytest.approx(0.7)
    monkeypatch.setattr(animation, "MAX_BYTES", 3 * 24)
    assert counts(animation.animate(key, Counter(), one)) == [0, 10, 20]


def test_an_agent_plays_its_own_state(key):
    agent, state = Fixed(Counter(), num_envs=1), FixedState(key, 2)
    assert counts(animation.animate_agent(key, agent, state)) == list(range(0, 21, 2))
    assert animation.animate_agent(key, agent, state, greedy=False).length == 20
    with pytest.raises(ValueError, match="one seed's"):
        animation.animate_agent(key, agent, FixedState(key[None], 2))
    with pytest.raises(ValueError, match=r"len\(observations\)"):
        animation.animate(key, Counter(), lambda key, _: (jnp.ones(8, int), None))


def test_a_gif_holds_the_frames_and_a_failed_save_keeps_the_old_file(tmp_path, monkeypatch):
    frames = np.random.default_rng(0).integers(0, 256, (3, 8, 8, 3), np.uint8)
    movie, path = animation.Animation(frames, 0.05), tmp_path / "a.gif"
    movie.save(path)
    with Image.open(path) as gif:
        read = [
            (np.array(f.convert("RGB")), f.info["duration"]) for f in ImageSequence.Iterator(gif)
        ]
    np.testing.assert_array_equal([frame for frame, _ in read], frames)
    assert [duration for _, duration in read] == [50, 50, 650]
    assert movie._repr_html_().startswith('<img src="data:image/gif;base64,R0lGOD')

    def fill_the_disk(descriptor):
        raise OSError("No space left")

    monkeypatch.setattr("os.fsync", fill_the_disk)
    with pytest.raises(OSError, match="No space"):
        animation.Animation(frames[:1]).save(path)
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == movie.gif()
    with pytest.raises(ValueError, match=r"ends in \.gif"):
        movie.save(tmp_path / "a.mp4")
    with pytest.raises(ValueError, match="expected uint8"):
        animation.Animation(frames / 255)


def test_what_cannot_be_animated_is_refused(monkeypatch):
    blind = type("Blind", (Counter,), {"draw": pj.Environment.draw})
    with pytest.raises(ValueError, match="Blind cannot be drawn"):
        animation.check_can_animate(pj.Wrapper(blind()))
    hide(monkeypatch, "PIL")
    with pytest.raises(ImportError, match=INSTALL):
        animation.check_can_animate(Counter())


def test_a_band_spans_the_seeds_that_have_a_value():
    figure = plots.run_curves(run())
    (axes,) = figure.axes
    assert axes.lines[0].get_xydata().tolist() == [[10, 2], [20, 2], [30, 5]]
    corners = set(map(tuple, axes.collections[0].get_paths()[0].vertices))
    assert corners == {(10, 1), (10, 3), (20, 2), (30, 3), (30, 7)}
    assert Image.open(io.BytesIO(figure._repr_png_())).size == (700, 400)


def test_curves_are_labelled_by_run_or_by_setting():
    def lines(figure):
        return {line.get_label(): line.get_xydata().tolist() for line in figure.axes[0].lines}

    assert list(lines(plots.run_curves([run(), run("DQN"), run()]))) == [
        "PPO on CartPole (1)",
        "DQN on CartPole",
        "PPO on CartPole (2)",
    ]
    assert list(lines(plots.run_curves({0.1: run()}))) == ["0.1"]
    sweep = {"loss": np.arange(8).reshape(2, 2, 2)}
    assert lines(plots.train_curves(sweep, 64, "loss", labels="ab")) == {
        "a": [[64, 1], [128, 2]],
        "b": [[64, 5], [128, 6]],
    }
    for message, call in {
        "one row per label": lambda: plots.train_curves(sweep, 64, "loss"),
        "choose from loss": lambda: plots.train_curves(sweep, 64),
        "use train_curves": lambda: plots.run_curves(sweep),
        "seeds, reports": lambda: plots.learning_curve([1, 2], [1, 2], ""),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()


def test_a_learned_distribution_is_summed_to_the_chosen_coordinates():
    grid, learned = pj.HyperGrid(3, 2, r1=0.0), np.zeros((2, 2, 2))
    learned[0, :, 1] = 0.5
    target, panel, _ = plots.hypergrid_distributions(grid, learned, coordinates=(2, 0)).axes
    assert panel.images[0].get_array().tolist() == [[0, 1], [0, 0]]  # Rows go up, from 0.
    assert target.images[0].get_clim() == panel.images[0].get_clim() == (0, 1)
    assert "total variation 0.750" in panel.get_title()
    bars = plots.hypergrid_distributions(pj.HyperGrid(1, 2), {"mine": [0.25, 0.75]}).axes[1]
    assert [bar.get_height() for bar in bars.patches] == [0.25, 0.75]
    with pytest.raises(ValueError, match="sum to 1"):
        plots.hypergrid_distributions(grid, 2 * learned)
    with pytest.raises(ValueError, match="coordinates"):
        plots.hypergrid_distributions(grid, learned, coordinates=(1, 1))


def test_a_run_shows_its_summary_with_or_without_matplotlib(monkeypatch):
    shown = run("<b>", eval_returns=list(range(101)), settings={"env": {"name": "<i>"}})
    page = run_html(shown)
    assert "median 50, from 0 to 100" in page and "data:image/png;base64,iVBOR" in page
    assert "&lt;b&gt; on CartPole" in page and "<td>env.name</td><td>&lt;i&gt;</td>" in page
    hide(monkeypatch, "matplotlib")
    assert "pulsatrix-jax[plot]" in run_html(shown) and "<img" not in run_html(shown)
    with pytest.raises(ImportError, match=INSTALL):
        plots.run_curves(shown)
