"""Tools that take a list of records or of keys, so that one call stands for several."""
