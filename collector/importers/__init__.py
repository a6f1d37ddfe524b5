"""Reads export files. Each format has one module, which yields spans."""
