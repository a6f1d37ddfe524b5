"""Fills a trial's values into the requests that the settings describe.

Values go in as data and in one pass, so a message that holds quotes or `{port}` arrives unchanged.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any
from urllib.parse import quote

from afterrun.model.values import Json, as_text, encodable, escape_controls, one_line
from afterrun.project.app_settings import MESSAGE_LISTS, PLACEHOLDER, AppRequest
from afterrun.replay.agents.http.replies import Reply, SettingFault, values_at


class _NoValue(Exception):
    """A placeholder has no value, so what holds it is left out."""


@dataclass
class Values:
    """What the placeholders stand for in one trial."""

    job: dict[str, Json]
    """The agent's input for the present turn."""
    session: str
    port: int
    variables: Mapping[str, str]
    replies: list[Reply] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)
    """The placeholders that had no value in the latest request."""

    def request(self, request: AppRequest, headers: dict[str, str]) -> dict[str, Any]:
        """Return the arguments with which httpx2 sends a request."""
        self.left_out = []
        sent = {
            name.lower(): escape_controls(one_line(as_text(value)))
            for name, value in self._filled(headers).items()
        }
        try:
            body = self._filled(request.body)
        except _NoValue:
            body = None
        arguments: dict[str, Any] = {
            "method": request.method or ("GET" if request.body is None else "POST"),
            "url": self.url(request.url),
        }
        kind = sent.get("content-type", "").lower()
        if isinstance(body, dict) and "multipart/form-data" in kind:
            del sent["content-type"]  # The client adds it, with the boundary.
            arguments["files"] = {name: (None, as_text(value)) for name, value in body.items()}
        elif isinstance(body, dict) and "x-www-form-urlencoded" in kind:
            arguments["data"] = {name: as_text(value) for name, value in body.items()}
        elif isinstance(body, str) and "json" not in kind:
            sent.setdefault("content-type", "text/plain; charset=utf-8")
            arguments["content"] = encodable(body).encode()
        elif body is not None:
            sent.setdefault("content-type", "application/json")
            arguments["content"] = encodable(as_text(body)).encode()
        return arguments | {"headers": {k: encodable(v).encode() for k, v in sent.items()}}

    def url(self, template: str) -> str:
        """Return a URL with its values quoted, and without the parameters that have none."""
        path, _, query = template.partition("?")
        try:
            path = self._quoted(path)
        except _NoValue:
            name = self.left_out[-1]
            raise SettingFault(
                "url", f"{name} has no value here. Give it a default, as in {name[:-1]}|guest}}."
            ) from None
        parameters = []
        for parameter in filter(None, query.split("&")):
            try:
                parameters.append(self._quoted(parameter))
            except _NoValue:
                continue
        return f"{path}?{'&'.join(parameters)}" if parameters else path

    def _quoted(self, template: str) -> str:
        def quoted(found: re.Match[str]) -> str:
            text = quote(encodable(as_text(self._value(found))), safe="")
            return text if text.strip(".") else text.replace(".", "%2E")  # `..` would move up.

        return PLACEHOLDER.sub(quoted, template)

    def _filled(self, template: Json) -> Json:
        if isinstance(template, str):
            if whole := PLACEHOLDER.fullmatch(template):
                return self._value(whole)
            return PLACEHOLDER.sub(lambda found: as_text(self._value(found)), template)
        if not isinstance(template, dict | list):
            return template
        filled = {}
        for key, item in template.items() if isinstance(template, dict) else enumerate(template):
            try:
                filled[key] = self._filled(item)
            except _NoValue:
                continue
        if isinstance(template, dict):
            return filled
        items = []
        for at, item in filled.items():
            whole = PLACEHOLDER.fullmatch(as_text(template[at]))
            is_spread = whole and whole["name"] in (*MESSAGE_LISTS, "reply")
            items += item if is_spread and isinstance(item, list) else [item]
        return items

    def _value(self, found: re.Match[str]) -> Json:
        name, path = found["name"], found["path"].lstrip(".")
        if name == "reply":
            roots = [one for reply in reversed(self.replies) for one in reply.documents[::-1]]
        else:
            roots = [self._root(name)]
        values = (value for root in roots for value in values_at(root, path or "."))
        if (value := next((one for one in values if one is not None), None)) is not None:
            return value
        if found["default"] is not None:
            return found["default"]
        if name == "env":
            raise SettingFault(
                "", f"{found[0]} has no value. Set {path}, and list it under `env` in this file."
            )
        self.left_out.append(found[0])
        raise _NoValue

    def _root(self, name: str) -> Json:
        if name in MESSAGE_LISTS:
            return self._messages(name)
        own = {"session": self.session, "port": self.port, "env": dict(self.variables)}
        now = self.job["now"] or datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
        return (self.job | own | {"now": now})[name]

    def _messages(self, name: str) -> Json:
        """Return a list of messages. Most hold no tool calls, which a client would not know of."""
        if name == "full_history":
            return self.job["history"]
        seen = [
            {"role": message["role"], "content": message["content"]}
            for message in self.job["history"]
            if message["role"] in ("user", "assistant") and message.get("content")
        ]
        if name == "history":
            return seen
        seen.append({"role": "user", "content": self.job["input"]})
        if name == "messages":
            return seen
        return [
            {"id": f"m{n}", **one, "parts": [{"type": "text", "text": as_text(one["content"])}]}
            for n, one in enumerate(seen)
        ]
