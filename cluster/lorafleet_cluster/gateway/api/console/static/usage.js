// Metered tokens, over time and by adapter.

import { follow, get } from "./api.js";
import { chart } from "./chart.js";
import { empty, fill, h, heading, problem, select, table } from "./dom.js";
import { short, whole } from "./format.js";

const COUNTERS = { requests: "Requests", prompt_tokens: "Prompt tokens", output_tokens: "Output tokens" };

export function usage({ key, signal }) {
  const body = h("div.stack");
  const refresh = follow({
    signal,
    once: true,
    read: (live) => get("usage", { period: period.value, tenant: tenant.value.trim() }, live),
    fail: (error) => fill(body, problem(error)),
    draw: (data) => fill(body, data.rows.length
      ? [charts(data.points, ["hours", "day"].includes(period.value)), rows(data, key)]
      : empty("No usage in this period", "Tokens are counted as they are sent.")),
  });
  const tenant = h("input", { type: "search", placeholder: "All tenants", "aria-label": "Tenant", onchange: refresh });
  const period = select({ "aria-label": "Period", onchange: refresh }, [
    ["hours", "Last 3 hours"],
    ["day", "Last 24 hours"],
    ["week", "Last 7 days"],
    ["month", "Last 30 days"],
  ]);
  period.value = "day";
  const note = "What the ledger has metered, by UTC hour and day.";
  return [heading("h1", "Usage", note, key.is_operator && tenant, period), body];
}

function charts(points, isByHour) {
  const total = (name) => [name, points.reduce((sum, point) => sum + point[name], 0)];
  const overall = Object.fromEntries(Object.keys(COUNTERS).map(total));
  const when = (time) => new Date(time * 1000).toISOString().slice(0, isByHour ? 16 : 10).replace("T", " ");
  const made = [
    { title: "Tokens", series: { output_tokens: "output", prompt_tokens: "prompt" } },
    { title: "Requests", series: { requests: "billed" } },
  ].map((each) => chart({ ...each, format: whole, tick: short, isStacked: true }));
  for (const each of made) each.draw(points, overall, when);
  return h("div.charts.pair", {}, made.map((each) => each.element));
}

function rows({ rows, num_rows }, key) {
  const columns = [
    key.is_operator && ["Tenant", (row) => row.tenant],
    ["Adapter", (row) => (row.adapter ? h("strong", {}, row.adapter) : h("span.muted", {}, "The base alone"))],
    ["Base", (row) => row.base, "minor"],
    rows.some((row) => row.is_batch) && ["Kind", (row) => (row.is_batch ? "Batch" : "Interactive")],
    ...Object.entries(COUNTERS).map(([name, title]) => [title, (row) => whole(row[name]), "number"]),
  ];
  return [
    table("Usage by adapter", columns, rows),
    num_rows > rows.length && h("p.muted", {},
      `The ${rows.length} with the most tokens, of ${whole(num_rows)}. `,
      h("code", {}, "lorafleet usage"), " lists all."),
  ];
}
