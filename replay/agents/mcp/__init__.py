"""Replaces an agent's MCP servers by the trial's environment, for `intercept: mcp`.

`redirection` leads the agent's clients to the runner, where `session` answers them. `servers` says
which server a client meant, and `catalog` which tools that server has. `adapter` joins them to any
kind of agent. The two hooks and `ask_server` run inside the sandbox.
"""
