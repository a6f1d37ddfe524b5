"""Runs an agent in a process of its own, and guards its connections."""
