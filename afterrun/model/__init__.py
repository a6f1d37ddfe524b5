"""The plain data that every part shares. Nothing here does I/O."""
