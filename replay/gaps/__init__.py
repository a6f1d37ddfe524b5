"""Closes the gaps that traces leave: from a real backend, or with a simulator that is written."""
