import json

import gymnax
import pytest

from pulsatrix_jax.interop import Gymnax
from pulsatrix_jax.interop.presets import preset
from pulsatrix_jax.storage.rebuilding import build_from_settings
from pulsatrix_jax.storage.settings import describe_settings


@pytest.mark.parametrize(
    "name", ["gymnax:Breakout-MinAtar", "playground:CartpoleBalance", "brax:inverted_pendulum"]
)
def test_a_run_of_the_command_can_be_built_again(name):
    agent = preset("ppo", name).agent
    agent = agent.replace(env=agent.env.replace(max_steps=7))
    stored = json.loads(json.dumps(describe_settings(agent)))
    assert describe_settings(build_from_settings(stored)) == stored


def test_wrapped_objects_of_one_class_are_told_apart():
    goals = [8, 9], [1, 1]
    one, other = (Gymnax.wrap(*gymnax.make("FourRooms-misc", goal_fixed=goal)) for goal in goals)
    assert describe_settings(one) != describe_settings(other)


@pytest.mark.parametrize(
    ("kind", "source"), [("Playground", "Go1Getup(impl='jax')"), ("Gymnax", "MNISTBandit-bsuite()")]
)
def test_a_runs_files_start_no_download(kind, source, monkeypatch, tmp_path):
    monkeypatch.setattr(f"pulsatrix_jax.interop.{kind}.make", pytest.fail)
    monkeypatch.setattr("pulsatrix_jax.interop.gymnax._MNIST_FOLDER", tmp_path)
    monkeypatch.setattr("mujoco_playground.__file__", str(tmp_path / "__init__.py"))
    with pytest.raises(ValueError, match="would have to be downloaded"):
        build_from_settings({"class": "PPO", "env": {"class": kind, "source": source}})
