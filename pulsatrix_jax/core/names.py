"""Look things up by the names that people type."""

import re
from collections.abc import Iterable


def match_name(kind: str, name: str, choices: Iterable[str]) -> str:
    """Return the choice that equals `name`, whatever its case, hyphens and underscores."""
    choices = list(choices)
    for choice in choices:
        if simplify(choice) == simplify(name):
            return choice
    raise ValueError(f"unknown {kind} {name!r}; choose from {', '.join(choices)}")


def simplify(name: str) -> str:
    """The form in which names are compared."""
    return re.sub(r"[-_ ]", "", str(name).lower())
