"""A user's mistake, as distinct from a bug: it is shown as one message, with no traceback."""

import difflib
from collections.abc import Iterable


class UserError(Exception):
    """The message names the file, key or node, and says what to do."""


def suggest(name: str, choices: Iterable[str]) -> str:
    """' Did you mean ...?' for a near miss, or nothing."""
    by_folded = {choice.casefold(): choice for choice in sorted(choices)}
    near = difflib.get_close_matches(name.casefold(), by_folded, n=3, cutoff=0.6)
    if not near:
        near = [folded for folded in by_folded if name and name.casefold() in folded][:3]
    return f" Did you mean {' or '.join(repr(by_folded[match]) for match in near)}?" if near else ""


def listing(items: Iterable[object], most: int = 8, separator: str = ", ") -> str:
    """The first few items, and a count of the rest."""
    texts = [str(item) for item in items]
    rest = f"{separator}and {len(texts) - most} more" if len(texts) > most else ""
    return separator.join(texts[:most]) + rest
