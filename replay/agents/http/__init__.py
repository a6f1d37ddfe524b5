"""Runs an agent that is a web app.

`adapter` leads a trial. `app` starts the app and sends it requests, `requests` fills in their
placeholders, `replies` finds the answer, and `errors` finds out why there was none.
"""
