"""What every command starts with."""

import sys
import time
from datetime import UTC, datetime
from typing import Any

import click

from afterrun.cli.output import divert_prints


class Command(click.Command):
    """Commands import what they need as they run, so that `--help` answers at once."""

    def invoke(self, context: click.Context) -> Any:
        divert_prints()
        _keep_arrow_from_pandas()
        return super().invoke(context)


def _keep_arrow_from_pandas() -> None:
    """Arrow looks for pandas once, on first use. Finding it costs 50 MB and half a second."""
    if "pandas" not in sys.modules:
        import pyarrow

        sys.meta_path.insert(0, finder := _NoPandas())
        pyarrow.array([datetime.now(UTC)]).to_pylist()
        sys.meta_path.remove(finder)


class _NoPandas:
    def find_spec(self, name: str, *_: object, **__: object) -> None:
        if name == "pandas":
            raise ModuleNotFoundError(name)


def wait_for_interrupt() -> None:
    """Sleep in short steps, since a signal that comes just before one, or that another thread
    receives, is handled only after it."""
    while True:
        time.sleep(0.2)
