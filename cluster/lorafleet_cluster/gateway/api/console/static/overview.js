// Load and latency, above the map.

import { follow, get } from "./api.js";
import { chart } from "./chart.js";
import { fill, h, heading, problem, select } from "./dom.js";
import { clock, duration, short } from "./format.js";
import { placement } from "./placement.js";

const latency = (title, name) =>
  ({ title, format: duration, series: { [`${name}_p50`]: "median", [`${name}_p95`]: "p95" } });

const CHARTS = [
  { title: "Requests a second", format: short, series: { requests: "all", failures: "failed" } },
  { title: "Tokens a second", format: short, series: { output_tokens: "output", prompt_tokens: "prompt" } },
  latency("Time to first token", "first_token"),
  latency("Total time", "total"),
];

export function overview({ key, signal }) {
  const charts = CHARTS.map(chart);
  const trouble = h("div");
  const refresh = follow({
    signal,
    read: (live) => get("load", { step: step.value }, live),
    fail: (error) => fill(trouble, problem(error)),
    draw: ({ points, overall }) => {
      fill(trouble);
      for (const each of charts) each.draw(points, overall, clock);
    },
  });
  const step = select({ "aria-label": "Period", onchange: refresh }, [
    [5, "Last 5 minutes"],
    [60, "Last hour"],
  ]);
  const whose = key.is_operator ? "All tenants'" : "Your";
  return [
    heading("h1", "Overview", `${whose} requests, through every gateway.`, step),
    trouble,
    h("div.charts", {}, charts.map((each) => each.element)),
    placement({ key, signal }),
  ];
}
