"""The mark for an agent's tools, which also installs by itself as `afterrun_sdk`.

It runs in production, so it needs only the standard library and imports little until a trial.
Its imports are relative, since the same files serve under both names.
"""

from .marking import tool
from .trial import ToolError, in_trial

__all__ = ["ToolError", "in_trial", "tool"]
