"""Stores spans, transcripts and grades in one DuckDB file or in a lake, and queries them."""
