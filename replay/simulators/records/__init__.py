"""The simulator for tools that work on records by key. Start with simulator.py."""
