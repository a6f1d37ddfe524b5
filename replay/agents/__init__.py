"""The kinds of agent that a trial can run."""
