"""Runs an agent in a process of its own, and guards its connections.

`process` is the runner's side. The other modules run inside a trial's process or the fork server,
so they import as little as they can.
"""
