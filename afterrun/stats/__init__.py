"""Statistics. Nothing here reads or writes anything."""
