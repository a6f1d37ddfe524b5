"""Finds the apps, the routes and the agent's function in a project's Python files."""

import ast
import re
import warnings
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import PurePosixPath

from afterrun.model.naming import words
from afterrun.workflows.proposal.routes import Field, Route, message_rank

_APPS = ("FastAPI", "Flask", "Quart")
_ROUTERS = ("APIRouter", "Blueprint")
_MOUNTS = ("include_router", "register_blueprint")
_FROM_REQUEST = re.compile(r"\b(?:req|request)\.(json|get_json|form|args|query_params)\b")
_STREAMS = re.compile(r"StreamingResponse|EventSourceResponse|event-stream|ndjson|stream_with_c")
_LIST = re.compile(r"\b(list|List|Sequence)\b")
_PLAIN = re.compile(r"(Annotated\[|Optional\[)*(str|int|float|bool|UUID|uuid\.UUID)\b")
_AGENT_VERBS = {"answer", "chat", "respond", "reply", "ask", "agent", "run", "handle", "invoke"}
_GIVEN_PARAMETERS = {"history", "context", "now", "env"}
_MAX_NESTING = 3

_Function = ast.FunctionDef | ast.AsyncFunctionDef


@dataclass(frozen=True)
class PythonApp:
    file: str
    framework: str
    name: str
    """The variable that holds it, or the function that makes it."""
    is_factory: bool


class PythonSource:
    """The Python files of a project, by their paths. Files that do not parse are left out."""

    def __init__(self, texts: dict[str, str]) -> None:
        self._trees: dict[str, ast.Module] = {}
        for file, text in texts.items():
            with suppress(SyntaxError, ValueError, RecursionError), warnings.catch_warnings():
                warnings.simplefilter("ignore")
                self._trees[file] = ast.parse(text)
        self._classes: dict[str, ast.ClassDef] = {}
        self._values: dict[tuple[str, str], ast.expr] = {}
        self._mounts: list[tuple[str, ast.Call]] = []
        for file, tree in self._trees.items():
            for node in ast.walk(tree):
                if isinstance(node, ast.ClassDef):
                    self._classes.setdefault(node.name, node)
                elif isinstance(node, ast.Call) and _called(node) in _MOUNTS and node.args:
                    self._mounts.append((file, node))
                elif assigned := _assignment(node):
                    self._values.setdefault((file, assigned[0]), assigned[1])

    def apps(self) -> Iterator[PythonApp]:
        for file, tree in self._trees.items():
            outer = dict(filter(None, map(_assignment, tree.body)))
            yield from (
                PythonApp(file, _called(value), name, False)
                for name, value in outer.items()
                if _called(value) in _APPS
            )
            for function in (node for node in tree.body if isinstance(node, _Function)):
                calls = map(_called, ast.walk(function))
                if framework := next((one for one in calls if one in _APPS), None):
                    made = (name for name, v in outer.items() if _called(v) == function.name)
                    name = next(made, function.name)
                    yield PythonApp(file, framework, name, name == function.name)

    def routes(self) -> Iterator[Route]:
        for file, tree in self._trees.items():
            for function in (node for node in ast.walk(tree) if isinstance(node, _Function)):
                for mark in function.decorator_list:
                    if isinstance(mark, ast.Call) and (route := self._route(file, function, mark)):
                        yield route

    def functions(self, files_with_models: set[str]) -> list[str]:
        """Return the functions that may be the agent, as MODULE:FUNCTION, the likeliest first."""
        scored = []
        for file, tree in self._trees.items():
            for node in tree.body:
                if not isinstance(node, _Function) or node.name.startswith("_"):
                    continue
                first, *others = _parameters(node) or [(ast.arg("_"), None)]
                needed = {one.arg for one, default in others if default is None}
                is_tool = "tool" in " ".join(map(ast.unparse, node.decorator_list))
                if is_tool or needed - _GIVEN_PARAMETERS or message_rank(first[0].arg) is None:
                    continue
                is_near = file in files_with_models or "agent" in file
                score = 2 * bool(_AGENT_VERBS.intersection(words(node.name))) + 1.5 * is_near
                score += first[0].arg.endswith(("message", "question"))
                if score >= 2 and re.fullmatch(r"[\w.]+", module := module_of(file)):
                    scored.append((-score, file.count("/"), f"{module}:{node.name}"))
        return [name for *_, name in sorted(scored)]

    def _route(self, file: str, function: _Function, mark: ast.Call) -> Route | None:
        verb, path = _called(mark), mark.args[0] if mark.args else _keyword(mark, "path")
        if verb not in ("post", "get", "route", "api_route") or not path:
            return None
        if not isinstance(mark.func, ast.Attribute):
            return None
        methods = _keyword(mark, "methods")
        is_post = verb == "post" or bool(methods and "POST" in ast.unparse(methods).upper())
        route = Route(file, mark.lineno, "", "POST" if is_post else "GET")
        prefix = self._prefix(file, ast.unparse(mark.func.value), route, 0)
        route.path = "/" + (prefix + self._text(path, route)).lstrip("/")
        holders = self._read_parameters(function, route)
        _read_request(function, holders, route)
        route.is_stream = bool(_STREAMS.search(ast.unparse(function)))
        declared = _keyword(mark, "response_model") or function.returns
        route.replies = list(_paths(self._fields(declared, 0), ""))
        returns = (node.value for node in ast.walk(function) if isinstance(node, ast.Return))
        for value in [] if route.replies else returns:
            route.replies += [p for p in self._returned(value) if p not in route.replies]
        return route

    def _prefix(self, file: str, name: str, route: Route, depth: int) -> str:
        """Return the path under which a router is mounted, with its own prefix."""
        made = self._values.get((file, name))
        if not isinstance(made, ast.Call) or _called(made) not in _ROUTERS or depth > _MAX_NESTING:
            return ""
        own = self._text(_keyword(made, "prefix", "url_prefix"), route).rstrip("/")
        for where, mount in self._mounts:
            if self._means(where, mount.args[0], file, name):
                parent = ast.unparse(mount.func).rpartition(".")[0]
                outer = self._prefix(where, parent, route, depth + 1)
                given = self._text(_keyword(mount, "prefix", "url_prefix"), route).rstrip("/")
                return outer + ((given or own) if _called(made) == "Blueprint" else given + own)
        return own

    def _means(self, where: str, used: ast.expr, file: str, name: str) -> bool:
        """Return whether an expression in one file names a variable of another, or of the same."""
        first, *rest = ast.unparse(used).split(".")
        if where == file and [first, *rest] == [name]:
            return True
        source = [first]
        for node in ast.walk(self._trees[where]):
            for alias in node.names if isinstance(node, ast.ImportFrom) else ():
                if (alias.asname or alias.name) == first:
                    source = [*(getattr(node, "module", "") or "").split("."), alias.name]
        return [*source, *rest][-2:] == [module_of(file).rpartition(".")[2], name]

    def _text(self, node: ast.expr | None, route: Route) -> str:
        """Return the value of a part of a path, also if that is a constant defined elsewhere."""
        if node is None or isinstance(node, ast.Constant):
            return str(node.value or "") if node else ""
        if isinstance(node, ast.JoinedStr):
            parts = (v.value if isinstance(v, ast.FormattedValue) else v for v in node.values)
            return "".join(self._text(part, route) for part in parts)
        name = ast.unparse(node).rpartition(".")[2]
        for (_, defined), value in self._values.items():
            if defined == name and isinstance(value, ast.Constant):
                return str(value.value)
        route.doubts.append(f"What {ast.unparse(node)[:60]} adds to the path. Check `url`.")
        return ""

    def _read_parameters(self, function: _Function, route: Route) -> set[str]:
        """Read a FastAPI handler's parameters, and return those that hold the body as a dict."""
        holders, models, singles = set(), [], []
        for one, default in _parameters(function):
            kind = ast.unparse(one.annotation).strip("'") if one.annotation else ""
            whole = f"{kind} {ast.unparse(default) if default else ''}"
            found = Field(one.arg, _is_required(default), bool(_LIST.search(kind)))
            if re.search(rf"[{{<:]{one.arg}[}}>:]", route.path):
                continue
            if re.search(r"\b(Depends|Security)\(", whole):
                if re.search("auth|user|token|key|verif", f"{one.arg} {whole}", re.IGNORECASE):
                    route.doubts.append(f"What {one.arg} needs to sign in. Add it to `headers`.")
            elif "Header(" in whole:
                route.headers += [one.arg.replace("_", "-")] * found.is_required
            elif ("Body(" in whole and _PLAIN.match(kind)) or "Form(" in whole:
                route.is_form |= "Form(" in whole
                singles.append(found)
            elif inner := self._fields(one.annotation, 0):
                models.append(Field(one.arg, True, inner=inner))
            elif re.match("dict|Dict|Any", kind):
                holders.add(one.arg)
            elif _PLAIN.match(kind):
                route.query.append(found)
        route.body = models[0].inner if len(models) == 1 and not singles else models + singles
        return holders

    def _fields(self, annotation: ast.expr | None, depth: int) -> list[Field]:
        """Return the fields of the project's class that an annotation names."""
        names = re.findall(r"\w+", ast.unparse(annotation)) if annotation else []
        found = next((self._classes[name] for name in names if name in self._classes), None)
        if not found or depth > _MAX_NESTING:
            return []
        fields = [one for base in found.bases for one in self._fields(base, depth + 1)]
        for node in found.body:
            if isinstance(node, ast.AnnAssign):
                alias = _keyword(node.value, "alias") if isinstance(node.value, ast.Call) else None
                name = alias.value if isinstance(alias, ast.Constant) else ast.unparse(node.target)
                is_list = bool(_LIST.search(ast.unparse(node.annotation)))
                inner = self._fields(node.annotation, depth + 1)
                fields.append(Field(str(name), _is_required(node.value), is_list, inner))
        return fields

    def _returned(self, value: ast.expr | None) -> Iterator[str]:
        """Yield the paths in what a handler returns, unless that is an error."""
        if re.search(r"(, |status(_code)?=)[45]\d\d\)?$", ast.unparse(value) if value else ""):
            return
        pairs: list[tuple[object, ast.expr]] = []
        if isinstance(value, ast.Tuple) and value.elts:
            yield from self._returned(value.elts[0])
        elif isinstance(value, ast.Dict):
            keys = (key.value if isinstance(key, ast.Constant) else None for key in value.keys)
            pairs = list(zip(keys, value.values, strict=True))
        elif isinstance(value, ast.Call) and _called(value) in ("jsonify", "JSONResponse", "dict"):
            if given := value.args[0] if value.args else _keyword(value, "content"):
                yield from self._returned(given)
            else:
                pairs = [(one.arg, one.value) for one in value.keywords]
        elif isinstance(value, ast.Call):
            yield from _paths(self._fields(ast.Name(_called(value) or "_"), 0), "")
        for key, item in pairs:
            if isinstance(key, str) and key != "error":
                yield from [f"{key}.{path}" for path in self._returned(item)] or [key]


def module_of(file: str) -> str:
    return ".".join(PurePosixPath(file).with_suffix("").parts).removesuffix(".__init__")


def _read_request(function: _Function, holders: set[str], route: Route) -> None:
    """Add the keys that a handler looks up in its request, as in `request.json["message"]`."""
    sources = dict.fromkeys(holders, "json")
    for name, value in filter(None, map(_assignment, ast.walk(function))):
        text = ast.unparse(value)
        if (found := _FROM_REQUEST.search(text)) and not re.search(r"\[|\.get\(", text):
            sources[name] = found[1]
    for node in ast.walk(function):
        if isinstance(node, ast.Subscript):
            holder, key = node.value, node.slice
        elif isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.args:
            holder, key = node.func.value, node.args[0] if node.func.attr == "get" else node
        else:
            continue
        text = ast.unparse(holder)
        found = None if re.search(r"\[|\.get\(", text) else _FROM_REQUEST.search(text)
        source = found[1] if found else sources.get(text)
        if source and isinstance(key, ast.Constant) and isinstance(key.value, str):
            route.is_form |= source == "form"
            fields = route.query if source in ("args", "query_params") else route.body
            if all(one.name != key.value for one in fields):
                fields.append(Field(key.value, isinstance(node, ast.Subscript)))


def _paths(fields: list[Field], start: str) -> Iterator[str]:
    for one in fields:
        path = f"{start}{one.name}{'.-1' * bool(one.is_list and one.inner)}"
        yield from _paths(one.inner, f"{path}.") if one.inner else [path]


def _parameters(function: _Function) -> list[tuple[ast.arg, ast.expr | None]]:
    """Return each parameter with its default."""
    spec = function.args
    plain = [*spec.posonlyargs, *spec.args]
    defaults = [None] * (len(plain) - len(spec.defaults)) + [*spec.defaults, *spec.kw_defaults]
    return list(zip([*plain, *spec.kwonlyargs], defaults, strict=True))


def _is_required(default: ast.expr | None) -> bool:
    """Return whether a field has no default, which `Field(...)` and `Header()` do not give."""
    if isinstance(default, ast.Call) and _called(default).istitle():
        given = default.args[0] if default.args else _keyword(default, "default", "default_factory")
        return _is_required(given)
    return default is None or ast.unparse(default) == "..."


def _assignment(node: ast.AST) -> tuple[str, ast.expr] | None:
    if isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Name):
        return node.targets[0].id, node.value
    if isinstance(node, ast.AnnAssign) and isinstance(node.target, ast.Name) and node.value:
        return node.target.id, node.value
    return None


def _called(node: ast.AST) -> str:
    """Return the last name of what a call calls, or an empty text for any other node."""
    function = node.func if isinstance(node, ast.Call) else None
    return str(getattr(function, "attr", None) or getattr(function, "id", ""))


def _keyword(call: ast.Call, *names: str) -> ast.expr | None:
    return next((one.value for one in call.keywords if one.arg in names), None)
