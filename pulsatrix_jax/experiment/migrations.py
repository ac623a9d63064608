"""What differs between the formats of checkpoints."""

import re

from pulsatrix_jax.experiment.layout import Block

# For each format, the arrays that it added. In a checkpoint of an earlier one, they are zeros.
_ADDED = {2: re.compile(r".*\.(residuals\.[012]|reward_residual|gaps|timed_out)")}


def is_added_since(version: int, block: Block) -> bool:
    """Whether a block has the name of one that a format after `version` brought."""
    return any(since > version and name.fullmatch(block.names[0]) for since, name in _ADDED.items())
