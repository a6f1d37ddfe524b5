"""The DuckDB file: its tables and views, the one writer, and guarded SQL."""
