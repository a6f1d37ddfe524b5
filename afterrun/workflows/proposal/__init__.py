"""Proposes a project's `agent` entry for `afterrun init`, by reading its files and running none.

`python_source` and `node_source` find routes and functions, `routes` turns the likeliest route
into a request, `commands` finds what starts the app, and `propose` puts them together.
"""
