"""A review as a comment on a pull request."""

import re

from edgekiln.review.devices import device_rows
from edgekiln.review.gather import Review
from edgekiln.review.tables import Row, grouped_notices, headline, result_notes, result_rows, verdict_rows

MARKS = {"pass": "✅ pass", "FAIL": "❌ FAIL"}
# An underscore between two letters or digits is no markup, and metric names are full of them.
MARKUP = re.compile(r"[\\|*\[\]<>&`~$#!]|(?<![^\W_])_|_(?![^\W_])")
# GitHub links these even where they are escaped: mentions, issues, commits, addresses and emoji.
LINK_STARTS = re.compile(
    r"[@#]|:(?=\S)|\bwww(?=\.)|\bGH(?=-\d)|\b[0-9a-f]{3}(?=[0-9a-f]*[a-f])(?=[0-9a-f]{4,37}\b)", re.I
)


def markdown(review: Review) -> str:
    parts = [f"### edgekiln: {headline(review)}"]
    if rows := verdict_rows(review):
        parts.append(_table([(*row[:5], MARKS.get(row[5], row[5]), row[6]) for row in rows]))
    if notices := sorted(grouped_notices(review), key=lambda each: not each[0]):
        lines = (f"- {'❌' if fails else '⚠️'} **{as_text(names)}**: {as_text(text)}" for fails, names, text in notices)
        parts.append("\n".join(lines))
    if rows := result_rows(review):
        parts += [
            _table([(*row[:-1], MARKS.get(row[-1], row[-1])) for row in rows]),
            *map(as_text, result_notes(review)),
        ]
    if rows := device_rows(review["devices"], review["summary"]):
        parts.append(_table(rows))
    return "\n\n".join(parts)


def as_text(text: str) -> str:
    """A model's own names can reach a message. They must not become markup, link to anything or mention anyone."""
    escaped = MARKUP.sub(r"\\\g<0>", " ".join(text.split()))
    return LINK_STARTS.sub("\\g<0>\N{WORD JOINER}", escaped)


def _table(rows: list[Row]) -> str:
    header, *body = (f"| {' | '.join(map(as_text, row))} |" for row in rows)
    return "\n".join([header, "|" + "---|" * len(rows[0]), *body])
