import { anthropic } from "@ai-sdk/anthropic";
import { openai } from "@ai-sdk/openai";
import { generateText, stepCountIs, streamText, tool } from "ai";
import { z } from "zod";

const models = { chat: openai.chat("m"), responses: openai("m"), messages: anthropic("m") };
const model = models[process.argv.at(-1)];
const user = (content) => ({ role: "user", content });
const tools = {
  add: tool({
    inputSchema: z.object({ a: z.number(), b: z.number() }),
    execute: ({ a, b }) => a + b,
  }),
  now: tool({ inputSchema: z.object({}), execute: () => "noon" }),
};

const first = await generateText({ model, prompt: "one" });
const messages = [user("one"), ...first.response.messages, user("two")];
const second = await generateText({ model, messages });
const withTools = streamText({ model, tools, prompt: "tools", stopWhen: stepCountIs(3) });

const stream = { thinking: "", text: "" };
for await (const part of streamText({ model, prompt: "stream" }).fullStream) {
  if (part.type === "error") throw part.error;
  if (part.type === "reasoning-delta") stream.thinking += part.text;
  if (part.type === "text-delta") stream.text += part.text;
}

const cut = await generateText({ model, prompt: "cut", headers: { "X-Deadline": "60s" } });
const seen = {
  turns: [first.text, second.text],
  tools: await withTools.text,
  stream,
  cut: cut.text,
  prompt_tokens: cut.usage.inputTokens,
};
console.log(JSON.stringify(seen));
