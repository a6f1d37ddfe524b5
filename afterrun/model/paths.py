"""Dotted paths whose keys may hold dots themselves, as file names and email addresses do."""

from collections.abc import Sequence

from afterrun.model.values import Json

_LONGEST_KEY = 40  # in parts


def resolve_path(parts: Sequence[str], *trees: Json) -> list[str]:
    """Join the parts that spell one key of these trees. The longest key wins.

    `*` stands for any key. Parts that name nothing stay as they are.
    """
    resolved, level, at = [], list(trees), 0
    while at < len(parts):
        # A plain dict, since the state's own mappings raise for a key that was never seen.
        nodes = [
            dict(node) if isinstance(node, dict) else {str(n): v for n, v in enumerate(node)}
            for node in level
            if isinstance(node, dict | list)
        ]
        ends = range(min(len(parts), at + _LONGEST_KEY), at + 1, -1)
        end = next((e for e in ends if any(".".join(parts[at:e]) in n for n in nodes)), at + 1)
        key, at = ".".join(parts[at:end]), end
        resolved.append(key)
        if key == "*":
            level = [value for node in nodes for value in node.values()]
        else:
            level = [node[key] for node in nodes if key in node]
    return resolved
