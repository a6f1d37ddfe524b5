"""Tells the tools that write from those that only read."""

from collections import Counter, defaultdict
from itertools import pairwise

from afterrun.model import naming
from afterrun.model.effects import Record
from afterrun.model.refusals import found_nothing, says_not_found
from afterrun.model.values import Json, as_text, dump_json, leaves, same
from afterrun.replay.learning.evidence import Evidence, Use, commonest, distinct, mostly, required
from afterrun.replay.learning.shapes import Shape, is_acknowledgement

Step = tuple[Use, Record | None]
_GONE: Record = {}


class Roles:
    def __init__(self, evidence: Evidence, shapes: dict[str, Shape]) -> None:
        self._evidence = evidence
        self._shapes = shapes
        self._changed: Counter[str] = Counter()
        self._unchanged: Counter[str] = Counter()
        self._opens: Counter[str] = Counter()
        for conversation in evidence.conversations:
            for thread in self._threads(conversation.uses).values():
                self._tally(thread)

    def writes(self, tool: str) -> bool | None:
        """None where the calls and the name leave it open."""
        uses, shape = self._evidence.accepted(tool), self._shapes[tool]
        keys = [n for n in required(uses) if naming.is_id(n) or naming.is_code(uses[0].args[n])]
        changed, unchanged = self._changed[tool], self._unchanged[tool]
        if naming.says_it_reads(tool):
            return False
        if 2 * changed > unchanged or naming.says_it_acts(tool, keys[0] if keys else ""):
            return True
        if shape.many or any(use.result == [] for use in uses):
            return False
        if self._only_acknowledges(uses) or self._stores_its_arguments(shape):
            return not self._looks_up(tool)
        if unchanged or not keys or naming.is_bare_noun(tool, keys[0]):
            return False
        is_rich = len(shape.fields) > 3 + len(required(uses)) and not changed
        return False if 2 * self._opens[tool] >= len(uses) or (is_rich and len(uses) > 2) else None

    def _threads(self, uses: list[Use]) -> dict[str, list[Step]]:
        """For each id, the calls that took it or listed it, each with the record that it showed."""
        threads: dict[str, list[Step]] = defaultdict(list)
        for use in uses:
            shape = self._shapes[use.call.name]
            records = [] if use.refused else shape.records(use)
            ids = {as_text(v) for n, v in use.args.items() if naming.is_id(n) or naming.is_code(v)}
            if says_not_found(use.call) or (found_nothing(use.call) and shape.shown):
                records = [_GONE]
            elif use.refused:
                continue
            for record in records:
                own = next(
                    (v for n, v in record.items() if naming.is_id(n) or naming.is_code(v)), None
                )
                if own is not None and (shape.many or as_text(own) not in ids):
                    threads[as_text(own)].append((use, record))
            for value in () if shape.many else ids or [""]:
                threads[value].append((use, records[0] if records else None))
        return threads

    def _tally(self, thread: list[Step]) -> None:
        if len({use.call.name for use, _ in thread}) > 1:
            self._opens[thread[0][0].call.name] += 1
        for at, ((_, before), (use, shown)) in enumerate(pairwise(thread), 1):
            later = thread[at + 1][1] if at + 1 < len(thread) else None
            if not before or shown is _GONE:
                continue
            verdict = _differs(before, shown)
            if not verdict and later is not None and not (shown and shown.keys() >= before.keys()):
                verdict = later is _GONE or _differs(before, later)
            if verdict is not None:
                (self._changed if verdict else self._unchanged)[use.call.name] += 1

    def _only_acknowledges(self, uses: list[Use]) -> bool:
        """Whether its replies tell nothing that the caller did not know, but for times and ids."""
        if not any(use.args for use in uses):
            return all(
                map(
                    is_acknowledgement,
                    (leaf for leaf in leaves(uses[0].result) if leaf is not True),
                )
            )

        def news(use: Use) -> list[Json]:
            return [_without(leaf, use) for leaf in leaves(use.result) if _is_news(leaf, use)]

        told = list(map(news, uses))
        usual = commonest(told)
        is_short = len(usual) <= 3 and not any(type(leaf) in (int, float) for leaf in usual)
        is_fixed = (
            mostly((one == usual for one in told), 0.8) and distinct(u.args for u in uses) > 1
        )
        return not any(told) or (is_fixed and is_short)

    def _stores_its_arguments(self, shape: Shape) -> bool:
        fresh = [
            name
            for name in shape.fields
            if naming.is_id(name)
            and all(use.brings(record.get(name)) for use, record in shape.shown)
        ]
        repeats = mostly(
            2 * sum(as_text(value) in use.values for value in record.values())
            >= max(len(record) - 2, 4)
            for use, record in shape.shown
        )
        return bool(fresh) and repeats

    def _looks_up(self, tool: str) -> bool:
        """A lookup and a create both take fields and give an id."""
        uses = self._evidence.accepted(tool)
        if not all(
            any(naming.is_code(v) and use.brings(v) for v in leaves(use.result)) for use in uses
        ):
            return False
        pairs = {(dump_json(use.args), dump_json(use.result)) for use in uses}
        is_steady = len(pairs) < len(uses) and distinct(use.result for use in uses) > len(pairs) / 2
        by_one_value = all(len(use.args) == 1 and not isinstance(use.result, dict) for use in uses)
        return is_steady or (by_one_value and not naming.is_prose(uses[0].result))


def _differs(before: Record, after: Record | None) -> bool | None:
    """None if they are not views of the same kind of record."""
    before, told = (
        {n: v for n, v in (one or {}).items() if type(v) is int or not is_acknowledgement(v)}
        for one in (before, after)
    )
    told = {name: value for name, value in told.items() if value is not True or name in before}
    shared = [name for name in told if name in before]
    if not shared or len(shared) < 0.7 * min(len(told), len(before)):
        return None
    if any(not same(before[n], told[n]) and not naming.is_time(told[n]) for n in shared):
        return True
    return False if len(shared) > 1 else None


def _is_news(leaf: Json, use: Use) -> bool:
    if leaf in (True, None, "") or is_acknowledgement(leaf) or naming.is_time(leaf):
        return type(leaf) is int and leaf == 1
    is_fresh_id = isinstance(leaf, str) and naming.is_code(leaf) and use.brings(leaf)
    return not is_fresh_id and as_text(leaf) not in use.values


def _without(leaf: Json, use: Use) -> Json:
    if not isinstance(leaf, str):
        return leaf
    for value in sorted(use.values, key=len, reverse=True):
        leaf = leaf.replace(value, "") if len(value) > 1 else leaf
    return " ".join(word for word in leaf.split() if not naming.is_code(word) or word.isdecimal())
