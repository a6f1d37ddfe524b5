"""Simulators stand in for an agent's real tools."""
