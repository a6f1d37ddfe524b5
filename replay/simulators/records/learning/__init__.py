"""Learns tool rules from recorded calls, without using a model. `learn.learn` is the way in."""
