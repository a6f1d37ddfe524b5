"""OTLP files: protobuf, JSON or JSON Lines, gzipped or not."""

import gzip
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from afterrun.collector import otlp
from afterrun.model.spans import Batch
from afterrun.model.values import parse_json


@dataclass(frozen=True)
class Problem:
    message: str


def read_file(path: Path) -> Iterator[Batch | Problem]:
    """Whatever can be read of the file, and what could not."""
    name = path.name.lower()
    suffix = Path(name.removesuffix(".gz")).suffix
    opener = gzip.open if name.endswith(".gz") else open
    try:
        if suffix == ".pb":
            with opener(path, "rb") as raw:
                yield from _pieces(otlp.from_protobuf(raw.read()), str(path))
        elif suffix in (".json", ".jsonl"):
            with opener(path, "rt", encoding="utf-8-sig") as lines:
                texts = enumerate(lines, 1) if suffix == ".jsonl" else [(1, lines.read())]
                for number, text in texts:
                    if text.strip():
                        yield from _read_json(text, f"{path}:{number}")
        else:
            yield Problem(
                f"{path}: expected a .pb, .json or .jsonl file. Name the files to import."
            )
    except (OSError, EOFError, zlib.error, UnicodeError, otlp.Undecodable) as error:
        yield Problem(f"{path}: {getattr(error, 'strerror', None) or error}. Check the file.")


def _read_json(text: str, place: str) -> Iterator[Batch | Problem]:
    try:
        yield from _pieces(otlp.from_json(parse_json(text)), place)
    except (ValueError, otlp.Undecodable) as error:
        yield Problem(f"{place}: {error}. Export it again as OTLP JSON.")


def _pieces(decoded: otlp.Decoded, place: str) -> Iterator[Batch | Problem]:
    yield decoded.batch
    if decoded.rejected:
        yield Problem(f"{place}: left out {len(decoded.rejected)} spans: {decoded.rejected[0]}.")
    elif not decoded.batch.spans:
        yield Problem(f"{place}: holds no spans. Check that it is an OTLP trace export.")
