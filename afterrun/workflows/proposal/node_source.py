"""Finds routes in a project's JavaScript and TypeScript: Express, Hono, Fastify and Next.js.

It matches the usual ways of writing them, and parses nothing.
"""

import re
from collections.abc import Iterator
from pathlib import PurePosixPath

from afterrun.workflows.proposal.routes import Field, Route

_STRING = r"""'(?:\\.|[^'\\\n])*'|"(?:\\.|[^"\\\n])*"|`(?:\\.|[^`\\])*`"""
_COMMENT_OR_STRING = re.compile(rf"({_STRING})|//.*|/\*[\s\S]*?\*/")
_TOKEN = re.compile(rf"{_STRING}|[()\[\]{{}},]")
_ROUTE = re.compile(r"""(\w*)\s*\.post(?:<[^()]{0,300}>)?(\()\s*['"`](/[^'"`]*)['"`]\s*,""")
_NEXT_ROUTE = re.compile(r"(?:.*/)?app(/.*)/route\.\w+")
_NEXT_HANDLER = re.compile(r"export (?:async function|function|const) POST\b")
_MOUNT = re.compile(r"""\.(?:use|route)\(\s*['"`](/[^'"`]*)['"`]\s*,(?:[^()]*,)?\s*(\w+)\s*\)""")
_BASE_PATH = re.compile(r"""\.basePath\(\s*['"`](/[^'"`]*)""")
_BODY = r"\b(?:req|request)\.(?:body\b(?![.?]+\w)|json\b|valid\(.json.\))"
_REPLY = re.compile(r"(?<![\w.])(?:\w+|\w+\.status\(2\d\d\))\.(?:json|send)(\()\s*\{|return (\{)")
_STREAM = re.compile(r"event-stream|ndjson|streamSSE|streamText\(|Stream(To)?Response|res\.write\(")
_UI_MESSAGES = re.compile(r"UIMessage|convertToModelMessages|createAgentUIStream")
_LONGEST_HANDLER = 20_000


def routes(texts: dict[str, str]) -> Iterator[Route]:
    """Yield the POST routes of these files."""
    code = {file: _without_comments(text) for file, text in texts.items()}
    everything = "\n".join(code.values())
    for file, text in code.items():
        for found in _ROUTE.finditer(text):
            if found[1] in ("axios", "client", "http", "ky"):  # These send requests.
                continue
            path = _prefix(file, found[1], code) + found[3]
            handler = ",".join(_items(text, found.start(2)))
            line = text.count("\n", 0, found.start(2)) + 1
            yield _read(Route(file, line, path.rstrip("/") or "/"), handler, everything)
        if (folder := _NEXT_ROUTE.fullmatch(file)) and (post := _NEXT_HANDLER.search(text)):
            path = re.sub(r"/\([^/]*\)", "", folder[1])
            route = Route(file, text.count("\n", 0, post.start()) + 1, path)
            yield _read(route, text[post.start() :], everything)


def _without_comments(text: str) -> str:
    return _COMMENT_OR_STRING.sub(lambda found: found[1] or "\n" * found[0].count("\n"), text)


def _prefix(file: str, router: str, code: dict[str, str]) -> str:
    """Return the path under which a file's router is mounted."""
    path = PurePosixPath(file)
    module = re.escape(path.parent.name if path.stem == "index" else path.stem)
    base = found[1] if (found := _BASE_PATH.search(code[file])) else ""
    for other, text in code.items():
        for prefix, name in _MOUNT.findall(text):
            imported = rf"\b{name}\b[^;'\"]*['\"]\.[^'\"]*/{module}(/index)?(\.\w+)?['\"]"
            if name == router if other == file else re.search(imported, text):
                return str(prefix.rstrip("/") + base)
    return base


def _read(route: Route, handler: str, everything: str) -> Route:
    """Fill in what a handler reads and returns. It may be a function that is defined elsewhere."""
    if named := re.search(r",\s*(?:\w+\.)?(\w+)[\s,]*$", handler):
        defined = re.search(rf"(?:function |const |exports\.){named[1]}\b", everything)
        rest = everything[defined.start() :][:_LONGEST_HANDLER] if defined else ""
        handler += re.split(r"\n\}", rest, maxsplit=1)[0]
    route.body = list({one.name: one for one in _fields(handler, everything)}.values())
    route.is_stream = bool(_STREAM.search(handler))
    route.takes_ui_messages = bool(_UI_MESSAGES.search(handler))
    for found in _REPLY.finditer(handler):
        arguments = _items(handler, found.start(1)) if found[1] else []
        if not re.search(r"\b[45]\d\d\b", "".join(arguments[1:])):
            route.replies += [p for p in _paths(handler, found.end() - 1) if p not in route.replies]
    return route


def _fields(handler: str, everything: str) -> Iterator[Field]:
    """Yield the keys that a handler takes from the body, and then those of its zod schema."""
    holders = re.findall(rf"(?:const|let|var) (\w+)(?::[^=;]+)? =[^;\n]*{_BODY}", handler)
    holder = "|".join([r"(?:req|request)\.body", *holders])
    source = rf"[^;\n]*(?:{_BODY}|\b(?:{holder})\b(?![.?]+(?!data\b)\w))"
    for found in re.finditer(rf"(?:const|let|var) (\{{)[^;]*?\}}\s*={source}", handler):
        if "=>" not in found[0] and len(re.findall(r"\b(?:const|let|var) ", found[0])) == 1:
            yield from (Field(name) for name, _ in _entries(handler, found.start(1)))
    for name in re.findall(rf"\b(?:{holder})\??\.(\w+)\b(?!\()", handler):
        yield Field(name)
    schemas = re.findall(r"(\w+)\.(?:safeParse|parse)\(|Validator\(\s*.json.,\s*(\w+)", handler)
    for name in map("".join, schemas):
        if schema := re.search(rf"\b{name} =\s*z\s*\.object\(\s*\{{", everything):
            for key, kind in _entries(everything, schema.end() - 1):
                is_optional = re.search(r"\.(optional|nullish|default)\(", kind)
                yield Field(key, not is_optional, "array(" in kind)


def _paths(text: str, start: int) -> Iterator[str]:
    for key, value in _entries(text, start):
        if value.startswith("{"):
            yield from (f"{key}.{path}" for path in _paths(value, 0))
        elif key != "error":
            yield key


def _entries(text: str, start: int) -> Iterator[tuple[str, str]]:
    """Yield the keys of the object that opens at `start`, each with the text of its value."""
    for item in _items(text, start):
        if found := re.match(r"""\s*['"]?(\w+)['"]?\s*:?\s*""", item):
            yield found[1], item[found.end() :]


def _items(text: str, start: int) -> list[str]:
    """Return the parts between the commas of the bracket that opens at `start`."""
    items, depth, begin = [], 0, start + 1
    for token in _TOKEN.finditer(text, start, start + _LONGEST_HANDLER):
        depth += (token[0] in ("(", "[", "{")) - (token[0] in (")", "]", "}"))
        if depth == 0 or (depth == 1 and token[0] == ","):
            items.append(text[begin : token.start()])
            begin = token.end()
        if depth == 0:
            return items
    return [*items, text[begin : start + _LONGEST_HANDLER]]
