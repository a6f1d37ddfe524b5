"""Runs trials, grades them, applies the gate and writes reports.

It does not know the kinds of agent. The caller hands it a `runner.AgentAdapter`.
"""
