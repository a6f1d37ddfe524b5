"""Passes an agent's tool calls to simulators, and merges their outcomes."""
