"""The user's project: its settings, its YAML files and its code."""
