"""Simulators stand in for an agent's tools. Start with protocol.py, then registry.py."""
