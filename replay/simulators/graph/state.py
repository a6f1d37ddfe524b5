"""The graph as it was at the start and as it is now, and the outcome that lies between the two.

A real read adds to both: what no write has touched was the same at the start.
"""

from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise

from afterrun.model.outcome import (
    Effect,
    Estimated,
    Outcome,
    Record,
    RecordId,
    RecordWrite,
    confirm_estimates,
    is_known,
    may_be_same,
    resolve_estimates,
)
from afterrun.model.values import Json, as_text, dump_json
from afterrun.replay.simulators.graph.calls import Shown
from afterrun.replay.simulators.graph.knowledge import Graph, keyed_edges
from afterrun.replay.simulators.graph.reads import Read, keeps_order
from afterrun.replay.simulators.graph.settings import EDGES, NODES


class State:
    """One graph over the course of a trial or a trace."""

    def __init__(self, graph: Graph) -> None:
        self.before, self.now, self.shape = graph, graph.copy(), graph.shape
        self._seed = {self.shape.table(kind): {**graph.rows(kind)} for kind in (NODES, EDGES)}
        self.touches: dict[RecordId, list[RecordWrite]] = {}
        self.doubted: set[RecordId] = set()
        self.unsure_edges: dict[RecordId, tuple[str, str]] = {}
        """The ends of the edges that a write may or may not have left."""
        self.unseen_edits: dict[tuple[str, str], list[tuple[bool, Json]]] = {}
        """The facts that were added or removed, by node and list, where the list was never seen."""
        self.new: dict[str, list[str]] = {NODES: [], EDGES: []}
        self.loose_edges: dict[str, Record] = {}
        """The edges that are only presumed to have been removed with their node."""
        self.is_blind = False
        """Whether a write may have changed unknown records, so that reads say less of the start."""
        self.hidden_by: str | None = None
        self.is_comparable = True
        self.calls: list[str] = []
        self.misses = 0
        """How often real calls disagreed with the graph or with their tools' settings."""
        self._seen: set[RecordId] = set()
        self._sequences: dict[str, list[list[str]]] = {NODES: [], EDGES: []}

    def lose_track(self, reason: str) -> None:
        """Note that anything may have changed."""
        self.hidden_by, self.is_comparable = self.hidden_by or reason, False
        self.now, self.is_blind = Graph(self.shape, self.now.tools), True
        self.unseen_edits, self.new = {}, {NODES: [], EDGES: []}

    def outcome(self) -> Outcome:
        effects, partial = {}, set()
        for found, touches in self.touches.items():
            before, after = self.before.get(found), self.now.get(found)
            if found[0] == NODES and before and not before.keys() >= {*self.shape.fields}:
                partial.add((self.shape.nodes, found[1]))
            elif after is not None and is_known(after):
                touches = [replace(touch, partly_known=False) for touch in touches]
            effect = Effect(
                before,
                self._in_steady_order(found, before or {}, after),
                tuple(touches),
                fresh_key=before is None and self._has_fresh_key(found[0], after),
                in_doubt=found in self.doubted,
                is_gone=after is None,
                is_partial=(self.shape.table(found[0]), found[1]) in partial,
            )
            if after is None and found[0] == EDGES and found[1] in self.loose_edges:
                effect = replace(
                    effect,
                    after={n: Estimated(v) for n, v in self.loose_edges[found[1]].items()},
                    in_doubt=True,
                    is_gone=False,
                    may_have_missed=f"no call or description shows whether {found[1]} is removed "
                    "with its node: set `edges` for the tool that removes it in evals/tools.yaml",
                )
            effects[self.shape.table(found[0]), found[1]] = effect
        nodes = self._seed[self.shape.nodes].items()
        partial |= {(self.shape.nodes, key) for key, node in nodes if not self.now.is_whole(node)}
        return Outcome(
            self._seed,
            effects,
            frozenset(partial),
            _hidden_by=self.hidden_by,
            _comparable=self.is_comparable,
            _calls=tuple(self.calls),
        )

    def _in_steady_order(self, found: RecordId, before: Record, after: Record | None) -> Json:
        """Put a node's old facts first and sort the new ones, since their order is chance."""
        if after is None or found[0] == EDGES:
            return after
        steady = dict(after)
        for name, facts in after.items():
            if isinstance(facts, list) and all(type(fact) in (str, int) for fact in facts):
                old = before.get(name)
                left, kept = Counter(facts), []
                for fact in old if isinstance(old, list) else []:
                    if type(fact) in (str, int) and left[fact]:
                        left[fact] -= 1
                        kept.append(fact)
                steady[name] = kept + sorted(left.elements(), key=dump_json)
        return steady

    def _has_fresh_key(self, kind: str, record: Record | None) -> bool:
        if record is None:
            return False
        nodes = [record] if kind == NODES else map(self.now.nodes.get, self.shape.ends(record))
        return any(node and isinstance(node[self.shape.key], Estimated) for node in nodes)

    # Learning from real calls

    def learn_existence(self, found: RecordId, exists: bool, like: Record) -> None:
        """Note whether a record was there before a write. `like` holds what identifies it."""
        for graph in (self.now,) if self._is_changed(found) else (self.now, self.before):
            if not exists:
                graph.remove(found, like)
            elif graph.get(found) is None:
                graph.put(found, like)

    def learn_new(self, shown: Shown) -> None:
        """Take from a write's real reply the values that the tool gave to the records it added."""
        records = {(NODES, self.shape.key_of(node)): node for node in shown.nodes}
        records |= {(EDGES, self.shape.edge_key(edge)): edge for edge in shown.edges}
        for found, real in records.items():
            if found[1] in self.new[found[0]] and (held := self.now.get(found)):
                unsure = {n: v for n, v in real.items() if isinstance(held.get(n), Estimated)}
                self.now.put(found, held | confirm_estimates(held, unsure))

    def learn_read(self, read: Read | None, shown: Shown) -> str | None:
        """Take in a real result. Return the record in which it contradicts what was known, if any.

        Without `read`, it is not known what the tool selects, so only the records count.
        """
        shape = self.shape
        records = {(NODES, shape.key_of(node)): node for node in shown.nodes}
        records |= {(EDGES, key): edge for key, edge in self._keyed(shown.edges).items()}
        surprises = [found for found, record in records.items() if self._is_news(found, record)]
        for found, record in records.items():
            self._learn_record(found, record)
        if read:
            surprises += self._learn_selection(read, records)
            self._learn_order(read, NODES, [[*map(shape.key_of, n)] for n in shown.node_lists])
            self._learn_order(read, EDGES, [[*keyed_edges(e, shape)] for e in shown.edge_lists])
        return f"{shape.table(surprises[0][0])}.{surprises[0][1]}" if surprises else None

    def _keyed(self, edges: list[Record]) -> dict[str, Record]:
        """Return edges by key. Of several alike, those that this run added came last."""
        alike: dict[str, list[str]] = {}
        keyed = keyed_edges(edges, self.shape)
        for key, edge in keyed.items():
            alike.setdefault(self.shape.edge_key(edge), []).append(key)
        for keys in (keys for keys in alike.values() if len(keys) > 1):
            by_age = sorted(keys, key=lambda key: key in self.new[EDGES])
            keyed |= dict(zip(by_age, [keyed[key] for key in keys], strict=True))
        return keyed

    def _is_changed(self, found: RecordId) -> bool:
        return found in self.touches or not self.is_comparable

    def _is_news(self, found: RecordId, real: Record) -> bool:
        """Return whether a real record contradicts the graph, and count each way that it does."""
        held, misses = self.now.get(found), 0
        if held is None:
            if found[0] == NODES:
                misses += self.now.lacks_node(found[1])
            else:
                misses += found in self.now.absent or self.now.knows_edges(*self.shape.ends(real))
        for name in real.keys() & (held or {}).keys():
            ours, theirs = (held or {})[name], real[name]
            if isinstance(ours, list) and isinstance(theirs, list):
                # Counting each fact lets the learner correct one tool at a time.
                counts = [Counter(map(as_text, resolve_estimates(one))) for one in (ours, theirs)]
                misses += ((counts[0] - counts[1]) + (counts[1] - counts[0])).total()
            elif isinstance(theirs, list) and (edits := self.unseen_edits.get((found[1], name))):
                last = {fact: is_added for is_added, fact in edits}
                misses += sum((fact in theirs) != is_added for fact, is_added in last.items())
            else:
                misses += not may_be_same(ours, theirs)
        self.misses += misses
        return bool(misses)

    def _learn_record(self, found: RecordId, real: Record) -> None:
        held, start = self.now.get(found), self.before.get(found)
        if not self._is_changed(found):
            # The first sight in this turn wins over what earlier turns left.
            is_first = found not in self._seen
            self.before.put(found, (start or {}) | real if is_first else real | (start or {}))
        elif start is not None and found in self.touches and found not in self.doubted:
            written = {name for touch in self.touches[found] for name in touch.fields}
            unwritten = {name: value for name, value in real.items() if name not in written}
            self.before.put(found, unwritten | self._undone(found[1], real) | start)
        elif found in self.doubted and start is None and held is not None:
            if all(may_be_same(held[name], real[name]) for name in real.keys() & held.keys()):
                self.doubted.discard(found)  # it holds just what the write gave, so it was new
                self.before.remove(found, real)
            else:
                self.is_blind = True
        for name in real:
            self.unseen_edits.pop((found[1], name), None)
        self._seen.add(found)
        self.now.put(found, (held or {}) | confirm_estimates(held or {}, real))

    def _undone(self, key: str, real: Record) -> Record:
        """Return the lists as they were before facts were added to them unseen."""
        lists = {}
        for name, facts in real.items():
            edits = self.unseen_edits.get((key, name))
            if edits and isinstance(facts, list) and all(is_added for is_added, _ in edits):
                added = list(dict.fromkeys(fact for _, fact in edits))
                if facts[-len(added) :] == added:
                    lists[name] = facts[: -len(added)]
        return lists

    def _learn_selection(self, read: Read, records: dict[RecordId, Record]) -> list[RecordId]:
        """Note what a read shows not to be there, and return the known records among that."""
        tool, now = read.tool, self.now
        nodes = {key for kind, key in records if kind == NODES}
        edges = {found for found in records if found[0] == EDGES}
        is_cut = read.limit is not None and len(nodes) >= read.limit
        verdicts: dict[RecordId, list[bool]] = {}
        if tool.gives_nodes:
            verdicts |= {(NODES, k): read.selects_node(k, node) for k, node in now.nodes.items()}
        if tool.gives_edges:
            verdicts |= {(EDGES, k): read.selects_edge(e, nodes) for k, e in now.edges.items()}
        extra = [found for found in records if not any(verdicts.get(found, [True]))]
        if tool.does == "read_neighbours" and not tool.gives_edges:
            # The edges that led to these nodes may be unknown.
            is_known_all = all(
                now.knows_edges(k, None) and now.knows_edges(None, k) for k in read.asked
            )
            extra = extra if is_known_all else []
        lacking = [
            f for f, says in verdicts.items() if all(says) and f not in records and not is_cut
        ]
        self.misses += len(extra) + len(lacking)
        is_direct = tool.does in ("read_all", "read_nodes")
        gone = [found for found in lacking if is_direct or found[0] == EDGES] if not extra else []
        for found in gone:
            if not self._is_changed(found) and found not in self._seen:
                self.before.remove(found)
            now.remove(found)
        if not (extra or is_cut or len(gone) < len(lacking)):
            for graph in (now,) if self.is_blind else (now, self.before):
                self._cover(graph, read, nodes, [v for f, v in verdicts.items() if f in edges])
        return gone

    def _cover(self, graph: Graph, read: Read, nodes: set[str], edges: list[list[bool]]) -> None:
        """Note which parts of the graph a read has shown in full.

        `edges` says of each edge that it showed which of the tool's behaviours would give it.
        """
        tool = read.tool
        if tool.does == "read_all":
            graph.all_nodes |= tool.gives_nodes
            graph.all_edges |= tool.gives_edges
            return
        if tool.does == "search" and tool.gives_nodes:
            graph.searches.append((read.name, read.query))
        for key in read.asked if tool.does == "read_nodes" and tool.gives_nodes else ():
            if key not in nodes and (graph is self.now or not self._is_changed((NODES, key))):
                graph.remove((NODES, key))
        if not tool.gives_edges or (tool.does == "search" and not tool.gives_nodes):
            return
        ways = {way for at, way in enumerate(tool.may("edges")) if all(e[at] for e in edges)}
        ways, anchors = ways or {*tool.may("edges")}, read.anchors("touching", nodes)
        if ways <= {"touching", "outgoing"}:
            graph.edges_from.update(anchors)
        if ways <= {"touching", "incoming"}:
            graph.edges_to.update(anchors)
        if group := frozenset(read.anchors("joining", nodes) if ways == {"joining"} else anchors):
            graph.edges_among.append(group)

    def _learn_order(self, read: Read, kind: str, lists: list[list[str]]) -> None:
        ways = read.tool.may("order" if kind == NODES else "edge_order")
        for keys in (keys for keys in lists if len(keys) > 1):
            records = {key: self.now.rows(kind)[key] for key in keys}
            self.misses += "any" not in ways and not any(
                self._fits_stored_order(kind, keys)
                if way == "stored"
                else read.arranged(way, kind, records) == keys
                for way in ways
            )
            if keeps_order(read.tool, kind):
                self._sequences[kind].append(keys)
                self._sort(kind)
        # A record that was removed before this read has no known place among those that it shows.
        old = {key for keys in lists for key in keys} - {*self.new[kind]}
        for key in (
            key for of, key in self.touches if of == kind and key in self.before.rows(kind)
        ):
            is_moved = key not in self.now.rows(kind) or key in self.new[kind]
            if is_moved and old and not any({key, *old} <= {*run} for run in self._sequences[kind]):
                self.before.unordered.add(kind)

    def _fits_stored_order(self, kind: str, keys: list[str]) -> bool:
        shown, new = set(keys), [key for key in self.new[kind] if (kind, key) not in self.doubted]
        last = [key for key in new if key in shown]
        return keys[len(keys) - len(last) :] == last and all(
            _among(keys, run, new) == _among(run, shown, new) for run in self._sequences[kind]
        )

    def _sort(self, kind: str) -> None:
        """Put the records in an order that agrees with every result so far."""
        for graph in (self.before, self.now):
            rows, new = graph.rows(kind), [] if graph is self.before else self.new[kind]
            unordered = new if graph is self.now else [k for k in self.new[kind] if k in rows]
            sorter = TopologicalSorter[str]({key: [] for key in rows if key not in new})
            for run in self._sequences[kind]:
                for earlier, later in pairwise(_among(run, rows, unordered)):
                    sorter.add(later, earlier)
            with suppress(CycleError):
                order = [*sorter.static_order(), *(key for key in new if key in rows)]
                rows.update({key: rows.pop(key) for key in order})


def _among(keys: list[str], wanted: Iterable[str], unwanted: Iterable[str]) -> list[str]:
    kept = {*wanted} - {*unwanted}
    return [key for key in keys if key in kept]
