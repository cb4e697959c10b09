"""Turns DVC's errors into messages for the user."""

from collections.abc import Iterator
from contextlib import contextmanager

from edgekiln.errors import UserError


def describe(error: BaseException | None) -> str:
    """DVC keeps the useful half of a message in the error's cause."""
    parts = []
    while error is not None:
        parts.append(str(error))
        error = error.__cause__
    return ": ".join(filter(None, parts))


@contextmanager
def remote_errors(advice: str) -> Iterator[None]:
    """Each kind of remote raises its own library's errors, which have no common base class."""
    try:
        yield
    except Exception as error:
        raise UserError(f"DVC's remote could not be used: {describe(error)}\n{advice}") from None
