"""Reads results that are text as plain data, and writes data back in the same form."""
