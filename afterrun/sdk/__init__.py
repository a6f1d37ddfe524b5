"""The marks for tools and retrievers. This package also installs by itself as `afterrun_sdk`.

It runs in production, so it needs only the standard library and imports little outside a trial. Its
imports are relative, since the same files serve under both names.
"""

from .marking import tool
from .retrieving import retriever
from .trial import ToolError, in_trial

__all__ = ["ToolError", "in_trial", "retriever", "tool"]
