"""Graders that ask a model for their verdict."""
