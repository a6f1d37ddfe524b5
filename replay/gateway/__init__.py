"""Stands between an agent and its model's provider, and answers tool calls there.

This is `intercept: model`. When a reply calls a tool of the environment, the gateway answers the
call and asks the model again, so the agent never runs that tool. Such a call is *hidden*.
"""
