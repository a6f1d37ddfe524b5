"""Reads the operations of an OpenAPI or Swagger file, and finds where recorded hosts serve them."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from afterrun.errors import AfterrunError
from afterrun.model import naming
from afterrun.model.values import Json, parse_json
from afterrun.project.yaml_files import short_path
from afterrun.replay.simulators.translations.http.requests import Request
from afterrun.replay.simulators.translations.http.routes import Pattern, placeholder, split_path

MAX_BYTES = 50 * 2**20
_MAX_REFERENCES = 20
_MAX_PREFIX_PARTS = 4
_METHODS = ("get", "post", "put", "patch", "delete")


@dataclass(frozen=True)
class Operation:
    """What a file says of one method on one path."""

    pattern: Pattern
    status: int
    takes: dict[str, Json]
    """The schemas of the fields of its body, by name."""
    required: list[str]
    gives: dict[str, list[str]] | None
    """The fields of a success, each with its own fields. None if a success has no body."""
    source: Path

    def route_settings(self) -> dict[str, Json]:
        is_empty = self.gives is None and self.pattern.method != "GET"
        needs = [*self.takes] if self.pattern.method == "PUT" else self.required
        return {"status": self.status, "empty": is_empty, "needs": needs}


def read_operations(paths: Sequence[Path]) -> list[Operation]:
    """Return the operations in the files, or raise AfterrunError."""
    found = []
    for path in paths:
        try:
            found += _read(path, path.stat().st_mtime_ns)
        except (OSError, ValueError, YAMLError, RecursionError) as error:
            cause = error.strerror if isinstance(error, OSError) else str(error).partition("\n")[0]
            raise AfterrunError(
                f"cannot read {short_path(path)} as an OpenAPI file: {cause}. "
                "Correct it, or change `openapi` in evals/tools.yaml."
            ) from None
    return found


@lru_cache(maxsize=8)
def _read(path: Path, _changed_at: int) -> list[Operation]:
    if path.stat().st_size > MAX_BYTES:
        raise ValueError(f"it is larger than {MAX_BYTES // 2**20} MiB")
    text = path.read_text("utf-8-sig")
    is_json = text.lstrip().startswith("{")
    data = parse_json(text, any_depth=True) if is_json else YAML(typ="safe").load(text)
    if not isinstance(data, dict) or not isinstance(data.get("paths"), dict):
        raise ValueError("it has no `paths`")
    return list(_Document(data, path).operations())


@dataclass(frozen=True)
class _Document:
    data: dict[str, Json]
    path: Path

    def operations(self) -> Iterator[Operation]:
        for template, item in self.data["paths"].items():
            item = self._object(item)
            for method in (method for method in _METHODS if method in item):
                own = self._object(item[method])
                listed = [*_list(item.get("parameters")), *_list(own.get("parameters"))]
                parameters = list(map(self._object, listed))
                parts = [self._part(part, parameters) for part in split_path(str(template))]
                if parts and all("{" not in part or placeholder(part) for part in parts):
                    yield self._operation(
                        Pattern(method.upper(), "", tuple(parts)), own, parameters
                    )

    def _operation(
        self, pattern: Pattern, own: dict[str, Json], parameters: list[dict[str, Json]]
    ) -> Operation:
        in_body = (one for one in parameters if one.get("in") == "body")
        body = self._schema_in(own.get("requestBody") or next(in_body, None))
        responses = {str(code): one for code, one in self._object(own.get("responses")).items()}
        code = min((code for code in responses if re.fullmatch(r"2\d\d", code)), default="200")
        shown = self._fields(self._schema_in(responses.get(code)))
        gives = {name: [*self._fields(schema)] for name, schema in shown.items()}
        takes = {name: one for name, one in self._fields(body).items() if not one.get("readOnly")}
        required = [name for name in takes if name in _list(body.get("required"))]
        return Operation(
            pattern, int(code), takes, required, None if code == "204" else gives, self.path
        )

    def _part(self, part: str, parameters: list[dict[str, Json]]) -> str:
        if not re.fullmatch(r"/\{[^{}]+\}", part):
            return part
        stated = next((one for one in parameters if one.get("name") == part[2:-1]), {})
        is_number = self._object(stated.get("schema") or stated).get("type") == "integer"
        return f"/{{{'_'.join(naming.words(part)) or 'id'}{':number' * is_number}}}"

    def _schema_in(self, holder: Json) -> dict[str, Json]:
        """Return the schema of a body or a response, as OpenAPI 3 or Swagger 2 places it."""
        holder = self._object(holder)
        content = self._object(holder.get("content"))
        media = next((one for kind, one in content.items() if "json" in str(kind)), holder)
        return self._object(self._object(media).get("schema"))

    def _fields(self, schema: Json) -> dict[str, dict[str, Json]]:
        schema = self._object(schema)
        parts = [*map(self._object, _list(schema.get("allOf"))), schema]
        return {
            str(name): self._object(one)
            for part in parts
            for name, one in self._object(part.get("properties")).items()
        }

    def _object(self, value: Json) -> dict[str, Json]:
        """Return an object, or the one that it refers to. No other file or URL is ever opened."""
        for _ in range(_MAX_REFERENCES):
            if not isinstance(value, dict) or not isinstance(pointer := value.get("$ref"), str):
                return value if isinstance(value, dict) else {}
            value = self.data if pointer.startswith("#/") else None
            for step in pointer.split("/")[1:]:
                name = step.replace("~1", "/").replace("~0", "~")
                value = value.get(name) if isinstance(value, dict) else None
        return {}


def _list(value: Json) -> list[Json]:
    return value if isinstance(value, list) else []


def operations_for(
    requests: list[Request], described: Sequence[Operation]
) -> dict[Pattern, Operation]:
    """Return the operations by their whole patterns.

    A file's `servers` often name another stage than production's. So each file is placed at the
    host and the start of a path where it fits the most recorded requests.
    """
    placed = {}
    distinct = {(r.method, r.origin, r.path): r for r in requests}.values()
    for source in dict.fromkeys(one.source for one in described):
        own = [one for one in described if one.source == source]
        places: Counter[tuple[str, tuple[str, ...]]] = Counter()
        for request in distinct:
            parts = split_path(request.path)
            for at in range(min(len(parts), _MAX_PREFIX_PARTS + 1)):
                rest = replace(request, origin="", path="".join(parts[at:]))
                if any(one.pattern.values_in(rest) is not None for one in own):
                    places[request.origin, tuple(parts[:at])] += 1
                    break
        for (origin, prefix), _ in places.most_common(1):
            for one in own:
                placed[Pattern(one.pattern.method, origin, prefix + one.pattern.parts)] = one
    return placed
