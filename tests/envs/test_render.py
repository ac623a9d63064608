import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pulsatrix_jax as pj
from pulsatrix_jax.envs.canvas import Canvas
from pulsatrix_jax.envs.tasks import scenes
from tests.helpers import row


def picture(env, observation):
    return np.asarray(env.render(env.reset_to(np.float32(observation))[0]))


def where(image, color):
    """The middles of the pixels of one colour, as (x, y) from the bottom left corner."""
    rows, columns = np.nonzero((np.asarray(image) == list(bytes.fromhex(color[1:]))).all(-1))
    return np.stack([columns + 0.5, len(image) - rows - 0.5], -1)


def lean(points):
    """The angle of a thin shape, clockwise from upright."""
    x, y = np.linalg.eigh(np.cov(points.T))[1][:, -1]
    return np.arctan(x / y)


class Unseen(pj.Environment):
    observation_space = pj.Box(0.0, 1.0, (1,))
    action_space = pj.Discrete(2)

    def initial_physics(self, key):
        return jnp.zeros(1)

    def dynamics(self, key, physics, action):
        return physics, 0.0, False

    def observe(self, physics):
        return physics


def test_shapes_cover_their_true_area():
    blank = Canvas.blank(60, 40, span=6.0, center=(1, 1), color=(0, 0, 0))
    for canvas, area in [
        (blank.circle((1.23, 0.9), 1.1, "#ffffff"), np.pi * 1.1**2),
        (blank.box((1, 1), (2.03, 0.77), "#ffffff", angle=0.4), 2.03 * 0.77),
        (blank.line((0, 0), (1.5, 2), 0.5, "#ffffff"), 2.5 * 0.5 + np.pi * 0.25**2),
        (blank.line((1, 1), (1, 1), 2, "#ffffff"), np.pi),
        (blank.circle((np.nan, 1), 1, "#ffffff"), 0),
    ]:
        assert np.asarray(canvas.image)[..., 0].sum() / 255 / 100 == pytest.approx(area, 0.01)
    turned = blank.box((1, 1), (0.3, 3), "#ffffff", angle=0.4).image
    assert lean(where(turned, "#ffffff")) == pytest.approx(-0.4, abs=0.02)


def test_a_canvas_names_bad_input():
    canvas = Canvas.blank(4, 4, 1.0)
    for message, call in {
        "#rrggbb": lambda: canvas.circle((0, 0), 1, "red"),
        r"color: expected a value in \[0, 1\]": lambda: canvas.circle((0, 0), 1, (255, 0, 0)),
        "center: expected shape": lambda: canvas.circle(0, 1, "#000000"),
        "distance: expected shape": lambda: canvas.fill(np.zeros(4), "#000000"),
        "span": lambda: Canvas.blank(4, 4, 0),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.parametrize(("position", "angle"), [(0, 0), (-2, 0.2), (1.5, -0.7)])
def test_the_pole_stands_where_the_state_says(position, angle):
    pole = where(picture(pj.CartPole(), [position, 0, angle, 0]), scenes.ORANGE)
    assert lean(pole) == pytest.approx(angle, abs=0.02)
    metres = (pole[:, 0].mean() - 240) / 480 * 5.6
    assert metres == pytest.approx(position + np.sin(angle) / 2, abs=0.03)


def test_the_view_follows_a_cart_on_an_endless_track():
    image = picture(pj.CartPole(position_limit=np.inf), [1e3, 0, 0, 0])
    assert len(where(image, scenes.ORANGE)) > 50


@pytest.mark.parametrize("angle", [0.5, -2.5])
def test_rods_point_where_their_angles_say(angle):
    cos, sin = np.cos(angle), np.sin(angle)
    rod = where(picture(pj.Pendulum(), [cos, sin, 0]), scenes.ORANGE).mean(0) - 160
    np.testing.assert_allclose(rod / np.hypot(*rod), [-sin, cos], atol=0.01)
    # With the elbow at a right angle, the second link's middle is half a length to the side.
    link = where(picture(pj.Acrobot(), [cos, sin, 0, 1, 0, 0]), scenes.ORANGE).mean(0) - 160
    np.testing.assert_allclose(link * 4.5 / 320, [sin + cos / 2, sin / 2 - cos], atol=0.04)


def test_the_car_is_lowest_in_the_valley():
    positions = [-1.2, -np.pi / 6, 0.5]
    cars = [where(picture(pj.MountainCar(), [x, 0]), scenes.ORANGE).mean(0) for x in positions]
    x, y = np.transpose(cars)
    np.testing.assert_allclose(x / 240 - 1.3, positions, atol=0.05)
    assert y[1] < y[0] < y[2]


def test_a_plane_grid_shows_its_cell_and_its_rewards(x64):
    grid = pj.HyperGrid()
    image = picture(grid, [2, 5])
    np.testing.assert_allclose(where(image, scenes.ORANGE).mean(0), [100, 220], atol=0.5)
    darkness = 255 - image[::-1][4::40, 4::40, 0].T
    ranks = [np.unique(x, return_inverse=True)[1] for x in (darkness, grid.target_distribution())]
    np.testing.assert_array_equal(*ranks)


@pytest.mark.parametrize("cell", [[3], [0, 7, 2, 4]])
def test_other_grids_show_one_track_for_each_coordinate(cell):
    tracks = picture(pj.HyperGrid(len(cell)), cell).reshape(len(cell), 40, 320, 3)
    assert [where(track, scenes.ORANGE)[:, 0].mean() // 40 for track in tracks] == cell


@pytest.mark.parametrize("grid", [pj.HyperGrid(500, 3), pj.HyperGrid(2, 2**24)], ids=str)
def test_huge_grids_fit_the_same_frame(grid, key):
    image = grid.render(grid.reset(key)[0])
    assert image.shape == (320, 320, 3) and len(where(image, scenes.ORANGE))


def test_wrappers_draw_what_they_wrap(key):
    inner = pj.Pendulum()
    env = pj.FrameStack(pj.RescaleAction(inner))
    assert env.can_render
    np.testing.assert_array_equal(env.render(env.reset(key)[0]), inner.render(inner.reset(key)[0]))


def test_a_batch_draws_each_instance_with_its_own_physics(key):
    poles = jax.vmap(lambda x: pj.CartPole(pole_half_length=x))(jnp.array([0.25, 0.5]))
    envs = pj.VectorEnv(poles, 2, batched=True)
    state, observations = envs.reset(key)
    images = np.asarray(jax.jit(pj.VectorEnv.render)(envs, state), int)
    assert abs(images[0] - picture(row(poles, 0), observations[0])).max() <= 1
    assert abs(images[1] - envs.render(state, 1)).max() <= 1
    short, long = (np.ptp(where(image, scenes.ORANGE)[:, 1]) for image in images)
    assert long - short == pytest.approx(0.5 * 480 / 5.6, abs=2)
    with pytest.raises(ValueError, match="index: expected at most 1"):
        envs.render(state, 2)
    with pytest.raises(ValueError, match="the state of one environment"):
        pj.CartPole().render(state)


def test_a_missing_or_faulty_draw_is_named(key):
    for env in (Unseen(), pj.FrameStack(pj.Wrapper(Unseen()))):
        assert not env.can_render
        with pytest.raises(ValueError, match=r"Unseen cannot be drawn; .* draw\(physics\)"):
            env.render(env.reset(key)[0])
    faulty = type("Faulty", (Unseen,), {"draw": lambda self, x: jnp.zeros((4, 4, 3))})()
    with pytest.raises(ValueError, match=r"Faulty.draw: expected uint8 .* got float32"):
        pj.check_env(faulty, 2)
