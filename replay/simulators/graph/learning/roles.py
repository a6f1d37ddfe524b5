"""Lists what a tool may do to a graph, from the form of its arguments and results.

Names and descriptions only put the candidates in order. Replaying the calls then chooses.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

from afterrun.model import naming
from afterrun.model.outcome import Record
from afterrun.model.transcript import ToolDefinition
from afterrun.model.values import Json, as_text, leaves
from afterrun.replay.simulators.graph.calls import Shown
from afterrun.replay.simulators.graph.learning.shapes import Sample, end_named, speaks_of_graphs
from afterrun.replay.simulators.graph.settings import READS, Choice, GraphTool, Shape, Verb
from afterrun.replay.simulators.records.expressions import placeholder
from afterrun.replay.simulators.records.learning.evidence import commonest, unique
from afterrun.replay.simulators.records.learning.templates import new_id_formula, time_format

_REMOVING = naming.word_set("forget unlink disconnect detach retract untag unrelate discard del rm")
_ADDING = naming.word_set("link connect relate remember attach tag append upsert save put annotate")
_SEARCHING = naming.word_set("search find query q keyword keywords term text pattern phrase recall")
_AROUND = naming.word_set("neighbor neighbour neighborhood neighbourhood adjacent related around")
_WHOLE = naming.word_set("graph everything whole entire full")
_LIMITS = naming.word_set("limit max top k count size")
_KEEPS_EDGES = re.compile(
    r"\b(?:not|never|keeps?|kept|leaves?|left|remains?|fails?|unless)\b", re.I
)
_EDGES_GO = re.compile(
    r"\bcascad|\b(?:and|with|including|also)\b[^.]{0,40}"
    r"\b(?:edges|relations|relationships|links|connections)\b",
    re.IGNORECASE,
)
_EDGES_MAY_STAY = re.compile(
    r"\b(?:no|not|never|cannot|if|unless|first|before|(?:fail|keep|kept|leav|remain|stay)\w*)\b|n't",
    re.IGNORECASE,
)
_MAX_SCHEMA_DEPTH = 4


@dataclass
class Values:
    """The values that results showed in each field of the nodes and of the edges."""

    nodes: dict[str, list[Json]] = field(default_factory=lambda: defaultdict(list))
    edges: dict[str, list[Json]] = field(default_factory=lambda: defaultdict(list))
    keys: set[str] = field(default_factory=set)
    pairs: set[tuple[str, str]] = field(default_factory=set)

    @classmethod
    def of(cls, samples: list[Sample], shape: Shape) -> "Values":
        values = cls()
        for shown in (Shown.of(sample.result, shape) for sample in samples):
            for pool, records in ((values.nodes, shown.nodes), (values.edges, shown.edges)):
                for record in records:
                    for name, value in record.items():
                        pool[name].append(value)
            values.pairs.update(map(shape.ends, shown.edges))
            values.keys.update(map(shape.key_of, shown.nodes))
        values.keys.update(key for pair in values.pairs for key in pair)
        return values

    @cached_property
    def texts(self) -> set[str]:
        return {leaf for leaf in leaves([self.nodes, self.edges]) if isinstance(leaf, str)}


def intent_of(tool: str, description: str | None) -> str | None:
    """Return "read", "add", "update" or "remove", if a tool's name or description says so."""
    for name in (tool, "_".join((description or "").split()[:1])):
        for spelled in (name, name.removesuffix("s")):
            words = {*naming.words(spelled)}
            if naming.suggests_read(spelled) or words & {"open", "recall"}:
                return "read"
            if naming.suggests_delete(spelled) or words & _REMOVING:
                return "remove"
            if naming.suggests_create(spelled) or (words & _ADDING and "update" not in words):
                return "add"
            if naming.suggests_update(spelled):
                return "update"
    return None


def sample_of(tool: ToolDefinition) -> Sample | None:
    """Return arguments in the form of a tool's schema, with empty values."""
    schema = tool.parameters if isinstance(tool.parameters, dict) else {}

    def blank(part: Json, depth: int) -> Json:
        if not isinstance(part, dict) or depth > _MAX_SCHEMA_DEPTH:
            return None
        if isinstance(name := part.get("$ref"), str):
            defined = schema.get("$defs") or schema.get("definitions")
            named = defined.get(name.rpartition("/")[2]) if isinstance(defined, dict) else None
            return blank(named, depth + 1)
        if isinstance(branches := part.get("anyOf"), list) and branches:
            return blank(branches[0], depth + 1)
        if isinstance(properties := part.get("properties"), dict):
            return {name: blank(inner, depth + 1) for name, inner in properties.items()}
        if part.get("type") == "array":
            return [blank(part.get("items"), depth + 1)]
        kinds = {"string": "", "integer": 0, "number": 0.0, "boolean": False, "object": {}}
        return kinds.get(as_text(part.get("type")))

    arguments = blank(schema, 0)
    return Sample(tool.name, arguments, is_real=False) if isinstance(arguments, dict) else None


def says_edges_go(description: str) -> bool:
    """Return whether the description of a tool that removes nodes says that their edges go too."""
    return bool(_EDGES_GO.search(description)) and not _EDGES_MAY_STAY.search(description)


class Roles:
    """The candidates for one tool. `samples` are its accepted calls."""

    def __init__(
        self,
        name: str,
        samples: list[Sample],
        declared: ToolDefinition | None,
        shape: Shape,
        values: Values,
    ) -> None:
        self._name, self._shape, self._values = name, shape, values
        self.description = (declared and declared.description) or ""
        self.intent = intent_of(name, self.description)
        self._shown = [Shown.of(sample.result, shape) for sample in samples]
        self._samples = samples
        schema = declared.parameters if declared and isinstance(declared.parameters, dict) else {}
        required = schema.get("required")
        self._required = required if isinstance(required, list) else []
        blank = sample_of(declared) if declared else None
        given = [sample.arguments for sample in [*samples, *filter(None, [blank])]]
        self._each = next((n for one in given for n in one if self._holds_entries(n, one[n])), None)
        self._rows = [row for sample in samples for row in self._flattened(sample.arguments)]
        self._columns: dict[str, list[Json]] = defaultdict(list)
        for row in self._rows + (self._flattened(blank.arguments) if blank else []):
            for argument, value in row.items():
                self._columns[argument].append(value)

    @property
    def shows_records(self) -> bool:
        tables = {self._shape.nodes, self._shape.edges}
        return any(shown.nodes or shown.edges for shown in self._shown) or any(
            isinstance(sample.result, dict) and tables & sample.result.keys()
            for sample in self._samples
        )

    @property
    def is_about_the_graph(self) -> bool:
        """Whether the tool belongs with the graph, even if what it does is not known."""
        if self.shows_records or self._is_named_for_the_graph:
            return True
        keyed = [name for name in self._columns if self._share(name, self._values.keys) > 0.5]
        return any(
            _is_named(name, self._shape.key) or speaks_of_graphs(name) for name in keyed
        ) and (not naming.suggests_send(self._name))

    @property
    def _is_named_for_the_graph(self) -> bool:
        shape = self._shape
        lists = [name for name in shape.fields if self._is_list_field(name)]
        names = [self._name, self._each or ""]
        return speaks_of_graphs(*names) or any(
            naming.mentions(name, noun)
            for name in names
            for noun in (shape.nodes, shape.edges, *lists)
        )

    def candidates(self) -> list[GraphTool]:
        """Return what the tool may do, the likeliest first."""
        found = [one for one in [*self._reads(), *self._writes()] if one]
        if not self._samples:
            is_about = self._is_named_for_the_graph or speaks_of_graphs(self.description)
            return [one for one in found if is_about and self.is_hinted(one)]
        if self.intent == "read":
            return [one for one in found if one.does in READS]
        return sorted(found, key=lambda one: not self.is_hinted(one))

    def is_hinted(self, tool: GraphTool) -> bool:
        return self.intent == ("read" if tool.does in READS else tool.does.partition("_")[0])

    # Reads

    def _reads(self) -> Iterator[GraphTool | None]:
        if self._each or (self._samples and not self.shows_records):
            return
        if self.intent not in (None, "read"):
            return
        about, nouns = {*naming.subject(self._name)}, {*naming.tool_subject(self._name)}
        extras: Record = {"shows": self._shown_fields()}
        limits = [n for n in self._columns if _LIMITS & {*naming.words(n)} and self._is(n, int)]
        extras["limit"] = next((n for n in limits if "depth" not in naming.words(n)), None)
        if self._samples or (nouns & _WHOLE and nouns <= _WHOLE | {"knowledge"}):
            yield self._tool("read_all", {}, **extras)
        texts = sorted(
            (name for name in self._columns if self._is(name, str)),
            key=lambda name: _SEARCHING.isdisjoint(naming.words(name)),
        )
        search = None
        if texts:
            fields = [n for n in self._shape.fields if self._holds_text(n)]
            search = self._tool("search", {}, query=texts[0], may_search=fields, **extras)
        key = self._key_argument()
        is_search = not _SEARCHING.isdisjoint(naming.words(f"{self._name} {''.join(texts[:1])}"))
        is_key = key is not None and (_is_named(key, self._shape.key) or speaks_of_graphs(key))
        is_single = any(map(self._gives_one_node, self._samples))
        if not about & _AROUND and (is_search or (self._samples and not is_key and not is_single)):
            yield search
        if key and (self._samples or not is_search):
            takes = {self._shape.key: key}
            has_start = all(
                {*map(as_text, leaves(sample.arguments.get(key)))}
                & {*map(self._shape.key_of, shown.nodes)}
                for sample, shown in zip(self._samples, self._shown, strict=True)
                if shown.nodes
            )
            around = self._tool("read_neighbours", takes, with_start=has_start, **extras)
            if self._samples and (about & _AROUND or not has_start):
                yield around
            if self._samples or nouns <= {"node", "entity", *naming.subject(self._shape.nodes)}:
                yield self._tool("read_nodes", takes, **extras)
            yield around if self._samples else None
        yield search if self._samples else None

    def _gives_one_node(self, sample: Sample) -> bool:
        result = sample.result
        places = [result, *result.values()] if isinstance(result, dict) else []
        return any(isinstance(one, dict) and self._shape.key in one for one in places)

    def _shown_fields(self) -> list[str]:
        nodes = [node for shown in self._shown for node in shown.nodes]
        fields = list(dict.fromkeys(name for node in nodes for name in node))
        return [] if {*fields} >= {*self._shape.fields} else fields

    # Writes

    def _writes(self) -> Iterator[GraphTool | None]:
        shape = self._shape
        if ends := self._edge_arguments():
            takes = self._mapped(shape.edge_fields, self._values.edges, ends)
            if shape.type and shape.type not in takes:
                takes |= dict(zip([shape.type], self._free(takes, str), strict=False))
            if takes.keys() >= {*shape.identity}:
                sets = self._own_values(shape.edge_fields, self._values.edges, takes)
                # Edges with ids of their own can often join the same two nodes twice.
                has_ids = any(map(naming.is_id_name, sets))
                ways = ["repeat", "skip", "refuse"] if has_ids else None
                yield self._tool("add_edges", takes, sets=sets, if_exists=ways)
            yield self._tool("remove_edges", takes)
            return
        ids = [name for name in shape.edge_fields if name not in shape.identity]
        for name in filter(naming.is_id_name, ids):
            for argument in self._columns:
                is_named = naming.mentions(f"{self._name} {argument}", shape.edges)
                if (
                    is_named
                    or self._share(argument, {*map(as_text, self._values.edges[name])}) > 0.5
                ):
                    yield self._tool("remove_edges", {name: argument})
        key = self._key_argument()
        takes = self._mapped(shape.fields, self._values.nodes, {shape.key: key} if key else {})
        lists = [name for name in shape.fields if self._is_list_field(name)]
        if key and len(takes) == 1 and len(lists) == 1:
            takes |= dict(
                zip(lists, self._free(takes, list) or self._free(takes, str), strict=False)
            )
        others = [name for name in takes if name != shape.key]
        about = f"{self._name} {self._each or ''}"
        is_about_nodes = naming.mentions(about, shape.nodes) or "node" in naming.subject(about)
        is_about_facts = len(others) == 1 and others[0] in lists and key is not None
        if is_about_facts and (naming.mentions(about, others[0]) or not is_about_nodes):
            yield from (self._tool(verb, takes) for verb in ("add_facts", "remove_facts"))
        if others and (self._samples or is_about_nodes):
            sets = self._own_values(shape.fields, self._values.nodes, takes)
            is_whole = all(name in takes or name in sets for name in shape.fields)
            if is_about_nodes or is_whole or len(others) > 1:
                yield self._tool("add_nodes", takes, sets=sets)
            yield self._tool("update_nodes", takes) if key else None
        if is_about_facts:
            yield from (self._tool(verb, takes) for verb in ("add_facts", "remove_facts"))
        may_remove = self.intent == "remove" or not self.shows_records
        if key and not others and may_remove and (self._samples or is_about_nodes):
            edges: Choice = None
            if _KEEPS_EDGES.search(self.description):
                edges = ["remove", "keep", "refuse"]
            elif any(naming.mentions(self.description, noun) for noun in (shape.edges, "edge")):
                edges = "remove"
            yield self._tool("remove_nodes", takes, edges=edges)

    def _own_values(self, fields: list[str], pool: Record, takes: dict[str, str]) -> Record:
        """Return templates for the fields that the tool fills in when it adds a record."""
        sets: Record = {}
        for name in fields:
            values, is_given = pool[name], name in takes
            if not values or (
                is_given
                and all(takes[name] in row for row in self._rows or [{}])
                and not isinstance(values[0], list)
            ):
                continue
            if all(isinstance(value, list) for value in values):
                sets[name] = []
            elif all(naming.is_time(value) or naming.is_epoch(name, value) for value in values):
                sets[name] = placeholder(f"now({time_format(values[0])!r})")
            elif not is_given and (name == self._shape.key or naming.is_id_name(name)):
                formula = new_id_formula(values)
                sets |= {name: placeholder(formula)} if formula else {}
        return sets

    # Arguments

    def _holds_entries(self, name: str, value: Json) -> bool:
        entries = value if isinstance(value, list) else [value]
        is_field = name in self._shape.fields + self._shape.edge_fields
        is_entries = bool(entries) and all(isinstance(entry, dict) and entry for entry in entries)
        return is_entries and (isinstance(value, list) or not is_field)

    def _flattened(self, arguments: Record) -> list[Record]:
        entries = arguments.get(self._each, {}) if self._each else {}
        shared = {name: value for name, value in arguments.items() if name != self._each}
        return [
            {name: value for name, value in (shared | entry).items() if value is not None}
            for entry in (entries if isinstance(entries, list) else [entries])
            if isinstance(entry, dict)
        ]

    def _is(self, argument: str, kind: type) -> bool:
        return all(type(value) is kind for value in self._columns[argument])

    def _free(self, takes: dict[str, str], kind: type) -> list[str]:
        """Return the argument of a type that nothing takes yet, if there is just one."""
        free = [n for n in self._columns if n not in takes.values() and self._is(n, kind)]
        free = [name for name in free if len(free) == 1 or not naming.is_comment(name)]
        return free if len(free) == 1 else []

    def _share(self, argument: str, among: set[str]) -> float:
        """Return which share of an argument's recorded values are among these."""
        values = {as_text(leaf) for row in self._rows for leaf in leaves(row.get(argument, []))}
        return len(values & among) / (len(values) or 1)

    def _may_hold_keys(self, argument: str) -> bool:
        is_count = not _LIMITS.isdisjoint(naming.words(argument)) or "depth" in argument.lower()
        values = self._columns[argument]
        is_flat = not any(isinstance(value, dict) for value in values)
        return is_flat and not is_count and all(type(v) in (str, int) for v in leaves(values))

    def _key_argument(self) -> str | None:
        shape = self._shape
        usable = [name for name in self._columns if self._may_hold_keys(name)]

        def likelihood(name: str) -> float:
            is_other = any(naming.same_field(name, f) for f in shape.fields if f != shape.key)
            is_named = _is_named(name, shape.key) or naming.subject(name) in (
                naming.subject(shape.nodes),
                ["node"],
            )
            return -1 if is_other else is_named + self._share(name, self._values.keys)

        best = max(usable, key=likelihood, default=None)
        is_only = len(self._columns) == 1 and self.intent in ("read", "remove")
        return best if best and likelihood(best) >= (0 if is_only else 0.3) else None

    def _edge_arguments(self) -> dict[str, str]:
        """Return the arguments that hold the two ends of an edge, by the edge's fields."""
        shape = self._shape
        ends, usable = [shape.source, shape.target], [*filter(self._may_hold_keys, self._columns)]
        if {*ends} <= {*usable}:
            return {end: end for end in ends}
        named = [[name for name in usable if end_named(name) == at] for at in (0, 1)]
        keyed = [name for name in usable if self._share(name, self._values.keys) >= 0.5]
        pair = [names[0] for names in named] if all(len(n) == 1 for n in named) else keyed
        if len(pair) != 2 or (
            self._rows and {*pair}.isdisjoint(keyed) and not self._is_named_for_the_graph
        ):
            return {}
        seen = [tuple(as_text(row.get(name)) for name in pair) for row in self._rows]
        forward = sum(one in self._values.pairs for one in seen)
        if sum(one[::-1] in self._values.pairs for one in seen) > forward and pair is keyed:
            pair = pair[::-1]
        return dict(zip(ends, pair, strict=True))

    def _mapped(self, fields: list[str], pool: Record, takes: dict[str, str]) -> dict[str, str]:
        """Add to `takes` each argument that is named like a field, or holds that field's values."""
        takes = dict(takes)
        fields = [name for name in fields if name != self._shape.key or pool is self._values.edges]
        for test in (
            lambda argument, name: naming.same_field(argument, name),
            _is_named,
            lambda argument, name: (
                self._share(argument, {*map(as_text, leaves(pool[name]))}) >= 0.3
            ),
        ):
            for name in fields:
                for argument in self._columns:
                    is_free = name not in takes and argument not in takes.values()
                    if is_free and test(argument, name):
                        takes[name] = argument
        return takes

    def _is_list_field(self, name: str) -> bool:
        values = self._values.nodes[name]
        return bool(values) and all(isinstance(value, list) for value in values)

    def _holds_text(self, name: str) -> bool:
        values = self._values.nodes[name]
        texts = [leaf for leaf in leaves(values) if isinstance(leaf, str)]
        return self._is_list_field(name) or not all(map(naming.is_time, texts))

    def _tool(self, does: Verb, takes: dict[str, str], **more: Json) -> GraphTool | None:
        """Return the settings, or None if an argument is left over that may matter."""
        used = {*takes.values(), more.get("query"), more.get("limit")}
        ignores, only_with = [], {}
        for name in (name for name in self._columns if name not in used):
            values = [row.get(name) for row in self._rows]
            if (
                naming.is_comment(name)
                and does not in READS
                and name.lower() not in ("note", "notes")
            ):
                ignores.append(name)
            elif not values and name in self._required:
                return None
            elif values and (usual := commonest(values)) is not None:
                is_word = isinstance(usual, str) and usual.isidentifier() and usual.islower()
                is_setting = type(usual) in (bool, int) or (
                    is_word and usual not in self._values.texts
                )
                if not is_setting or len(unique(values)) > 3 or naming.is_id_name(name):
                    return None
                only_with[name] = [usual]
        return GraphTool(
            does=does, each=self._each, takes=takes, ignores=ignores, only_with=only_with, **more
        )


def _is_named(argument: str, field: str) -> bool:
    """Return whether an argument's name ends in a field's, as `entityNames` does in `name`."""
    own, wanted = ([w.removesuffix("s") for w in naming.words(n)] for n in (argument, field))
    return bool(wanted) and own[-len(wanted) :] == wanted
