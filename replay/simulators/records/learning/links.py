"""Which fields of one table hold keys of another, and which tables are each user's own."""

import re
from collections import defaultdict
from collections.abc import Iterator

from afterrun.model import naming
from afterrun.model.values import Json, as_text, dump_json, same
from afterrun.replay.simulators.records.learning.evidence import mostly
from afterrun.replay.simulators.records.learning.tables import Draft
from afterrun.replay.simulators.records.learning.witness import Witness

_EXAMPLES = 200


def links_of(draft: Draft, drafts: list[Draft]) -> dict[str, str]:
    values: dict[tuple[str, ...], list[Json]] = defaultdict(list)
    for record in list(draft.records.values())[:_EXAMPLES]:
        for path, value in _paths(record, ()):
            values[path].append(value)
    links = {}
    for path, found in values.items():
        for other in (d for d in drafts if d.key and not d.by_asker):
            if not (other is draft and path == tuple(draft.key)) and _points_to(
                path[-1], found, other
            ):
                links[".".join(path)] = other.name
                break
    return links


def _paths(value: Json, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Json]]:
    if isinstance(value, list):
        for item in value:
            yield from _paths(item, path)
        return
    if path and value is not None:
        yield path, value
    if isinstance(value, dict) and len(path) < 3:
        for name, item in value.items():
            is_id = isinstance(item, dict) and name in item.values()
            if "." not in name:
                yield from _paths(
                    item,
                    (
                        *path,
                        "*"
                        if is_id or (not name.isidentifier() and naming.looks_like_id(name))
                        else name,
                    ),
                )


def _points_to(name: str, values: list[Json], other: Draft) -> bool:
    if len(other.key) > 1:
        return mostly(isinstance(value, dict) and value.keys() >= {*other.key} for value in values)
    if not mostly(type(value) in (str, int) for value in values):
        return False
    is_named = other.is_named_by(name) or naming.subject(name) == naming.subject(other.name)
    hits = {as_text(value) for value in values} & other.records.keys()
    if is_named:
        return bool(hits) or naming.words(name)[-1] in ("id", "ids", naming.words(other.key[0])[-1])
    # Tables that count their ids up share many of them by chance.
    is_coded = all(
        naming.looks_like_id(v) and not re.fullmatch(r"0*\d{1,6}", str(v)) for v in values
    )
    return is_coded and len(hits) >= 0.1 * len(set(values))


def is_per_user(draft: Draft, witness: Witness) -> bool:
    """Whether named users mostly saw quite different records under the same key."""
    by_key: dict[str, dict[str, Json]] = defaultdict(dict)
    for conversation, sightings in witness.in_conversation.items():
        for _, seen in sightings if conversation.setting.caller else ():
            if seen.table == draft.name and seen.whole:
                by_key[seen.key].setdefault(dump_json(conversation.setting.caller), seen.fields)
    fields = [name for name in draft.fields if name not in draft.key]
    pairs = [list(views.values())[:2] for views in by_key.values() if len(views) > 1]
    return draft.by_asker or mostly(
        (
            2 * sum(not same(one.get(f), other.get(f)) for f in fields) > len(fields)
            for one, other in pairs
        ),
        0.6,
    )
