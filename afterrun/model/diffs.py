"""Shows an outcome's changes as unified diffs, for the page, the terminal and CI reports."""

from difflib import unified_diff

from pydantic_core import to_json

from afterrun.model.outcome import Difference, OutcomeSummary, shared_ends
from afterrun.model.values import Json, escape_controls, pluralize

_CONTEXT = 2
# Matching lines can take quadratic time, so a larger change is shown as one replacement.
_MAX_MATCHED_LINES = 2000
_MAX_WIDTH = 200


def diff_lines(change: Difference) -> list[str]:
    """Return a change as a unified diff with no file names. Text is compared line by line."""
    old = _lines(change.before) if change.before_seen else ["(never seen)"]
    new = _lines(change.after) if change.after_known else ["(written; the result is not known)"]
    if change.kind == "created":
        old = []
    elif change.kind == "deleted":
        new = []
    start, end = (max(0, count - _CONTEXT) for count in shared_ends(old, new))
    old, new = old[start : len(old) - end], new[start : len(new) - end]
    if max(len(old), len(new)) > _MAX_MATCHED_LINES:
        return ["@@", *(f"-{line}" for line in old), *(f"+{line}" for line in new)]
    return list(unified_diff(old, new, n=_CONTEXT, lineterm=""))[2:]


def diff_text(outcome: OutcomeSummary, max_lines: int) -> str:
    """Return all changes as one diff of plain text, or "" if none is known."""
    lines: list[str] = []
    changes = outcome.changes or []
    for at, change in enumerate(changes):
        if len(lines) >= max_lines:
            lines.append(f"@@ {pluralize(len(changes) - at, 'more change')}")
            break
        lines.append(f"@@ {change.path}" + f" ({change.kind})" * (change.kind != "changed"))
        body = [" …" if line[0] == "@" else line for line in diff_lines(change)[1:]]
        room = max(max_lines - len(lines), _CONTEXT + 2)
        lines += body[:room]
        lines += [f" … {pluralize(len(body) - room, 'more line')}"] * (len(body) > room)
    return "\n".join(escape_controls(line[:_MAX_WIDTH]).replace("\n", " ") for line in lines)


def _lines(value: Json) -> list[str]:
    """Return a value as lines. A record that only holds a text, such as a file, is that text."""
    only = next(iter(value.values())) if isinstance(value, dict) and len(value) == 1 else value
    if not (isinstance(only, str) and "\n" in only):
        return to_json(value, indent=1).decode().split("\n")
    *lines, last = only.split("\n")
    return [*lines, f"{last} (no line break at the end)"] if last else lines
