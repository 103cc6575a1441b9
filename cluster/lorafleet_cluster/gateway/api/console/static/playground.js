// One prompt, and two models' answers side by side.

import { follow, get } from "./api.js";
import { afterTyping, facts, field, fill, h, heading, problem, select } from "./dom.js";
import { TIERS, duration } from "./format.js";
import { generate } from "./stream.js";

export function playground({ key, subject, signal }) {
  const panes = ["Left", "Right"].map((side, index) => pane(side, index, key, signal));
  panes[0].model.value = subject;
  const onkeydown = (event) => {
    if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) form.requestSubmit();
  };
  const prompt = h("textarea", { rows: 3, required: true, placeholder: "What is the sun?", onkeydown });
  const kind = select({}, [["chat", "A chat message"], ["text", "Text to continue"]]);
  const temperature = h("input", { type: "number", required: true, min: 0, max: 100, step: "any", value: 0 });
  const length = h("input", { type: "number", required: true, min: 1, value: 128 });
  const run = h("button.primary", { title: "Ctrl+Enter" }, "Run");
  const stop = h("button", { type: "button", disabled: true, onclick: () => running.abort() }, "Stop");
  let running;

  async function onsubmit(event) {
    event.preventDefault();
    if (run.disabled) return;
    running = new AbortController();
    const live = AbortSignal.any([signal, running.signal]);
    const order = {
      prompt: prompt.value,
      isChat: kind.value === "chat",
      temperature: temperature.valueAsNumber,
      max_tokens: length.valueAsNumber,
    };
    [run.disabled, stop.disabled] = [true, false];
    await Promise.all(panes.map((each) => each.answer(order, live)));
    [run.disabled, stop.disabled] = [false, true];
  }

  const form = h("form.stack", { onsubmit },
    h("div.card.prompt", {},
      field("Prompt", prompt),
      h("div.controls", {},
        field("Send as", kind), field("Temperature", temperature), field("Max tokens", length),
        h("span.spacer"), stop, run)),
    h("div.panes", {}, panes.map((each) => each.element)));
  const note = "Ask two adapters, versions or bases the same thing. These requests are billed like any others.";
  return [heading("h1", "Playground", note), form];
}

function pane(side, index, key, signal) {
  const [choices, foot] = [h("datalist", { id: `choices-${side}` }), h("div", { role: "status" })];
  const text = h("div.answer", { tabindex: 0, role: "region", "aria-label": `${side} answer` });
  const bases = key.adapter ? [] : key.bases;
  let isNew = true;
  const suggest = follow({
    signal,
    once: true,
    read: (live) => get("adapters", { search: model.value.split("@")[0] }, live),
    fail: (error) => fill(foot, problem(error)),
    draw: ({ adapters }) => {
      const names = adapters.flatMap(({ aliases }) => aliases.map((alias) => alias.name));
      fill(choices, [...names, ...bases].map((value) => h("option", { value })));
      if (isNew && !model.value) model.value = (index ? bases[0] : names[0] ?? bases[0]) ?? "";
      isNew = false;
    },
  });
  const suggestSoon = afterTyping(suggest);
  const model = h("input", {
    list: choices.id,
    required: index === 0,
    placeholder: "An adapter, NAME@VERSION or a base",
    spellcheck: "false",
    autocomplete: "off",
    onfocus: () => (isNew = false), // or a suggestion could land in the midst of typing
    oninput: suggestSoon,
  });

  async function answer(order, live) {
    fill(text);
    fill(foot);
    if (!model.value.trim()) return;
    const began = performance.now();
    const elapsed = () => duration((performance.now() - began) / 1000);
    const about = {};
    text.ariaBusy = true;
    try {
      for await (const chunk of generate({ ...order, model: model.value.trim() }, live)) {
        const [choice] = chunk.choices;
        const piece = choice?.delta?.content ?? choice?.text;
        const reasoning = choice?.delta?.reasoning_content;
        if (reasoning) (text.firstElementChild ?? text.appendChild(h("div.thought"))).append(reasoning);
        if (piece) text.append(piece);
        about.Model = chunk.model;
        about["First token"] ??= elapsed();
        about.Total = elapsed();
        about.Tokens = chunk.usage && String(chunk.usage.completion_tokens);
        if (chunk.served) about["Found in"] = TIERS[chunk.served.tier];
        if (chunk.served?.other_base) about["Trained on another base"] = chunk.served.other_base;
        if (choice?.finish_reason === "length") about.Ended = "At max tokens";
      }
      fill(foot, facts(about));
    } catch (error) {
      fill(foot, live.aborted ? facts({ ...about, Ended: "Stopped" }) : problem(error));
    }
    text.ariaBusy = false;
  }

  const element = h("section.card.pane", { "aria-label": side }, field(`${side} model`, model), choices, text, foot);
  return { element, model, answer };
}
