// Plotly takes over a second to start. Until then this plain picture of the history stands in for it.

import { h } from "./dom.js";
import * as format from "./format.js";

function svg(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

export function sketch({ data, layout: { yaxis } }) {
  const values = data.flatMap(({ y }) => y);
  const [low, high, last] = [Math.min(...values), Math.max(...values), Math.max(1, ...data.flatMap(({ x }) => x))];
  const scale = yaxis.type === "log" ? Math.log : Number;
  const down = (y) => (scale(high) - scale(y)) / (scale(high) - scale(low) || 1);
  const paths = data.map(({ x, y, line, marker }) => {
    const step = (index) => (line && index ? `H${x[index] / last}V${down(y[index])}` : `M${x[index] / last} ${down(y[index])}h0`);
    const d = x.map((_, index) => step(index)).join("");
    return svg("path", { d, stroke: (line ?? marker).color, "stroke-width": line ? 2 : 6 });
  });
  const show = (y) => h("span", null, yaxis.tickformat ? `${(100 * y).toFixed(2)}%` : format.value(y));
  return h(
    "div.sketch.note",
    null,
    h("div", null, show(high), yaxis.title.text, show(low)),
    svg("svg", { viewBox: "0 0 1 1", preserveAspectRatio: "none" }, ...paths),
    h("div", null, h("span", null, "0"), "trial", h("span", null, format.value(last))),
  );
}
