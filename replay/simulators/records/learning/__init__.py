"""Tool rules from recorded calls, with no model in the loop."""
