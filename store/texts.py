"""Stores each piece of long text once in a file, however many spans and transcripts repeat it.

The pieces go to the table `texts`. Packed JSON has a piece's id in its place, between two
characters 0x01, which valid JSON never holds. The SQL macro `unpacked` gives the JSON back.

After a limited amount of text or of rows, the writer forgets all and starts a new generation. A row
refers only to its own generation, so finding the unused texts never means reading the whole store.
"""

from collections.abc import Iterable

from msgspec import Raw, json

from afterrun.model.repeats import ENTRY_BYTES, LONG_TEXT, in_pieces
from afterrun.model.spans import Attributes
from afterrun.store.database import Transaction
from afterrun.store.rows import TEXT_MARK

PACKED_COLUMNS = {"spans": ("attributes", "events"), "transcripts": ("document",)}

_GENERATION_BYTES = 16 * 2**20
_ROW_BYTES = 64  # A row counts for this much, since a sweep reads all of a generation's.


class Packer:
    """Replaces long text with references. Only the holder of the write lock may use it."""

    def __init__(self, last_id: int) -> None:
        self._next_id = last_id + 1
        self.start_generation()

    def start_generation(self) -> None:
        """Forget every text, as one must when some were deleted or were never committed."""
        self.generation = self._next_id
        self._next_id += 1  # The next generation gets another number even if this has no texts.
        self._references: dict[str | bytes, bytes] = {}
        self._size = 0
        self._unsaved: list[bytes] = []

    @property
    def is_full(self) -> bool:
        return self._size > _GENERATION_BYTES

    def attributes(self, attributes: Attributes) -> Attributes:
        """Return attributes that msgspec encodes as packed JSON."""
        return {
            key: self._string(value) if type(value) is str and len(value) >= LONG_TEXT else value
            for key, value in attributes.items()
        }

    def document(self, parts: list[bytes]) -> bytes:
        """Join a transcript's document, with a reference in place of every second part."""
        packed = parts.copy()
        packed[1::2] = self._references_to(parts[1::2])
        return b"".join(packed)

    def save(self, tables: Transaction, rows: int) -> None:
        """Insert the texts that are new since the last time, for so many rows."""
        self._size += rows * _ROW_BYTES
        texts, self._unsaved = self._unsaved, []
        ids = list(range(self._next_id - len(texts), self._next_id))
        tables.insert_columns("texts", {"id": ids, "text": texts}, {"generation": self.generation})

    def _string(self, text: str) -> Raw:
        # A prompt is one piece, and looking it up is quicker than trying to cut it.
        separator, pieces = ("", [text]) if text in self._references else in_pieces(text)
        return Raw(b'"%b"' % _escaped(separator).join(self._references_to(pieces)))

    def _references_to(self, pieces: list[str] | list[bytes]) -> list[bytes]:
        known = self._references.get
        return [known(piece) or self._add(piece) for piece in pieces]

    def _add(self, piece: str | bytes) -> bytes:
        """Give a new piece its id. A `str` is part of a JSON string, and `bytes` are JSON text."""
        self._unsaved.append(_escaped(piece) if isinstance(piece, str) else piece)
        reference = self._references[piece] = f"{TEXT_MARK}{self._next_id}{TEXT_MARK}".encode()
        self._next_id += 1
        self._size += len(piece) + ENTRY_BYTES
        return reference


def load_texts(tables: Transaction, values: Iterable[str]) -> dict[str, str]:
    """Return the texts to which these packed values refer, by id."""
    if not (ids := set[str]().union(*(value.split(TEXT_MARK)[1::2] for value in values))):
        return {}
    query = f"SELECT id::VARCHAR, text FROM internal.texts WHERE id {tables.in_list.numbers}"
    return dict(zip(*tables.columns(query, f"[{','.join(ids)}]").values(), strict=True))


def sweep(tables: Transaction, generation: int) -> None:
    """Delete the texts of a generation to which no row refers any more."""
    parts = " UNION ALL ".join(
        f"SELECT string_split({column}, chr(1)) AS parts FROM internal.{table}"
        " WHERE generation = $1"
        for table, columns in PACKED_COLUMNS.items()
        for column in columns
    )
    tables.cursor.execute(
        "DELETE FROM internal.texts WHERE generation = $1 AND id NOT IN ("
        f" SELECT DISTINCT unnest(parts[2:-1:2])::BIGINT FROM ({parts}) WHERE len(parts) > 1)",
        [generation],
    )
    tables.delete("unswept", "generation", [generation])


def _escaped(text: str) -> bytes:
    return json.encode(text)[1:-1]
