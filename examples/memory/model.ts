// A scripted model, so that no key is needed. It understands "NAME has moved to CITY."
import { createServer } from "node:http";
import type { AddressInfo } from "node:net";
import { json } from "node:stream/consumers";

type Message = { role: string; content: string };

// It only adds the new city, unless its instructions speak of outdated notes.
function nextMessage([instructions, request, ...rest]: Message[]) {
  const [, name, city] = request.content.match(/(.+) has moved to (.+)\./) ?? [];
  if (!name) return { content: "Who has moved, and where to?" };
  const results = rest.filter(({ role }) => role === "tool").map(({ content }) => content);
  const outdated = [...new Set(results[0]?.match(/Lives in [^"\\]+/g))];
  const removal = { deletions: [{ entityName: name, observations: outdated }] };
  const calls = [
    ["search_nodes", { query: name }],
    ...(/outdated/i.test(instructions.content) ? [["delete_observations", removal]] : []),
    ["add_observations", { observations: [{ entityName: name, contents: [`Lives in ${city}`] }] }],
    ["open_nodes", { names: [name] }],
  ];
  if (results.length < calls.length) {
    const [tool, input] = calls[results.length];
    const call = { name: tool, arguments: JSON.stringify(input) };
    return { tool_calls: [{ id: `call-${results.length}`, type: "function", function: call }] };
  }
  const noted = [...new Set(results.at(-1)?.match(/Lives in [^"\\]+/g))];
  return { content: `My notes on ${name} now say: ${noted.join("; ")}.` };
}

const server = createServer(async (request, response) => {
  const message = nextMessage(((await json(request)) as { messages: Message[] }).messages);
  const finish_reason = "tool_calls" in message ? "tool_calls" : "stop";
  const choices = [{ index: 0, finish_reason, message: { role: "assistant", ...message } }];
  const completion = { id: crypto.randomUUID(), model: "scripted", choices };
  response.writeHead(200, { "Content-Type": "application/json" }).end(JSON.stringify(completion));
}).listen(Number(process.argv[2] ?? 4011), "127.0.0.1", () => {
  console.log(`OPENAI_BASE_URL=http://127.0.0.1:${(server.address() as AddressInfo).port}`);
});
