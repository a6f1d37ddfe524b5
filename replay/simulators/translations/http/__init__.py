"""Splits a generic HTTP tool into one record tool for each method and route."""
