"""Statistics, as pure functions that neither read nor write anything."""
