// This file is only type-checked. It shows that index.d.ts fits a real BullMQ queue, and that the source fits index.d.ts.
import { FlowProducer, Queue } from "bullmq";
import { admit, Client, guard, guardPublish, ThrottledError } from "dlqd-client";
import { Client as SourceClient } from "../src/client.js";
import { ThrottledError as SourceError } from "../src/gates.js";

export const source: [typeof Client, typeof ThrottledError] = [SourceClient, SourceError];

const orders = guard(new Queue<{ schema: number }, void, "ship">("orders"), { version: (data) => data.schema });
await orders.add("ship", { schema: 2 });
// @ts-expect-error The queue keeps its types.
await orders.add("bill", { schema: 2 });
new Client({ mode: "throw" }).guard(new Queue("untyped"));
const flows = guard(new FlowProducer(), { version: (data) => data.schema, deferMs: 60_000 });
await flows.add({ name: "ship", queueName: "orders" });

const sendOrPark = guardPublish(
  (size: number) => size,
  { queue: "orders" },
  { park: async (size) => `parked ${size}` },
);
export const outcome: number | string = await sendOrPark(1);

const send = guardPublish(
  (topic: string, size: number) => Promise.resolve(topic.length + size),
  (topic) => ({ queue: topic }),
);
export const sent: number = await send("orders", 1);

try {
  // @ts-expect-error There is no mode that drops jobs.
  await admit({ queue: "orders" }, { mode: "drop" });
} catch (error) {
  if (error instanceof ThrottledError) console.log(error.lease.admit.toFixed(2));
}
