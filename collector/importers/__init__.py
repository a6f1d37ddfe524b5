"""Reads export files: OTLP in protobuf, or any known format in JSON or JSON Lines, gzipped or not.

This module opens the file and splits it into JSON objects. To add a format, write a module with a
`Reader`, list that in `_readers`, and name it in the message for an unknown format.
"""

import gzip
import io
import json
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from afterrun.collector.importers import jaeger, otlp
from afterrun.collector.importers.chat_log import ChatLogReader
from afterrun.collector.otlp.decoding import DecodedBatch, Undecodable, from_protobuf
from afterrun.model.spans import Batch
from afterrun.model.values import MAX_DEPTH, Json, decoded, is_too_deep, parse_json

MAX_DOCUMENT_BYTES = 512 * 1024 * 1024

_LINES = (".jsonl", ".ndjson")

Reader = Callable[[dict[str, Json]], Iterable[DecodedBatch]]
"""Yields the records in one JSON object, or nothing if the object is not in its format.

It raises Undecodable for an object that is in its format, but cannot be read.
"""


def _readers(name: str) -> list[Reader]:
    """Return a reader for each format, for the file of this name. They are tried in order."""
    return [
        otlp.read,
        # This comes after OTLP, whose reader leaves out only the records that are too deep.
        _refuse_deep_nesting,
        ChatLogReader(name).read,
        jaeger.read,
    ]


@dataclass(frozen=True)
class Problem:
    """Part of a file could not be read. The message says where, why, and what to do."""

    message: str


def read_file(path: Path) -> Iterator[tuple[Batch | Problem, int]]:
    """Yield each batch or problem in a file, with the number of bytes read so far."""
    zipped = path.suffix.lower() == ".gz"
    plain = Path(path.stem if zipped else path.name)
    if plain.suffix.lower() not in (".pb", ".json", *_LINES):
        yield Problem(f"{path}: expected a .pb, .json or .jsonl file. Name the files to import."), 0
        return
    try:
        with path.open("rb") as file:
            stream = gzip.GzipFile(fileobj=file) if zipped else file
            empty = True
            for piece in _read_stream(stream, plain, str(path)):
                empty = False
                yield piece, file.tell()
        if empty:
            yield Problem(f"{path}: holds no spans or conversations. Export it again."), 0
    except (OSError, EOFError, zlib.error, UnicodeError, Undecodable) as error:
        yield Problem(f"{path}: {getattr(error, 'strerror', None) or error}. Check the file."), 0


def _read_stream(
    stream: gzip.GzipFile | io.BufferedReader, name: Path, path: str
) -> Iterator[Batch | Problem]:
    if name.suffix.lower() == ".pb":
        yield from _pieces(from_protobuf(_limited(stream.read)), path)
        return
    readers = _readers(name.stem)
    text = io.TextIOWrapper(stream, json.detect_encoding(stream.peek(4)[:4]), "surrogateescape")
    for number, document in _json_texts(text, by_line=name.suffix.lower() in _LINES):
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
                yield from _read_document(item, readers, place)
    text.detach()


def _json_texts(text: IO[str], by_line: bool) -> Iterator[tuple[int, str]]:
    """Yield the text of each JSON value, after the number of its first line.

    A `.json` file may hold JSON Lines too, as the Collector's file exporter writes them.
    """
    for number, line in enumerate(iter(lambda: _limited(text.readline), ""), 1):
        if not line.strip():
            continue
        by_line = by_line or isinstance(decoded(line), dict)
        whole = line if by_line else line + _limited(text.read)
        yield number, whole.rstrip()


def _limited(read: Callable[[int], Json]) -> Json:
    """Call a `read` function, and refuse more than `MAX_DOCUMENT_BYTES`."""
    content = read(MAX_DOCUMENT_BYTES + 1)
    if len(content) > MAX_DOCUMENT_BYTES:
        limit = f"{MAX_DOCUMENT_BYTES // 2**20} MiB"
        raise Undecodable(f"one document in it is over {limit}; split it into JSON Lines")
    return content


def _read_document(document: Json, readers: list[Reader], place: str) -> Iterator[Batch | Problem]:
    """Read one JSON value with the first reader that knows its format."""
    fields = document if isinstance(document, dict) else {}
    try:
        for read in readers:
            is_known = False
            for found in read(fields):
                is_known = True
                yield from _pieces(found, place)
            if is_known:
                return
        raise Undecodable("not an OTLP, Jaeger or Tempo export, nor a chat with `messages`")
    except Undecodable as error:
        yield Problem(f"{place}: {error}. Correct it, or export it again.")


def _refuse_deep_nesting(document: dict[str, Json]) -> Iterable[DecodedBatch]:
    if is_too_deep(document):
        raise Undecodable(f"nested deeper than {MAX_DEPTH} levels")
    return ()


def _pieces(found: DecodedBatch, place: str) -> Iterator[Batch | Problem]:
    """Yield the records that were read, and a problem for each reason why some were not."""
    if found.batch.records:
        yield found.batch
    for reason, count in found.rejected.items():
        yield Problem(f"{place}: left out {count:,} of its records, because {reason}.")
