"""The data types that every part of Afterrun shares, and pure functions on them.

Nothing here does I/O. A trial's own process imports `values`, `spans` and `provider_errors`, so
those must stay quick to import.
"""
