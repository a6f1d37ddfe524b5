"""Runs trials, grades them, applies the gate and writes reports."""
