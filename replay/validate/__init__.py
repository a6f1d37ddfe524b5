"""Whether a task tests what it means to, its counter-case, and its move between suites."""
