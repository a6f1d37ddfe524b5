// One turn of an agent on an official SDK or the AI SDK. The first argument says which.
import { readFileSync } from "node:fs";
import { z } from "zod";

const { input, history } = JSON.parse(readFileSync(0, "utf8"));
const names = ["get_order", "update_address", "transfer_to_billing"];
const parameters = { type: "object" as const };
const model = "scripted";
const texts = history.filter((one: any) => one.role !== "tool" && one.content);
const said: any[] = [...texts, { role: "user", content: input }];

function run(name: string): string {
  // The other tools stand for production.
  return name === "transfer_to_billing" ? "Transferred." : process.exit(9);
}

const agents: Record<string, () => Promise<string>> = {
  async chat() {
    const client = new (await import("openai")).OpenAI();
    const tools: any = names.map((name) => ({
      type: "function",
      function: { name, parameters, function: () => run(name) },
    }));
    const messages = [...history, said.at(-1)];
    const loop = client.chat.completions.runTools({ model, messages, tools, stream: true });
    return (await loop.finalContent()) ?? "";
  },

  async responses() {
    const client = new (await import("openai")).OpenAI();
    const tools: any = names.map((name) => ({ type: "function", name, parameters }));
    let asked: any = { input: said };
    for (;;) {
      const reply = await client.responses.stream({ model, tools, ...asked }).finalResponse();
      const calls = reply.output.filter((item) => item.type === "function_call");
      if (!calls.length) return reply.output_text;
      const type = "function_call_output";
      const results = calls.map(({ call_id, name }) => ({ type, call_id, output: run(name) }));
      asked = { input: results, previous_response_id: reply.id };
    }
  },

  async messages() {
    const client = new (await import("@anthropic-ai/sdk")).Anthropic();
    const tools = names.map((name) => ({ name, input_schema: parameters }));
    for (;;) {
      const stream = client.messages.stream({ model, max_tokens: 500, messages: said, tools });
      const { content } = await stream.finalMessage();
      const calls = content.filter((block) => block.type === "tool_use");
      if (!calls.length) return stream.finalText();
      const type = "tool_result";
      const results = calls.map(({ id, name }) => ({ type, tool_use_id: id, content: run(name) }));
      said.push({ role: "assistant", content }, { role: "user", content: results });
    }
  },

  async ai() {
    const { stepCountIs, streamText, tool } = await import("ai");
    const { openai } = await import("@ai-sdk/openai");
    const inputSchema = z.looseObject({});
    const tools = names.map((name) => [name, tool({ inputSchema, execute: () => run(name) })]);
    const settings = { tools: Object.fromEntries(tools), stopWhen: stepCountIs(5) };
    return streamText({ model: openai(model), messages: said, ...settings }).text;
  },
};

console.log(await agents[process.argv[2]]());
