// One streamed answer, through the OpenAI API like any other client's.

import { send } from "./api.js";

/** Yields its chunks. A model that has no chat template continues the prompt as plain text. */
export async function* generate({ prompt, isChat, ...options }, signal) {
  const body = { ...options, stream: true, stream_options: { include_usage: true } };
  const post = (path, input) => send(path, { method: "POST", body: { ...body, ...input }, signal });
  const complete = () => post("/v1/completions", { prompt });
  const chat = () =>
    post("/v1/chat/completions", { messages: [{ role: "user", content: prompt }] }).catch((error) => {
      if (error.message.includes("has no chat template")) return complete();
      throw error;
    });
  const response = await (isChat ? chat() : complete());

  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unread = "";
  for (;;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new Error("The connection was lost before the answer ended.");
    const events = (unread + value).split("\n\n");
    unread = events.pop();
    for (const data of events.map((event) => event.slice("data: ".length))) {
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
}
