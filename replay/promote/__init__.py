"""A transcript to a task, with proof of whether the recorded behaviour fails it."""
