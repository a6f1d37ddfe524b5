"""State, and how rules, recordings and the user's code answer calls from it."""
