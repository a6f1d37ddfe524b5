# `afterrun init` proposes these lines. The app knows nothing of them.
agent:
  start: [python, -m, uvicorn, "app:app", --port, "{port}"]
  url: http://127.0.0.1:{port}/chat
  body: {message: "{input}", conversation_id: "{reply.conversation_id}"}
  answer: reply
intercept: model
