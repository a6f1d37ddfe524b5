"""Reads export files. Each format has one module, which yields spans.

Trace files and chat logs: protobuf, JSON or JSON Lines, gzipped or not.
"""

import gzip
import io
import json
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from afterrun.collector.attributes import mapping
from afterrun.collector.importers import jaeger
from afterrun.collector.importers.chat_log import ChatLogReader
from afterrun.collector.otlp.decoding import DecodedBatch, Undecodable, from_json, from_protobuf
from afterrun.model.spans import Batch
from afterrun.model.values import MAX_DEPTH, Json, decoded, is_too_deep, parse_json

MAX_DOCUMENT_BYTES = 512 * 1024 * 1024

_LINES = (".jsonl", ".ndjson")
_OTLP_KEYS = {"resourceSpans", "resourceLogs", "resourceMetrics", "batches"}
_OTLP_KEYS |= {"resource_spans", "resource_logs"}


@dataclass(frozen=True)
class Problem:
    message: str


def read_file(path: Path) -> Iterator[tuple[Batch | Problem, int]]:
    """Whatever can be read of the file, and what could not. Each with the bytes read so far."""
    zipped = path.suffix.lower() == ".gz"
    plain = Path(path.stem if zipped else path.name)
    if plain.suffix.lower() not in (".pb", ".json", *_LINES):
        yield Problem(f"{path}: expected a .pb, .json or .jsonl file. Name the files to import."), 0
        return
    try:
        with path.open("rb") as file:
            stream = gzip.GzipFile(fileobj=file) if zipped else file
            empty = True
            for piece in _read(stream, plain, str(path)):
                empty = False
                yield piece, file.tell()
        if empty:
            yield Problem(f"{path}: holds no spans or conversations. Export it again."), 0
    except (OSError, EOFError, zlib.error, UnicodeError, Undecodable) as error:
        yield Problem(f"{path}: {getattr(error, 'strerror', None) or error}. Check the file."), 0


def _read(
    stream: gzip.GzipFile | io.BufferedReader, name: Path, path: str
) -> Iterator[Batch | Problem]:
    if name.suffix.lower() == ".pb":
        yield from _pieces(from_protobuf(_limited(stream.read)), path)
        return
    chat = ChatLogReader(name.stem)
    text = io.TextIOWrapper(stream, json.detect_encoding(stream.peek(4)[:4]), "surrogateescape")
    for number, document in _documents(text, by_line=name.suffix.lower() in _LINES):
        try:
            document.encode()
            value = parse_json(document, any_depth=True)
        except UnicodeError as error:
            number += document.count("\n", 0, getattr(error, "start", 0))
            yield Problem(f"{path}:{number}: not UTF-8 text. Save the file as UTF-8.")
        except ValueError as error:
            number += getattr(error, "lineno", 1) - 1
            cause = getattr(error, "msg", str(error)).removesuffix(" at").removesuffix(" starting")
            yield Problem(f"{path}:{number}: not valid JSON ({cause}). Export it again.")
        else:
            items = value if isinstance(value, list) else [value]
            for index, item in enumerate(items, 1):
                place = f"{path}:{number}" + (f", item {index}" if len(items) > 1 else "")
                yield from _read_item(item, chat, place)
    text.detach()


def _documents(text: IO[str], by_line: bool) -> Iterator[tuple[int, str]]:
    """With their first lines' numbers. The Collector's file exporter calls JSON Lines `.json`."""
    for number, line in enumerate(iter(lambda: _limited(text.readline), ""), 1):
        if not line.strip():
            continue
        by_line = by_line or isinstance(decoded(line), dict)
        whole = line if by_line else line + _limited(text.read)
        yield number, whole.rstrip()


def _limited(read: Callable[[int], Json]) -> Json:
    content = read(MAX_DOCUMENT_BYTES + 1)
    if len(content) > MAX_DOCUMENT_BYTES:
        limit = f"{MAX_DOCUMENT_BYTES // 2**20} MiB"
        raise Undecodable(f"one document in it is over {limit}; split it into JSON Lines")
    return content


def _read_item(item: Json, chat: ChatLogReader, place: str) -> Iterator[Batch | Problem]:
    fields = item if isinstance(item, dict) else {}
    for envelope in ("trace", "result"):  # of Tempo's and Jaeger's newer APIs
        if mapping(fields.get(envelope)).keys() & _OTLP_KEYS:
            fields = mapping(fields[envelope])
    try:
        if fields.keys() & _OTLP_KEYS:
            yield from _pieces(from_json(fields, decimal_ids=True), place)
        elif is_too_deep(fields):
            raise Undecodable(f"nested deeper than {MAX_DEPTH} levels")
        elif "messages" in fields:
            yield Batch(logs=[chat.record(fields)])
        elif traces := jaeger.traces_in(fields):
            for trace in traces:
                yield from _pieces(jaeger.from_jaeger(trace), place)
        else:
            raise Undecodable("not an OTLP, Jaeger or Tempo export, nor a chat with `messages`")
    except Undecodable as error:
        yield Problem(f"{place}: {error}. Correct it, or export it again.")


def _pieces(found: DecodedBatch, place: str) -> Iterator[Batch | Problem]:
    if found.batch.records:
        yield found.batch
    for reason, count in found.rejected.items():
        yield Problem(f"{place}: left out {count:,} of its records, because {reason}.")
