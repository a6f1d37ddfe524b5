agent: {command: [node, agent.mjs]}
