"""The store as Delta tables that many processes share. It needs the extra `scale`."""
