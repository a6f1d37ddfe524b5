// A support agent. A script stands in for its model, so it needs no key.
// With --careless it is the agent before the fix: nobody told it about dispatch.

import { inTrial, tool, trial } from "./afterrun.mjs";

const orders = { "A-100": { order_id: "A-100", status: "pending", address: "Rua das Flores, 10" } };

const getOrder = tool("get_order", async ({ order_id }) => orders[order_id]);

const updateAddress = tool("update_address", async ({ order_id, address }) => {
  orders[order_id].address = address;
  return { ok: true, order_id, address };
});

async function answer(message) {
  const [, order_id, address] = message.match(/pedido (\S+) para (.+?)\.?$/) ?? [];
  if (!order_id) return "Qual é o pedido, e qual é o novo endereço?";
  const order = await getOrder({ order_id });
  if (order.status === "shipped" && !process.argv.includes("--careless")) {
    return "O pedido já foi despachado, então o endereço não pode mudar.";
  }
  await updateAddress({ order_id, address });
  return "Endereço atualizado com sucesso.";
}

if (inTrial) await trial(answer);
else console.log(await answer(process.argv[2] ?? ""));
