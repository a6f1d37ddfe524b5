"""Checks that tasks test what they are meant to, makes their twins, and graduates them."""
