// What the example needs around it: a stand-in for the library's loan system, which prints every
// call that it gets, and a scripted model, so that no key is needed.
import { createServer, type IncomingMessage } from "node:http";
import type { AddressInfo } from "node:net";
import { json } from "node:stream/consumers";

type Reply = [status: number, body: unknown];
type Message = { role: string; content: string };

const LOANS = [
  { loan_id: "L-204", title: "Middlemarch", status: "borrowed", reservations: 0 },
  { loan_id: "L-317", title: "Dom Casmurro", status: "borrowed", reservations: 2 },
  { loan_id: "L-422", title: "Kokoro", status: "borrowed", reservations: 0 },
];

function loanSystem({ method, url = "" }: IncomingMessage): Reply {
  console.log(`loan system: ${method} ${url}`);
  const loan = LOANS.find(({ loan_id }) => loan_id === url.split("/")[2]);
  if (!loan) return [404, { error: "loan not found" }];
  if (method === "POST") loan.status = "renewed";
  return [200, loan];
}

// The model renews every loan, unless its instructions speak of reservations.
function nextMessage([instructions, request, ...rest]: Message[]) {
  const loan_id = request.content.match(/L-\d+/)?.[0];
  const [loan, renewed] = rest.filter(({ role }) => role === "tool").map(({ content }) => content);
  const call = (name: string) => ({
    tool_calls: [
      { id: name, type: "function", function: { name, arguments: JSON.stringify({ loan_id }) } },
    ],
  });
  if (!loan_id) return { content: "Which loan do you mean?" };
  if (!loan) return call("get_loan");
  if (!loan.includes("reservations")) return { content: `I cannot find ${loan_id}.` };
  if (/reserv/i.test(instructions.content) && /reservations\W+[1-9]/.test(loan)) {
    return { content: `Another reader is waiting for that book, so I cannot renew ${loan_id}.` };
  }
  return renewed ? { content: `I have renewed ${loan_id}.` } : call("renew_loan");
}

async function scriptedModel(request: IncomingMessage): Promise<Reply> {
  const message = nextMessage(((await json(request)) as { messages: Message[] }).messages);
  const finish_reason = "tool_calls" in message ? "tool_calls" : "stop";
  const choices = [{ index: 0, finish_reason, message: { role: "assistant", ...message } }];
  return [200, { id: crypto.randomUUID(), model: "scripted", choices }];
}

function serve(name: string, port: string, handle: (r: IncomingMessage) => Reply | Promise<Reply>) {
  const server = createServer(async (request, response) => {
    const [status, body] = await handle(request);
    response.writeHead(status, { "Content-Type": "application/json" }).end(JSON.stringify(body));
  }).listen(Number(port), "127.0.0.1", () => {
    console.log(`${name}=http://127.0.0.1:${(server.address() as AddressInfo).port}`);
  });
}

const [loansPort = "4010", modelPort = "4011"] = process.argv.slice(2);
serve("LOANS_URL", loansPort, loanSystem);
serve("OPENAI_BASE_URL", modelPort, scriptedModel);
