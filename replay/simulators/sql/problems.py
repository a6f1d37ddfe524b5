"""The ways in which a statement can end without rows."""

from typing import Literal

ErrorKind = Literal[
    "no_table", "no_column", "ambiguous", "unique", "not_null", "foreign_key", "check", "syntax"
]


class Unseen(Exception):
    """Raised when what is known does not decide a statement. It may name what is missing."""

    def __init__(self, cause: str, table: str = "", columns: tuple[str, ...] = ()) -> None:
        super().__init__(cause)
        self.table, self.columns = table, columns


class Refused(Exception):
    """Raised when the real database would refuse a statement, which then changes nothing."""

    def __init__(self, kind: ErrorKind, name: str = "") -> None:
        super().__init__(kind, name)
        self.kind, self.name = kind, name
