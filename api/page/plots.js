import { request } from "./api.js";
import { h } from "./dom.js";

const PLOTS = [
  ["history", "History", "Appears once a trial has a score."],
  ["curves", "Learning curves", "Appear once a trial has a score."],
  ["importance", "Parameter importance", "Appears once a few trials have ended."],
  ["confusion", "Confusion matrix, test split", "Appears when a classifier has been confirmed and tested."],
  ["parallel", "Parallel coordinates", "Appear once a trial with searched parameters is complete."],
];
const CONFIG = { responsive: true, displaylogo: false, modeBarButtons: [["toImage", "resetScale2d"]] };
const dark = matchMedia("(prefers-color-scheme: dark)");
let loading;

function plotly() {
  loading ??= new Promise((resolve, reject) => {
    const onerror = () => ((loading = undefined), reject(new Error("Plotly did not load")));
    document.head.append(h("script", { src: "static/plotly.js", onload: () => resolve(window.Plotly), onerror }));
  });
  return loading;
}

/** Draws in the page's colours. `uirevision` keeps the reader's zoom when new data arrives. */
export async function draw(element, { data, layout }) {
  const style = getComputedStyle(document.body);
  const colour = (name) => style.getPropertyValue(name).trim();
  const axis = { gridcolor: colour("--line"), zerolinecolor: colour("--line"), automargin: true };
  const logTicks = layout.yaxis?.type === "log" && { nticks: 4, minorloglabels: "complete" };
  if (data[0].type === "heatmap") data[0].colorscale = [[0, colour("--hover")], [1, "#2563eb"]];
  const themed = {
    ...layout,
    title: undefined,
    uirevision: true,
    paper_bgcolor: "transparent",
    plot_bgcolor: "transparent",
    font: { family: style.fontFamily, size: 12, color: colour("--text") },
    margin: { l: 50, r: 10, t: 12, b: 42 },
    xaxis: { ...layout.xaxis, ...axis },
    yaxis: { ...layout.yaxis, ...axis, ...logTicks },
  };
  await (await plotly()).react(element, data, themed, CONFIG);
}

/** `refresh(version)` redraws the plots that are in view, if the study has changed since they were drawn. */
export function plotsPanel(path, signal, onTrial) {
  let version;
  const plots = PLOTS.map(([kind, title, absent]) => {
    const canvas = h("div.plot", { hidden: true });
    const note = h("p.empty.plot", null, "Loading…");
    return { kind, absent, canvas, note, card: h(`section.card.${kind}`, null, h("h2", null, title), canvas, note) };
  });

  async function update(plot) {
    if (!plot.inView || plot.busy || plot.version === version || signal.aborted) return;
    const wanted = version;
    plot.busy = true;
    try {
      const [response] = await Promise.all([request(`${path}/plots/${plot.kind}`), plotly()]);
      const text = await response.text();
      if (text !== plot.text && !signal.aborted) await show(plot, JSON.parse(text));
      Object.assign(plot, { text, version: wanted });
    } catch (error) {
      plot.note.textContent = error.message;
    } finally {
      plot.busy = false;
    }
  }

  async function show(plot, figure) {
    plot.note.textContent = plot.absent;
    [plot.canvas.hidden, plot.note.hidden] = [!figure, Boolean(figure)];
    if (!figure) return;
    const isNew = !plot.canvas.on;
    await draw(plot.canvas, figure);
    if (isNew && plot.kind === "history") plot.canvas.on("plotly_click", ({ points }) => onTrial(points[0].x));
  }

  const observer = new IntersectionObserver((entries) => {
    for (const entry of entries) {
      const plot = plots.find(({ card }) => card === entry.target);
      plot.inView = entry.isIntersecting;
      update(plot);
    }
  });
  plots.forEach(({ card }) => observer.observe(card));
  const redraw = () => plots.forEach((plot) => plot.text && show(plot, JSON.parse(plot.text)));
  dark.addEventListener("change", redraw, { signal });
  signal.addEventListener("abort", () => {
    observer.disconnect();
    plots.forEach(({ canvas }) => window.Plotly?.purge(canvas));
  });

  function refresh(latest) {
    version = latest;
    plots.forEach(update);
  }
  return { element: h("div.plots", null, plots.map(({ card }) => card)), refresh };
}
