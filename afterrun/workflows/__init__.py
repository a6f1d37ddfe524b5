"""The work of the long commands. The CLI and the pytest plugin call these modules."""

from collections.abc import Callable

Progress = Callable[[int, int], None]
"""A callback that is told how many steps are done, and how many there are in all."""
