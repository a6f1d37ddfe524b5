"""Task files and harness files."""
