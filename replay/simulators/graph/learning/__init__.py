"""Learns from recorded calls which tools work on a graph, and how each behaves."""
