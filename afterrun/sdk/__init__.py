"""The decorator for an agent's tools. This package also installs by itself as `afterrun_sdk`.

It runs in production, so it needs only the standard library and imports little outside a trial. Its
imports are relative, since the same files serve under both names.
"""

from .marking import tool
from .trial import ToolError, in_trial

__all__ = ["ToolError", "in_trial", "tool"]
