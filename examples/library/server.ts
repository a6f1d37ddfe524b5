// The agent's MCP server. Each tool calls the library's loan system at LOANS_URL.
import { McpServer } from "@modelcontextprotocol/sdk/server/mcp.js";
import { StdioServerTransport } from "@modelcontextprotocol/sdk/server/stdio.js";
import { z } from "zod";

async function loanSystem(method: string, path: string) {
  const response = await fetch(`${process.env.LOANS_URL}${path}`, { method });
  return { content: [{ type: "text" as const, text: await response.text() }], isError: !response.ok };
}

const server = new McpServer({ name: "loans", version: "1.0.0" });
const inputSchema = { loan_id: z.string().describe("The loan's id, such as L-204") };

server.registerTool(
  "get_loan",
  { description: "Shows a loan, with how many readers have reserved its book.", inputSchema },
  ({ loan_id }) => loanSystem("GET", `/loans/${encodeURIComponent(loan_id)}`),
);
server.registerTool(
  "renew_loan",
  { description: "Renews a loan for three more weeks.", inputSchema },
  ({ loan_id }) => loanSystem("POST", `/loans/${encodeURIComponent(loan_id)}/renewals`),
);

await server.connect(new StdioServerTransport());
