"""The `afterrun` command."""
