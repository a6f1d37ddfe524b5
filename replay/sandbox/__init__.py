"""Runs an agent in a sandbox that the operating system enforces.

`process`, `policy`, `hiding`, `providers` and `mechanisms` run in the runner. `supervisor` is the
parent of each trial's process, and uses `files`, `writes`, `network`, `sockets`, `proxy` and
`tree`. `python_trial` runs inside the trial. All but the first group import as little as they can.
"""
