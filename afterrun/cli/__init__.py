"""The `afterrun` command: its arguments and what it prints.

Each module holds the commands for one activity, and `main.py` lists them all. The work itself is
done by `afterrun.workflows` or the API. A command's docstring is its help text.
"""

from contextlib import suppress

# Some of conda's builds of SQLite need a newer C++ library than pyarrow loads, so they go first.
with suppress(ImportError):
    import sqlite3  # noqa: F401
