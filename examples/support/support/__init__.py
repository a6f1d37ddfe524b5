"""A support agent that may change a delivery address only before dispatch."""
