import contextlib
import csv
import json
import signal

import jax.numpy as jnp
import numpy as np
import pytest

import pulsatrix_jax as pj
from tests.helpers import assert_close, row

AGENT = pj.agents.PPO(
    pj.CartPole(),
    anneal=1.0,
    max_grad_norm=np.inf,
    hidden_sizes=(8,),
    num_envs=2,
    num_steps=4,
    num_epochs=1,
    num_minibatches=1,
)


def test_a_run_equals_train_and_writes_its_files(tmp_path):
    run = pj.fit(AGENT, 3210, seeds=[3, 5], out=tmp_path / "a b", progress=False)
    state, metrics = pj.train(pj.key_from_seed(5), AGENT, 3210)
    assert_close(row(run.state.params, 1), state.params, 1e-3)
    assert run.steps.tolist() == [*range(16, 3208, 16), 3208]
    assert_close(run.metrics["episode_return"][1, :-1], metrics["episode_return"][1::2])

    rows = list(csv.DictReader((run.out / "metrics.csv").read_text().splitlines()))
    assert [int(r["step"]) for r in rows if r["seed"] == "5"] == run.steps.tolist()
    assert np.float32(rows[-1]["entropy"]) == run.metrics["entropy"][1, -1]
    summary = json.loads((run.out / "summary.json").read_text(), parse_constant=pytest.fail)
    assert summary == run.summary
    assert (summary["total_steps"], len(summary["eval_returns"])) == (3208, 2)
    assert summary["steps_per_second"] > 0 < summary["compile_seconds"]
    assert (run.out / "curve.png").read_bytes().startswith(b"\x89PNG")
    assert repr(run).startswith("Run(PPO on CartPole; 3,208 steps; seeds: 2")


@pytest.mark.parametrize("name", ["metrics.csv", "curve.png", "summary.json"])
def test_an_earlier_run_is_never_overwritten(name, tmp_path):
    (tmp_path / name).write_text("precious")
    with pytest.raises(FileExistsError, match="already holds a run"):
        pj.fit(AGENT, 8, out=tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["precious"]


def test_a_metric_may_be_nan_but_a_loss_may_not_be_infinite():
    class Curious(pj.agents.PPO):
        def update(self, state, progress):
            state, metrics = super().update(state, progress)
            loss = jnp.where(progress > 0.7, jnp.inf, 0.0)
            return state, metrics | {"success": jnp.float32(np.nan), "own_loss": loss}

    agent = Curious(**vars(AGENT))
    assert np.isnan(pj.fit(agent, 16, eval_episodes=1, progress=False).metrics["success"]).all()
    with pytest.raises(pj.Diverged, match=r"by step 32, in seeds \[0\]: own_loss;"):
        pj.fit(agent, 32, eval_episodes=1, progress=False)


def test_a_ctrl_c_that_python_drops_still_stops_the_run(tmp_path):
    class Dropping(pj.CartPole):
        def observe(self, physics):
            with contextlib.suppress(KeyboardInterrupt):
                signal.raise_signal(signal.SIGINT)
            return super().observe(physics)

    with pytest.raises(KeyboardInterrupt):
        pj.fit(AGENT.replace(env=Dropping()), 8, out=tmp_path, eval_episodes=1, progress=False)
    assert not any(tmp_path.iterdir())


def test_a_run_that_goes_nan_stops_and_keeps_its_metrics(tmp_path):
    with pytest.raises(
        pj.Diverged, match=r"NaN or infinite by step \d+, in seeds \[3, 5\]: params\['actor'\]"
    ):
        pj.fit(AGENT.replace(learning_rate=1e38), 3210, [3, 5], tmp_path, progress=False)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["metrics.csv", "run.json"]


@pytest.mark.parametrize("seeds", [0, 1e9, [], [-1], 1.5])
def test_bad_seeds_are_refused_before_anything_is_written(seeds, tmp_path):
    with pytest.raises(ValueError, match="seed"):
        pj.fit(AGENT, 8, seeds, tmp_path / "run")
    assert not any(tmp_path.iterdir())
