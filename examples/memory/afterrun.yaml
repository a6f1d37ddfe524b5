agent:
  start: [node, --import, tsx, agent.ts]
  url: http://127.0.0.1:{port}/chat
  body: {message: "{input}"}
  answer: reply
intercept: mcp
