"""`afterrun.tool`. This runs in production, so it imports next to nothing until a trial."""

from afterrun.wrapping.decorator import tool
from afterrun.wrapping.trial import TRIAL_URL, in_trial, tell_runner

__all__ = ["TRIAL_URL", "in_trial", "tell_runner", "tool"]
