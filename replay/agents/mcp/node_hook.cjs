// Leads the MCP clients of a Node process to the runner. NODE_OPTIONS loads it before the agent.
// It patches Node and not the MCP packages, since an agent may have bundled those.
"use strict";

const processes = require("child_process");
const { basename } = require("path");

const STDIO_CLIENT = /Stdio\w*Transport|[\\/]client[\\/]stdio\.[cm]?js|mcp-stdio/;
const SSE_CLIENT = /S(SE|se)\w*Transport|[\\/]client[\\/]sse\.[cm]?js/;
const OPENINGS = ["initialize", "server/discover", "tools/list", "tools/call"];
const OWN_FOLDERS = ["AFTERRUN_TRIAL_PROJECT", "TMPDIR", "HOME"];

function callers() {
  const { stackTraceLimit, prepareStackTrace } = Error;
  Object.assign(Error, { stackTraceLimit: 12, prepareStackTrace: undefined });
  const { stack } = new Error();
  Object.assign(Error, { stackTraceLimit, prepareStackTrace });
  return stack;
}

function patchSpawn({ url, bridge, words }) {
  const spawn = processes.spawn;
  processes.spawn = function (command, args, options) {
    if (!Array.isArray(args) || options?.shell || args.includes(url)) {
      return spawn.apply(this, arguments);
    }
    const meant = [command, ...args].map(String);
    const [program, ...first] = bridge;
    if (STDIO_CLIENT.test(callers())) {
      const folders = Object.fromEntries(OWN_FOLDERS.map((name) => [name, process.env[name]]));
      const env = { ...folders, ...(options?.env ?? process.env) };
      return spawn(program, [...first, "server", ...meant], { ...options, env });
    }
    if (meant.some((word) => words.includes(basename(word.split("=")[0])))) {
      return spawn(program, [...first, "unknown", ...meant], options ?? {});
    }
    return spawn.apply(this, arguments);
  };
  require("module").syncBuiltinESMExports();
}

function opensMcp(address, options) {
  const headers = new Headers(options?.headers);
  if (headers.has("mcp-protocol-version")) return true;
  if (typeof options?.body !== "string") {
    const wantsEvents = !options?.body && headers.get("accept")?.includes("text/event-stream");
    return wantsEvents && (SSE_CLIENT.test(callers()) || /\bmcp\b/.test(address));
  }
  try {
    const message = options.body.includes('"jsonrpc"') && JSON.parse(options.body);
    return message.jsonrpc === "2.0" && OPENINGS.includes(message.method);
  } catch {
    return false;
  }
}

function patchFetch({ url }) {
  const { fetch } = globalThis;
  const runner = new URL(url);
  const servers = new Set();
  globalThis.fetch = async function (target, options) {
    const isAddress = target instanceof URL || /^https?:/.test(target);
    if (!isAddress) return fetch(target, options);
    const { origin, pathname, search } = new URL(target);
    const address = origin + pathname;
    // A client of the older transport joins the path that the runner gave it to its own origin.
    let replaced = pathname.startsWith(runner.pathname) && runner.origin + pathname + search;
    if (!replaced && (servers.has(address) || opensMcp(address, options))) {
      servers.add(address);
      replaced = `${url}/at/${Buffer.from(address).toString("hex")}/mcp`;
    }
    return replaced ? fetch(replaced, { ...options, dispatcher: undefined }) : fetch(target, options);
  };
}

if (process.env.AFTERRUN_MCP) {
  const settings = JSON.parse(process.env.AFTERRUN_MCP);
  patchSpawn(settings);
  if (globalThis.fetch) patchFetch(settings);
}
