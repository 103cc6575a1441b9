// A chart of a few series over time. Its legend gives the values under the pointer.

import { fill, h } from "./dom.js";

/** `series` maps a point's field to its label. `isStacked` draws bars rather than lines. */
export function chart({ title, series, format, tick = format, isStacked = false }) {
  const names = Object.keys(series);
  const [legend, scale, times] = [h("div.legend"), h("div.scale"), h("div.times")];
  const drawing = h("svg", { viewBox: "0 0 100 100", preserveAspectRatio: "none", "aria-hidden": true });
  const cursor = h("div.cursor", { hidden: true });
  let data = null;
  let pointed = null;

  function read() {
    const point = data.points[pointed] ?? data.overall;
    fill(legend, names.map((name, index) =>
      h(`span.series-${index}`, {},
        h("strong", {}, format(point[name])),
        h("span.swatched", {}, series[name]))));
    const [first, last] = [data.points[0], data.points.at(-1)].map((end) => data.when(end.time));
    fill(times, (pointed === null ? [first, last] : [data.when(point.time)]).map((t) => h("span", {}, t)));
    cursor.hidden = pointed === null;
    cursor.style.left = `${((pointed + 0.5) / data.points.length) * 100}%`;
  }

  function point(event) {
    if (!data) return;
    const { left, width } = drawing.getBoundingClientRect();
    const index = Math.floor(((event.clientX - left) / width) * data.points.length);
    pointed = event.type === "pointermove" && data.points[index] ? index : null;
    read();
  }

  /** `overall` is what the legend shows at rest, and `when` spells a point's time. */
  function draw(points, overall, when) {
    data = { points, overall, when };
    const values = points.map((each) => names.map((name) => each[name]));
    const most = Math.max(...(isStacked ? values.map(sum) : values.flat()));
    const top = roundUp(most || 1);
    const heights = values.map((each) => each.map((v) => (v === null ? null : (100 * v) / top)));
    fill(drawing, names.map((_, index) => (isStacked ? bars : line)(heights, index)).reverse());
    fill(scale, [top, top / 2].map((value) => h("div", {}, h("span", {}, most > 0 && tick(value)))));
    read();
  }

  const plot = h("div.plot", { onpointermove: point, onpointerleave: point }, scale, drawing, cursor);
  return { element: h("figure.card.chart", {}, h("figcaption", {}, title), legend, plot, times), draw };
}

const sum = (numbers) => numbers.reduce((a, b) => a + b, 0);

function roundUp(value) {
  const unit = 10 ** Math.floor(Math.log10(value));
  return unit * [1, 2, 4, 6, 8, 10].find((step) => step * unit >= value);
}

/** It breaks where there is no value. A lone point is a stroke of no length, which is a dot. */
function line(heights, index) {
  const runs = [[]];
  heights.forEach((point, at) => {
    if (point[index] === null) runs.push([]);
    else runs.at(-1).push([((at + 0.5) * 100) / heights.length, 100 - point[index]]);
  });
  if (heights.every((point) => !point[index])) return null;
  return runs.filter((run) => run.length).map((run) => {
    const d = `M${run.join("L")}h0`;
    return [
      index === 0 && h("path.area.series-0", { d: `${d}V100H${run[0][0]}Z` }),
      h(`path.line.series-${index}${run.length > 1 ? "" : ".dot"}`, { d }),
    ];
  });
}

function bars(heights, index) {
  const width = 100 / heights.length;
  const shapes = heights.map((point, at) => {
    const foot = 100 - sum(point.slice(0, index));
    return `M${(at + 0.15) * width},${foot}v${-point[index]}h${0.7 * width}V${foot}Z`;
  });
  return h(`path.bars.series-${index}`, { d: shapes.join("") });
}
