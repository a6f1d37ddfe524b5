"""Keeps the store in Delta tables that many processes share. It needs the extra `scale`."""
