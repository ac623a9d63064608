"""The command's animation of a run, which replaces no file but an earlier one of its own."""

from pathlib import Path
from typing import Any

from pulsatrix_jax.agents.base import Agent
from pulsatrix_jax.core.extras import require
from pulsatrix_jax.pictures import animation
from pulsatrix_jax.storage.files import write_atomically

VIDEO, _SIGNATURE = "episode.gif", b"pulsatrix-jax --video"


def check_video(agent: Agent, folder: Path | None) -> None:
    """Raise if `write_video` would. It is quick, to be called before training."""
    if not agent.env.can_render:
        raise ValueError("--video: only the built-in environments can be drawn")
    animation.check_can_animate(agent.env)
    if folder is not None:
        _check_replaceable(folder.expanduser() / VIDEO)


def write_video(agent: Agent, state: Any, folder: Path) -> None:
    """Draw one episode of one seed's `state`."""
    gif = animation.animate_agent(state.key, agent, state).gif(comment=_SIGNATURE)
    _check_replaceable(path := folder.expanduser() / VIDEO)
    write_atomically(path, gif)


def _check_replaceable(path: Path) -> None:
    if not path.exists():
        return
    try:
        with require("PIL.Image", "plot").open(path) as image:
            is_ours = image.info.get("comment") == _SIGNATURE
    except OSError:
        is_ours = False
    if not is_ours:
        raise FileExistsError(f"--video would replace {str(path)!r}; move or delete that file")
