"""Learns how a tool words its results, without keeping any value that they held."""
