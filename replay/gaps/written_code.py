"""Checks the code of a simulator that a model wrote, and adds it to evals/tools.py.

The model has read untrusted traces, and evals/tools.py later runs outside the sandbox. So the code
may only compute: it can name nothing that reaches files, the network or Python's own internals.
"""

import ast
import builtins
import re
import symtable
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

from afterrun.errors import AfterrunError
from afterrun.model.naming import word_set
from afterrun.replay.promote.anonymise.anonymiser import holds_personal_data

MAX_CHARACTERS = 50_000
IMPORTS = {
    "afterrun": "Answer ToolError TrackedTables Unknown",
    "collections": "Counter OrderedDict defaultdict deque",
    "copy": "deepcopy",
    "datetime": "UTC date datetime timedelta timezone",
    "decimal": "Decimal ROUND_HALF_UP",
    "itertools": "accumulate chain combinations groupby islice pairwise product",
    "json": "JSONDecodeError dumps loads",
    "math": "ceil floor inf isclose log pi pow sqrt",
    "re": "DOTALL I IGNORECASE M MULTILINE S compile escape findall finditer fullmatch match "
    "search split sub",
    "typing": "Any",
}
"""The modules that the code may import, each with the names that it may use."""

_BUILTINS = word_set(
    "abs all any bin bool chr classmethod dict divmod enumerate filter float format frozenset hex "
    "int isinstance iter len list map max min next ord pow property range repr reversed round set "
    "sorted staticmethod str sum tuple zip ArithmeticError AttributeError Exception IndexError "
    "KeyError LookupError OverflowError RuntimeError StopIteration TypeError ValueError "
    "ZeroDivisionError"
)
# Frames and code objects lead to every module, and the clock differs from one trial to the next.
_FORBIDDEN_ATTRIBUTE = re.compile(r"(gi|cr|ag|tb|f|co)_\w+|__.*|mro|obj|now|utcnow|today")
_REGISTRY = "SIMULATORS"
_MAX_FAULTS = 10


@dataclass(frozen=True)
class WrittenSimulator:
    """Code that defines one simulator class, with the tools that the class claims."""

    source: str
    class_name: str
    tools: frozenset[str]

    @classmethod
    def read(cls, source: str, beside: str = "") -> "WrittenSimulator":
        """Check code that is to follow the code `beside`, or raise AfterrunError with its fault."""
        if len(source) > MAX_CHARACTERS:
            raise AfterrunError(f"the code has over {MAX_CHARACTERS:,} characters. Shorten it.")
        # This line is valid only at the top of a file, and the code may follow other code.
        source = re.sub(r"(?m)^from __future__ import annotations$", "", source)
        try:
            tree, table = ast.parse(source), symtable.symtable(source, "tools.py", "exec")
        except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
            raise AfterrunError(f"the code is not valid Python: {error}. Correct it.") from None
        if faults := dict.fromkeys(islice(_faults(tree, table, beside), _MAX_FAULTS)):
            raise AfterrunError("\n".join(faults))
        claims = [
            (node.name, tools)
            for node in tree.body
            if isinstance(node, ast.ClassDef) and (tools := _claimed_tools(node))
        ]
        if len(claims) != 1:
            raise AfterrunError('write exactly one class that has a line like tools = {"NAME"}.')
        return cls(source.strip() + "\n", *claims[0])

    @property
    def name(self) -> str:
        """The simulator's name, under which tasks hold its seed."""
        return re.sub(r"(?<=[a-z\d])(?=[A-Z])", "_", self.class_name).lower()

    def added_to(self, existing: str) -> str:
        """Return the text of evals/tools.py with this simulator at its end."""
        entry = f'{{"{self.name}": {self.class_name}}}'
        has_registry = _REGISTRY in _bound_names(existing)
        registry = f"{_REGISTRY} {'|=' if has_registry else '='} {entry}"
        note = "# A model wrote the simulator below, and it was tested against recorded calls."
        parts = [existing.rstrip(), f"{note}\n{self.source.rstrip()}", registry]
        return "\n\n\n".join(filter(None, parts)) + "\n"


def _claimed_tools(node: ast.ClassDef) -> frozenset[str]:
    for line in node.body:
        if isinstance(line, ast.Assign | ast.AnnAssign) and re.match(r"tools\b", ast.unparse(line)):
            texts = (part.value for part in ast.walk(line) if isinstance(part, ast.Constant))
            return frozenset(text for text in texts if isinstance(text, str))
    return frozenset()


def _bound_names(source: str) -> set[str]:
    try:
        symbols = symtable.symtable(source, "tools.py", "exec").get_symbols()
    except (SyntaxError, ValueError) as error:
        raise AfterrunError(f"evals/tools.py does not load: {error}. Fix that first.") from None
    return {one.get_name() for one in symbols if one.is_assigned() or one.is_imported()}


def _faults(tree: ast.Module, table: symtable.SymbolTable, beside: str) -> Iterator[str]:
    """Yield each way in which the code may do more than compute."""
    module_parts = set()
    for node in ast.walk(tree):  # It yields a node before those inside it.
        place = f"line {getattr(node, 'lineno', 1)}"
        if isinstance(node, ast.Import | ast.ImportFrom):
            yield from (f"{place}: {fault}" for fault in _import_faults(node))
        elif isinstance(node, ast.Attribute):
            owner = node.value.id if isinstance(node.value, ast.Name) else ""
            if owner in IMPORTS:
                module_parts.add(node.value)
            if not _is_allowed_attribute(owner, node):
                yield f"{place}: `{ast.unparse(node)[:80]}` is not allowed. Do without it."
        elif isinstance(node, ast.Name) and node.id in IMPORTS and node not in module_parts:
            yield f"{place}: write `{node.id}` only as in `{node.id}.NAME`."
        elif isinstance(node, ast.ClassDef) and (node.keywords or node.bases):
            yield f"{place}: write the class {node.name} with no base class."
        elif isinstance(node, ast.MatchClass | ast.Global | ast.AsyncFunctionDef):
            yield f"{place}: class patterns, `global` and `async` are not allowed. Do without them."
        elif isinstance(node, ast.Constant) and holds_personal_data({"text": str(node.value)}):
            yield f"{place}: the code holds a customer's value. Take it from the calls instead."
    yield from _name_faults(table, beside)


def _import_faults(node: ast.Import | ast.ImportFrom) -> Iterator[str]:
    is_relative = isinstance(node, ast.ImportFrom) and node.level > 0
    for alias in node.names:
        module = node.module if isinstance(node, ast.ImportFrom) else alias.name
        if module not in IMPORTS or alias.asname or is_relative:
            yield f"import only from {', '.join(IMPORTS)}, and without `as`."
        elif isinstance(node, ast.ImportFrom) and alias.name not in IMPORTS[module].split():
            yield f"of {module}, use only {IMPORTS[module].replace(' ', ', ')}."


def _is_allowed_attribute(owner: str, node: ast.Attribute) -> bool:
    if owner in IMPORTS:
        return node.attr in IMPORTS[owner].split() and isinstance(node.ctx, ast.Load)
    if (owner, node.attr) == ("context", "now"):
        return True
    if _FORBIDDEN_ATTRIBUTE.fullmatch(node.attr):
        return False
    # Setting an attribute of anything else could change Afterrun's own classes.
    return owner == "self" or (isinstance(node.ctx, ast.Load) and not node.attr.startswith("_"))


def _name_faults(table: symtable.SymbolTable, beside: str) -> Iterator[str]:
    own = {s.get_name(): s for s in table.get_symbols() if s.is_assigned() or s.is_imported()}
    taken = _bound_names(beside) | {_REGISTRY, "Backend"} | vars(builtins).keys()
    for name, symbol in own.items():
        if name in taken and not (symbol.is_imported() and not symbol.is_assigned()):
            yield f"the name {name} is taken in evals/tools.py. Choose another."
    scopes = [table]
    for scope in scopes:
        scopes += scope.get_children()
        for symbol in scope.get_symbols():
            name = symbol.get_name()
            if name.startswith("__") and name != "__init__":
                yield f"`{name}` is not allowed. Do without it."
            # In a class's body, a name that is assigned later is first looked up outside.
            is_outer = symbol.is_global() or (scope.get_type() == "class" and name in taken)
            if is_outer and symbol.is_referenced() and name not in own and name not in _BUILTINS:
                yield f"`{name}` is not defined, or not allowed. Do without it."
