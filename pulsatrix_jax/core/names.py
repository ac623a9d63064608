"""Names as people type them: in any case, with or without hyphens and underscores."""

import difflib
import re
from collections.abc import Iterable


def simplify_name(name: str) -> str:
    """The form in which names are compared."""
    return re.sub(r"[-_ ]", "", str(name).lower())


def find_name(kind: str, name: str, choices: Iterable[str]) -> str:
    """`checks.match_name` for long lists: the error offers the closest choices, if any are."""
    known, wanted = {simplify_name(c): c for c in choices}, simplify_name(name)
    if wanted in known:
        return known[wanted]
    longer = [choice for choice in known if wanted and wanted in choice]
    close = list(dict.fromkeys(longer + difflib.get_close_matches(wanted, known)))[:4]
    if close:
        raise ValueError(
            f"unknown {kind} {name!r}; did you mean {' or '.join(known[c] for c in close)}?"
        )
    raise ValueError(f"unknown {kind} {name!r}; choose from {', '.join(known.values())}")
