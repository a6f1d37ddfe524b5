"""Real tools on a copy: gives each trial its own copy of a task's fixture, and reads the change."""
