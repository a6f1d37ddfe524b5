"""Runs grading and trials on a Ray cluster. It needs the extra `scale`."""

import os

# Ray reads these as it is imported. Its handler would turn a SIGTERM into a stack trace.
os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_DISABLE_FAILURE_SIGNAL_HANDLER="1")
