"""Real graph backends with different names, shapes and behaviours, and random agents for them."""

import json
from collections import Counter
from copy import deepcopy
from random import Random

from afterrun import CallContext
from afterrun.model.transcript import ToolCall
from afterrun.replay.environment.environment import Environment
from afterrun.replay.simulators.assignment import learn_rules
from afterrun.replay.simulators.records.learning.evidence import Conversation
from afterrun.replay.simulators.records.recordings import Recording
from afterrun.replay.simulators.records.rules import Rules
from afterrun.replay.simulators.records.simulator import fidelity
from afterrun.replay.simulators.registry import make_simulators

PEOPLE = "Ana Berg,Bo Costa,Cem Diaz,Dara Endo,Eli Frey,Fay Gill,Gus Haas,Ivo Juhl".split(",")
FACTS = [f"Lives in {city}" for city in "Porto Oslo Lyon Graz".split()] + [
    f"Likes {thing}" for thing in "tea chess jazz".split()
]
KINDS, LINKS = ("person", "robot"), ("knows", "manages")


class Refused(Exception):
    pass


class Backend:
    """A graph in memory. A subclass has the tools, and `spell` turns an intent into a call."""

    def __init__(self, nodes, edges):
        self.nodes, self.edges = deepcopy(nodes), list(edges)

    def call(self, name, arguments):
        held = deepcopy((self.nodes, self.edges))
        try:
            result = getattr(self, name)(**deepcopy(arguments))
        except Refused as refusal:
            self.nodes, self.edges = held
            return self.refusal(name, arguments, str(refusal))
        return ToolCall(name, arguments, deepcopy(result), answered=True)

    def refusal(self, name, arguments, words):
        return ToolCall(name, arguments, error=words, answered=True)

    def state(self):
        nodes = {key: (kind, sorted(facts)) for key, (kind, facts) in self.nodes.items()}
        return nodes, sorted(self.edges)

    def found(self, text):
        return [
            key
            for key, (kind, facts) in self.nodes.items()
            if any(text.lower() in part.lower() for part in (key, kind, *facts))
        ]


class Memory(Backend):
    """Behaves like the reference MCP memory server."""

    def spell(self, intent, key=None, other=None):
        edge = {"from": key, "to": other and other[0], "relationType": other and other[-1]}
        return {
            "all": ("read_graph", {}),
            "open": ("open_nodes", {"names": [key]}),
            "search": ("search_nodes", {"query": key}),
            "create": (
                "create_entities",
                {"entities": [{"name": key, "entityType": "person", "observations": [other]}]},
            ),
            "delete": ("delete_entities", {"entityNames": [key]}),
            "link": ("create_relations", {"relations": [edge]}),
            "unlink": ("delete_relations", {"relations": [edge]}),
            "note": (
                "add_observations",
                {"observations": [{"entityName": key, "contents": [other]}]},
            ),
            "forget": (
                "delete_observations",
                {"deletions": [{"entityName": key, "observations": [other]}]},
            ),
        }[intent]

    def gives(self, edge, keys):
        return edge[0] in keys or edge[1] in keys

    def part(self, keys, edges=None):
        edges = [e for e in self.edges if self.gives(e, keys)] if edges is None else edges
        return {
            "entities": [
                {"name": key, "entityType": kind, "observations": facts}
                for key, (kind, facts) in self.nodes.items()
                if key in keys
            ],
            "relations": [{"from": a, "to": b, "relationType": kind} for a, b, kind in edges],
        }

    def read_graph(self):
        return self.part(self.nodes, self.edges)

    def open_nodes(self, names):
        return self.part(self.nodes.keys() & names)

    def search_nodes(self, query):
        return self.part(self.found(query))

    def create_entities(self, entities):
        new = [one for one in entities if one["name"] not in self.nodes]
        self.nodes |= {one["name"]: (one["entityType"], one["observations"]) for one in new}
        return new

    def create_relations(self, relations):
        new = [one for one in relations if tuple(one.values()) not in self.edges]
        self.edges += [tuple(one.values()) for one in new]
        return new

    def add_observations(self, observations):
        results = []
        for name, contents in (one.values() for one in observations):
            if name not in self.nodes:
                raise Refused(f"Entity with name {name} not found")
            new = [fact for fact in contents if fact not in self.nodes[name][1]]
            self.nodes[name][1].extend(new)
            results.append({"entityName": name, "addedObservations": new})
        return results

    def delete_entities(self, entityNames):
        self.nodes = {key: node for key, node in self.nodes.items() if key not in entityNames}
        self.edges = [edge for edge in self.edges if not {*edge[:2]} & {*entityNames}]
        return "Entities deleted successfully"

    def delete_observations(self, deletions):
        for name, facts in (one.values() for one in deletions):
            if name in self.nodes:
                self.nodes[name][1][:] = [f for f in self.nodes[name][1] if f not in facts]
        return "Observations deleted successfully"

    def delete_relations(self, relations):
        gone = [tuple(one.values()) for one in relations]
        self.edges = [edge for edge in self.edges if edge not in gone]
        return "Relations deleted successfully"


class OldMemory(Memory):
    """Gives only the edges between the nodes that it gives, and leaves a deleted node's edges."""

    def gives(self, edge, keys):
        return edge[0] in keys and edge[1] in keys

    def delete_entities(self, entityNames):
        self.nodes = {key: node for key, node in self.nodes.items() if key not in entityNames}
        return {"success": True, "message": "Entities deleted"}


class Opaque(Memory):
    """The memory server with names that say nothing."""

    NAMES = (
        "read_graph open_nodes search_nodes create_entities delete_entities create_relations "
        "delete_relations add_observations delete_observations entities relations name entityType "
        "observations from to relationType names query entityNames entityName contents deletions "
        "addedObservations"
    ).split()
    HIDDEN = {name: f"z{chr(97 + at)}" for at, name in enumerate(NAMES)}
    REAL = {hidden: name for name, hidden in HIDDEN.items()}

    def spell(self, *intent):
        name, arguments = super().spell(*intent)
        return self.HIDDEN[name], renamed(arguments, self.HIDDEN)

    def call(self, name, arguments):
        real = super().call(self.REAL[name], renamed(arguments, self.REAL))
        return ToolCall(name, arguments, renamed(real.result, self.HIDDEN), real.error, True)


def renamed(value, names):
    if isinstance(value, dict):
        return {names.get(key, key): renamed(item, names) for key, item in value.items()}
    return [renamed(item, names) for item in value] if isinstance(value, list) else value


class Strict(Backend):
    """Takes one thing a call, refuses duplicates and unknown ids, and sorts what it gives."""

    def spell(self, intent, key=None, other=None):
        edge = {"source_id": key, "target_id": other and other[0], "label": other and other[-1]}
        return {
            "all": ("export_graph", {}),
            "open": ("get_node", {"node_id": key}),
            "search": ("find_nodes", {"text": key, "limit": 20}),
            "create": ("add_node", {"id": key, "kind": "person", "tags": [other]}),
            "delete": ("remove_node", {"node_id": key}),
            "link": ("add_edge", edge),
            "unlink": ("remove_edge", edge),
            "note": ("tag_node", {"node_id": key, "tag": other}),
            "forget": ("untag_node", {"node_id": key, "tag": other}),
        }[intent]

    def refusal(self, name, arguments, words):
        return ToolCall(name, arguments, {"ok": False, "error": words}, answered=True)

    def node(self, key):
        if key not in self.nodes:
            raise Refused(f"node '{key}' does not exist")
        return {"id": key, "kind": self.nodes[key][0], "tags": self.nodes[key][1]}

    def links(self, wanted=lambda edge: True):
        edges = filter(wanted, sorted(self.edges))
        return [{"source": a, "target": b, "label": kind} for a, b, kind in edges]

    def export_graph(self):
        nodes = [*map(self.node, sorted(self.nodes))]
        return {"nodes": nodes, "edges": self.links(), "node_count": len(nodes)}

    def get_node(self, node_id):
        return {
            "node": self.node(node_id),
            "outgoing": self.links(lambda edge: edge[0] == node_id),
            "incoming": self.links(lambda edge: edge[1] == node_id),
        }

    def find_nodes(self, text, limit):
        found = [key for key in sorted(self.nodes) if text.lower() in key.lower()][:limit]
        return {"query": text, "matches": [*map(self.node, found)], "count": len(found)}

    def add_node(self, id, kind, tags):
        if id in self.nodes:
            raise Refused(f"node '{id}' already exists")
        self.nodes[id] = (kind, tags)
        return {"ok": True, "node": self.node(id)}

    def remove_node(self, node_id):
        self.node(node_id)
        count = len(self.edges)
        del self.nodes[node_id]
        self.edges = [edge for edge in self.edges if node_id not in edge[:2]]
        return f"Removed node {node_id} and {count - len(self.edges)} edge(s)."

    def add_edge(self, source_id, target_id, label):
        self.node(source_id), self.node(target_id)
        if (source_id, target_id, label) in self.edges:
            raise Refused(f"edge {source_id} -> {target_id} already exists")
        self.edges.append((source_id, target_id, label))
        return f"Added edge {source_id} -[{label}]-> {target_id}"

    def remove_edge(self, source_id, target_id, label):
        if (source_id, target_id, label) not in self.edges:
            raise Refused("no such edge")
        self.edges.remove((source_id, target_id, label))
        return {"ok": True}

    def tag_node(self, node_id, tag):
        tags = self.node(node_id)["tags"]
        tags.extend([tag] * (tag not in tags))
        return {"ok": True, "tags": tags}

    def untag_node(self, node_id, tag):
        tags = self.node(node_id)["tags"]
        tags[:] = [one for one in tags if one != tag]
        return {"ok": True, "tags": tags}


class Upserting(Backend):
    """Overwrites nodes, repeats facts, keeps a node that has edges, and answers in JSON text."""

    def spell(self, intent, key=None, other=None):
        edge = {"subject": key, "predicate": other and other[-1], "object": other and other[0]}
        return {
            "all": ("kg_dump", {}),
            "open": ("kg_neighbors", {"concept": key, "depth": 1}),
            "search": ("kg_recall", {"q": key}),
            "create": (
                "kg_upsert",
                {"items": [{"title": key, "class": "person", "notes": [other]}]},
            ),
            "delete": ("kg_drop", {"titles": [key]}),
            "link": ("kg_connect", {"triples": [edge]}),
            "unlink": ("kg_disconnect", {"triples": [edge]}),
            "note": ("kg_add_notes", {"title": key, "notes": [other]}),
            "forget": ("kg_remove_notes", {"title": key, "notes": [other]}),
        }[intent]

    def part(self, keys, edges):
        concepts = [
            {"title": key, "class": kind, "notes": facts}
            for key, (kind, facts) in self.nodes.items()
            if key in keys
        ]
        triples = [{"subject": a, "predicate": kind, "object": b} for a, b, kind in edges]
        return {"data": {"concepts": concepts, "triples": triples}, "status": "ok"}

    def kg_dump(self):
        return self.part(self.nodes, self.edges)

    def kg_neighbors(self, concept, depth):
        edges = [edge for edge in self.edges if concept in edge[:2]]
        return self.part({concept, *(end for edge in edges for end in edge[:2])}, edges)

    def kg_recall(self, q):
        keys = {key for word in q.split() for key in self.found(word)}
        return self.part(keys, [edge for edge in self.edges if edge[0] in keys])

    def kg_upsert(self, items):
        self.nodes |= {one["title"]: (one["class"], one["notes"]) for one in items}
        return {"status": "ok", "upserted": len(items)}

    def kg_drop(self, titles):
        if any({*edge[:2]} & {*titles} for edge in self.edges):
            raise Refused("Cannot drop a concept that still has triples")
        count = sum(self.nodes.pop(title, None) is not None for title in titles)
        return {"status": "ok", "dropped": count}

    def kg_connect(self, triples):
        edges = [(one["subject"], one["object"], one["predicate"]) for one in triples]
        new = [e for e in edges if e not in self.edges and {*e[:2]} <= self.nodes.keys()]
        self.edges += new
        return {"status": "ok", "created": len(new)}

    def kg_disconnect(self, triples):
        gone = [(one["subject"], one["object"], one["predicate"]) for one in triples]
        count = len(self.edges)
        self.edges = [edge for edge in self.edges if edge not in gone]
        return {"status": "ok", "deleted": count - len(self.edges)}

    def kg_add_notes(self, title, notes):
        if title not in self.nodes:
            raise Refused(f"Unknown concept: {title} was not found")
        self.nodes[title][1].extend(notes)
        return f"Saved {len(notes)} note(s) on {title}"

    def kg_remove_notes(self, title, notes):
        if title not in self.nodes:
            raise Refused(f"Unknown concept: {title} was not found")
        self.nodes[title][1][:] = [one for one in self.nodes[title][1] if one not in notes]
        return "Done"


class Wrapped(Memory):
    """Returns JSON as text under `result`, as FastMCP does for a function that returns a string."""

    def call(self, name, arguments):
        real = super().call(name, arguments)
        if real.error is None:
            text = (
                real.result if isinstance(real.result, str) else json.dumps(real.result, indent=2)
            )
            real.result = {"result": text}
        return real


class Numbered(Backend):
    """Gives numbers and times to nodes and edges, and lists only names in a search."""

    def __init__(self, nodes, edges):
        self.nodes = {PEOPLE.index(key) + 1: (key, [*node[1]]) for key, node in nodes.items()}
        self.edges = [
            (PEOPLE.index(a) + 1, PEOPLE.index(b) + 1, kind, f"e{at}")
            for at, (a, b, kind) in enumerate(edges)
        ]
        self.changed, self.last = {}, 100

    def state(self):
        nodes = [
            (key * (key < 100), name, sorted(notes)) for key, (name, notes) in self.nodes.items()
        ]
        return sorted(nodes), sorted(edge[:3] for edge in self.edges)

    def spell(self, intent, key=None, other=None):
        number = PEOPLE.index(key) + 1 if key in PEOPLE else None
        if intent in ("link", "unlink"):
            edge = {"src": number, "dst": PEOPLE.index(other[0]) + 1, "rel": other[1]}
            return {"link": "createEdge", "unlink": "deleteEdge"}[intent], edge
        return {
            "all": ("getGraph", {}),
            "open": ("getNode", {"id": number}),
            "search": ("searchNodes", {"query": key}),
            "create": ("createNode", {"name": key, "notes": [other]}),
            "delete": ("deleteNode", {"id": number}),
            "note": ("updateNode", {"id": number, "name": other}),
            "forget": ("removeNote", {"id": number, "note": other}),
        }[intent]

    def node(self, key):
        if key not in self.nodes:
            raise Refused(f"404: node {key} not found")
        name, notes = self.nodes[key]
        time = self.changed.get(key, "2026-01-01T10:00:00Z")
        return {"id": key, "name": name, "notes": notes, "updatedAt": time}

    def edge(self, edge):
        return dict(zip(("src", "dst", "rel", "id"), edge, strict=True))

    def touched(self, key):
        self.changed[key] = f"2026-02-01T10:{len(self.changed) + self.last % 30:02}:00Z"
        return self.node(key)

    def getGraph(self):
        return {"nodes": [*map(self.node, self.nodes)], "links": [*map(self.edge, self.edges)]}

    def getNode(self, id):
        return self.node(id) | {"links": [self.edge(e) for e in self.edges if id in e[:2]]}

    def searchNodes(self, query):
        names = ((key, name) for key, (name, _) in self.nodes.items())
        return [{"id": key, "name": name} for key, name in names if query.lower() in name.lower()]

    def createNode(self, name, notes):
        self.last += 1
        self.nodes[self.last] = (name, notes)
        return {"id": self.last, "message": "Node created"}

    def updateNode(self, id, name):
        self.nodes[id] = (name, self.node(id)["notes"])
        return self.touched(id)

    def removeNote(self, id, note):
        notes = self.node(id)["notes"]
        if note not in notes:
            raise Refused("404: note not found")
        notes.remove(note)
        return self.touched(id)

    def deleteNode(self, id):
        self.node(id)
        del self.nodes[id]
        self.edges = [edge for edge in self.edges if id not in edge[:2]]
        return {"deleted": True}

    def createEdge(self, src, dst, rel):
        self.node(src), self.node(dst)
        self.last += 1
        self.edges.append((src, dst, rel, f"e{self.last}"))
        return self.edge(self.edges[-1])

    def deleteEdge(self, src, dst, rel):
        count = len(self.edges)
        self.edges = [edge for edge in self.edges if edge[:3] != (src, dst, rel)]
        return {"deleted": count - len(self.edges)}


BACKENDS = (Memory, OldMemory, Opaque, Strict, Upserting, Wrapped, Numbered)


def random_graph(chance):
    names = chance.sample(PEOPLE, 5)
    nodes = {name: (chance.choice(KINDS), chance.sample(FACTS, 2)) for name in names}
    edges = [(*chance.sample(names, 2), chance.choice(LINKS)) for _ in range(4)]
    return nodes, list(dict.fromkeys(edges))


def random_write(chance, nodes, edges, about):
    """Return a write that is mostly sensible, and sometimes about something that is not there."""
    key = about if chance.random() < 0.8 else chance.choice(PEOPLE)
    intent = chance.choice("create delete link unlink note note forget forget".split())
    own = [edge for edge in edges if key in edge[:2]]
    if intent == "create":
        return intent, chance.choice(PEOPLE), chance.choice(FACTS)
    if intent == "unlink" and own and chance.random() < 0.8:
        edge = chance.choice(own)
        return intent, edge[0], edge[1:]
    if intent in ("link", "unlink"):
        return intent, key, (chance.choice([p for p in PEOPLE if p != key]), chance.choice(LINKS))
    is_held = intent == "forget" and key in nodes and chance.random() < 0.8
    return intent, key, chance.choice(nodes[key][1] if is_held else FACTS)


def random_read(chance, about):
    query = chance.choice(
        [about, about, about.split()[0].lower(), chance.choice(FACTS).split()[-1]]
    )
    return chance.choice([("all",), ("open", about), ("search", query), ("search", about)])


def random_task(kind, seed):
    """Return a function that makes the backend afresh, and the calls of four agents."""
    chance = Random(seed)
    nodes, edges = random_graph(chance)
    about = chance.choice(list(nodes))
    wanted = [random_write(chance, nodes, edges, about) for _ in range(2)]
    other = random_write(chance, nodes, edges, about)
    agents = [
        [random_read(chance, about), *writes, random_read(chance, about)]
        for writes in ([wanted[0], other], wanted, wanted[::-1], [*wanted, other])
    ]
    spell = kind(nodes, edges).spell
    return (lambda: kind(nodes, edges)), [[spell(*one) for one in agent] for agent in agents]


def played(backend, calls):
    return [backend.call(*call) for call in calls]


def learned(runs, tools=()):
    conversations = [Conversation(list(calls), tools=list(tools)) for calls in runs]
    return learn_rules(conversations, Rules())


def environment(rules, calls, history=()):
    """Return the environment of a task that was promoted from these calls."""
    made = Environment(make_simulators(rules, [], [[Recording(call) for call in calls]]))
    made.start(made.recover_seeds(list(history), calls, CallContext()), CallContext())
    return made


def score(kind, seeds):
    """Learn from each task's first agent, and count how all answers and verdicts fare."""
    tasks = [random_task(kind, seed) for seed in seeds]
    stored = [played(fresh(), agents[0]) for fresh, agents in tasks]
    rules, counts, wrong = learned(stored), Counter(), []
    for (fresh, agents), recorded in zip(tasks, stored, strict=True):
        ends = []
        for agent in agents:
            backend, simulated = fresh(), environment(rules, recorded)
            for real in played(backend, agent):
                answer = simulated.call(real.name, real.arguments)
                counts[fidelity(answer, real)] += 1
                wrong += [(real, answer)] * (fidelity(answer, real) == "wrong")
            ends.append((backend.state(), simulated.outcome, agent))
        for state, outcome, agent in [ends[0], *ends[2:]]:
            verdict = outcome.same_as(ends[1][1])
            is_right = verdict == (state == ends[1][0])
            counts["undecided" if verdict is None else "agrees" if is_right else "disagrees"] += 1
            wrong += [(verdict, recorded, agent, ends[1][2])] * (
                verdict is not None and not is_right
            )
    return rules, counts, wrong
