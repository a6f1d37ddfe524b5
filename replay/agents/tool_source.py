"""Reads from a project's source whether a tool sets the run's context.

This serves tools that have no mark, in Python, JavaScript and TypeScript. Nothing is imported.
"""

import ast
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from afterrun.sdk.assignments import Definition, assigned_parts, root_of

_SUFFIXES = (".py", ".js", ".mjs", ".cjs", ".ts", ".mts", ".cts", ".tsx")
_OTHER_SUFFIXES = ("", ".go", ".rs", ".java", ".kt", ".cs", ".rb", ".php", ".ex", ".sh")
_NOT_THE_AGENTS = ("node_modules", "site-packages", "__pycache__", "evals", "tests", "test")
_MOST_FILES = 5000
_LARGEST_FILE = 500_000

_MARK = re.compile(r"afterrun(_sdk)?(\.tool\b| import .*\btool\b| as )")
_TRIAL_CLIENT = re.compile(r"AFTERRUN_TRIAL_URL|afterrun[-_]sdk|(import|from) afterrun\b")
_CONTEXT_TYPE = re.compile(r"Context|ToolRuntime|RunnableConfig|Injected")
_HARMLESS_CALLS = {
    *("str", "int", "float", "bool", "len", "round", "min", "max", "print", "json.dumps"),
    *("Command", "ToolMessage", "ValueError", "ModelRetry", "random.randint", "random.choice"),
}
_TEXT_METHODS = {"strip", "upper", "lower", "title", "format", "join", "split", "replace"}
_PLAIN_NODES = (
    *(ast.Assign, ast.AugAssign, ast.AnnAssign, ast.Assert, ast.If, ast.Return, ast.Raise),
    *(ast.Expr, ast.Pass, ast.expr, ast.expr_context, ast.keyword),
    *(ast.operator, ast.boolop, ast.cmpop, ast.unaryop),
)

_JS_TOOL = re.compile(r"(?:([\w$]+)['\"]?\s*[:=]\s*)?(?:new\s+)?\b[\w.]*[tT]ool(?:<[^()]*>)?\(")
_JS_BRACKET = re.compile(r"""//.*|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*'|`[^`]*`|[()]""")
_JS_CONTEXT = r"\w*[cC]ontext|ctx|deps"


@dataclass(frozen=True)
class ToolSource:
    """What the source shows of one tool."""

    sets: frozenset[str] = frozenset()
    """The parts of the context that it assigns to."""
    is_self_contained: bool = False
    """Whether its body provably uses nothing but its arguments and its context."""
    takes_context: bool = False
    """Whether it is a Python function that gets the context."""


@cache
def read_tool_source(root: Path, name: str) -> ToolSource:
    """Return what the project's source shows of the tool with this name."""
    definitions = list(_definitions(root, name))
    sets = {part for function in definitions for part in _python_parts(root, function)}
    for path, text in _texts(root):
        if path.suffix != ".py" and name in text:
            sets.update(_javascript_parts(text, name))
    is_self_contained = len(definitions) == 1 and _is_self_contained(*definitions)
    return ToolSource(frozenset(sets), is_self_contained, any(map(_contexts, definitions)))


def is_read(root: Path, part: str) -> bool:
    """Return whether the project's source reads an attribute or a key with this name."""
    name = re.escape(part)
    reading = re.compile(rf"""(?:\.{name}\b|\[['"]{name}['"]\]|\(['"]{name}['"])(?!\s*=[^=])""")
    return any(map(reading.search, source_texts(root)))


@cache
def declarations(root: Path, name: str) -> list[str]:
    """Return the source that defines a tool, and that of the settings which name it."""
    found = [ast.unparse(function) for function in _definitions(root, name)]
    quoted = rf"""['"`]{re.escape(name)}['"`]"""
    for path, text in _texts(root):
        if name not in text:
            continue
        found += re.findall(rf"\w+\s*(?:[=:]\s*[\[{{][^\]}}]*?|\(){quoted}(?!: [Ff]alse)", text)
        if path.suffix != ".py":
            found += _javascript_tools(text, name)
            continue
        # It is a call such as Tool(get_order, requires_approval=True).
        starts = re.finditer(rf"\(\s*(?:\w+=)?{re.escape(name)}\s*,", text)
        found += (_up_to_closing_bracket(text, start.start() + 1) for start in starts)
    return found


def source_texts(root: Path) -> list[str]:
    """Return the text of each of the project's source files."""
    return [text for _, text in _texts(root)]


def has_marks(root: Path) -> bool:
    """Return whether any of the project's Python files may use `afterrun.tool`."""
    return any(path.suffix == ".py" and _MARK.search(text) for path, text in _texts(root))


def knows_of_trials(root: Path, command: str) -> bool:
    """Return whether a command, or the project's source in any language, can ask a trial."""
    texts = (text for _, text in (*_texts(root), *_texts(root, _OTHER_SUFFIXES)))
    return any(map(_TRIAL_CLIENT.search, (command, *texts)))


def forget_sources() -> None:
    """Have the files read again, since they may have changed between two runs."""
    read_tool_source.cache_clear()
    declarations.cache_clear()
    _texts.cache_clear()


@cache
def _texts(root: Path, suffixes: tuple[str, ...] = _SUFFIXES) -> list[tuple[Path, str]]:
    texts: list[tuple[Path, str]] = []
    for folder, folders, files in os.walk(root):
        skipped = "pyvenv.cfg" in files
        folders[:] = sorted(f for f in folders if f[0] != "." and f not in _NOT_THE_AGENTS)
        if skipped or len(texts) > _MOST_FILES:
            folders.clear()
            continue
        paths = (Path(folder, file) for file in files if file[0] != ".")
        for path in (path for path in paths if path.suffix in suffixes):
            with suppress(OSError, ValueError):
                if path.is_file() and path.stat().st_size <= _LARGEST_FILE:
                    texts.append((path, path.read_text("utf-8")))
    return texts


def _definitions(root: Path, name: str) -> Iterator[Definition]:
    """Yield the functions that have this name, or whose decorator gives it to them."""
    for path, text in _texts(root):
        if path.suffix == ".py" and name in text:
            with suppress(SyntaxError, ValueError, RecursionError):
                nodes = ast.walk(ast.parse(text))
                yield from (n for n in nodes if isinstance(n, Definition) and _is_named(n, name))


def _is_named(function: Definition, name: str) -> bool:
    given = [
        value.value
        for call in function.decorator_list
        if isinstance(call, ast.Call)
        for value in (*call.args[:1], *(k.value for k in call.keywords if "name" in str(k.arg)))
        if isinstance(value, ast.Constant)
    ]
    return name in (function.name, *given)


def _parameters(function: Definition) -> list[ast.arg]:
    return [*function.args.posonlyargs, *function.args.args, *function.args.kwonlyargs]


def _contexts(function: Definition) -> set[str]:
    return {
        one.arg
        for one in _parameters(function)
        if one.arg in ("ctx", "context", "tool_context")
        or (one.annotation and _CONTEXT_TYPE.search(ast.unparse(one.annotation)))
    }


def _python_parts(root: Path, function: Definition) -> Iterator[str]:
    """Yield what a function sets in the context, also through a helper that gets it."""
    contexts = _contexts(function)
    yield from assigned_parts(function, contexts)

    def is_context(node: ast.expr) -> bool:
        return root_of(node) in contexts and ast.unparse(node).count(".") <= 1

    for call in (node for node in ast.walk(function) if isinstance(node, ast.Call)):
        is_method = isinstance(call.func, ast.Attribute) and is_context(call.func.value)
        passed = [at for at, argument in enumerate(call.args) if is_context(argument)]
        if is_method or passed:
            for helper in _definitions(root, ast.unparse(call.func).rpartition(".")[2]):
                names = [one.arg for one in _parameters(helper) if one.arg != "self"]
                given = {names[at] for at in passed if at < len(names)}
                yield from assigned_parts(helper, given | {"self"} if is_method else given)


def _is_self_contained(function: Definition) -> bool:
    called = (ast.unparse(getattr(one, "func", one)) for one in function.decorator_list)
    if not all(re.fullmatch(r"(\w+\.)*(function_)?tool", name) for name in called):
        return False
    nodes = [node for statement in function.body for node in ast.walk(statement)]
    stored = {n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
    own = (stored | {one.arg for one in _parameters(function)}) - {"self", "cls"}
    callees = [node.func for node in nodes if isinstance(node, ast.Call)]
    harmless = [f for f in callees if ast.unparse(f) in _HARMLESS_CALLS]
    methods = [f for f in callees if isinstance(f, ast.Attribute) and f.attr in _TEXT_METHODS]
    allowed = {inner for callee in harmless for inner in ast.walk(callee)}
    return len(harmless) + len(methods) == len(callees) and all(
        isinstance(node, _PLAIN_NODES)
        and not isinstance(node, ast.Await | ast.Yield | ast.YieldFrom)
        and (not isinstance(node, ast.Name) or node.id in own or node in allowed)
        # What lies deeper than `ctx.deps.seat` may be a client or a table.
        and (node in methods or _depth(node) <= 2)
        and not (node in methods and _depth(node) > 2)
        for node in nodes
    )


def _depth(node: ast.AST) -> int:
    return 1 + _depth(node.value) if isinstance(node, ast.Attribute | ast.Subscript) else 0


def _javascript_tools(text: str, name: str) -> Iterator[str]:
    """Yield the arguments of each call that makes the tool with this name."""
    for start in _JS_TOOL.finditer(text):
        call = _up_to_closing_bracket(text, start.end())
        is_named = re.search(rf"""(?:^|\b(?:name|id)\s*:)\s*['"`]{re.escape(name)}['"`]""", call)
        if is_named or start[1] == name:
            yield call


def _javascript_parts(text: str, name: str) -> Iterator[str]:
    for call in _javascript_tools(text, name):
        aliases = re.findall(
            rf"\b(\w+)(?:\s*:\s*\w+)?\s*=\s*\(?(?:\w+[!?]?\.)*(?:{_JS_CONTEXT})\b(?![!?]?\.)", call
        )
        aliases += re.findall(rf"\b(?:{_JS_CONTEXT})\s*:\s*(\w+)\s*[,}}]", call)
        holder = rf"\b(?:{'|'.join([_JS_CONTEXT, *aliases])})!?(?:\s+as\s+\w+\))?"
        change = r"\s*(?:[-+]|\?\?|\|\|)?=(?![=>])|\+\+|\.push\("
        yield from re.findall(rf"{holder}(?:\??\.\w+!?)*?\??\.(\w+)(?:{change})", call)
        if re.search(
            rf"Object\.assign\(\s*(?:\w+[!?]?\.)*{holder}|\b(?:{_JS_CONTEXT})\??\.set\(", call
        ):
            yield "context"
        if re.search(r"new Command\(\{\s*update\b", call):
            yield "state"


def _up_to_closing_bracket(text: str, start: int) -> str:
    depth = 1
    for piece in _JS_BRACKET.finditer(text, start):
        depth += {"(": 1, ")": -1}.get(piece[0], 0)
        if not depth:
            return text[start : piece.start()]
    return text[start:]
