agent: agent:answer
