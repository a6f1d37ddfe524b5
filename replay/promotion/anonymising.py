"""Applies stand-ins to the parts of a task that hold a customer's values."""

from collections.abc import Iterator, Sequence

from afterrun.model.values import Json, split_path
from afterrun.project import Project, secret_key
from afterrun.replay.promotion.personal import Anonymiser


def anonymise(document: dict[str, Json], project: Project, fields: Sequence[str]) -> list[str]:
    """Changes the document in place. Gives the fields that still look personal."""
    config = project.config()
    places = [(holder, key) for holder, keys in _holders(document) for key in keys if key in holder]
    expectations = _expectations(document)
    # An expected value is as personal as the field that it is expected in.
    expected = [{split_path(entry["path"])[-1]: entry.get("equals")} for entry in expectations]
    data = [[holder[key] for holder, key in places], expected]
    named = [*config.personal, *config.redact.fields, *fields]
    anonymiser = Anonymiser(secret_key(project), named, config.redact.patterns, data)
    for holder, key in places:
        holder[key] = anonymiser.value(holder[key])
    for entry, value in zip(expectations, anonymiser.value(expected), strict=True):
        [entry["equals"]] = value.values()
    return anonymiser.suspects(data)


def _holders(document: dict[str, Json]) -> Iterator[tuple[dict[str, Json], Sequence[str]]]:
    """Only values are replaced: a field that the user names may be called like one of our keys."""
    recorded, reference = document["recorded"], document.get("reference", {})
    yield document, ("input", "turns", "context", "partial", "borrowed")
    yield document.get("seed", {}), list(document.get("seed", {}))
    yield recorded, ("answer", "session")
    yield reference, ("answer",)
    for call in [*recorded.get("calls", []), *document.get("recordings", [])]:
        yield call, ("arguments", "result", "error", "found")
    for call in reference.get("calls", []):
        yield call, list(call)
    for message in document.get("history", []):
        yield message, ("content",)
        yield from ((call["function"], ("arguments",)) for call in message.get("tool_calls", []))
    yield from ((entry, ("path",)) for entry in _expectations(document))
    yield from ((entry, ("unchanged",)) for entry in document["graders"] if isinstance(entry, dict))


def _expectations(document: dict[str, Json]) -> list[dict[str, Json]]:
    entries = [entry.get("state") for entry in document["graders"] if isinstance(entry, dict)]
    return [entry for entry in entries if isinstance(entry, dict)]
