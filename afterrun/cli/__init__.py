"""The `afterrun` command: its arguments and what it prints.

Each module holds the commands for one activity, and `main.py` lists them all. The work itself is
done by `afterrun.workflows` or the API. A command's docstring is its help text.
"""
