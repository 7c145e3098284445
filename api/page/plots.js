import { request } from "./api.js";
import { h } from "./dom.js";
import { sketch } from "./sketch.js";

const PLOTS = [
  ["history", "History", "Appears once a trial has a score."],
  ["curves", "Learning curves", "Appear once a trial has a score."],
  ["importance", "Parameter importance", "Appears once trials with different settings have scores."],
  ["confusion", "Confusion matrix, test split", "Appears when a classifier has been confirmed and tested."],
  ["slices", "Each parameter against the objective", "Appears once trials with different settings have scores."],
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
  const narrow = element.clientWidth < 480;
  if (data[0].type === "heatmap") data[0].colorscale = [[0, colour("--hover")], [1, "#2563eb"]];
  const themed = {
    ...layout,
    title: undefined,
    uirevision: true,
    paper_bgcolor: "transparent",
    plot_bgcolor: "transparent",
    font: { family: style.fontFamily, size: 12, color: colour("--text") },
    margin: { l: 50, r: 16, t: layout.annotations || narrow ? 26 : 12, b: 42 },
    legend: narrow || layout.grid ? { orientation: "h", y: 1, yanchor: "bottom" } : (layout.legend ?? {}),
    height: undefined,
  };
  const axes = Object.keys(layout).filter((key) => /^[xy]axis/.test(key));
  for (const key of axes) {
    const logTicks = layout[key].type === "log" && { nticks: 3, minorloglabels: "complete" };
    themed[key] = { ...layout[key], ...logTicks, gridcolor: colour("--line"), zerolinecolor: colour("--line"), automargin: true };
  }
  if (layout.grid) {
    const columns = Math.min(axes.length / 2, Math.max(1, Math.floor(element.clientWidth / 300)));
    const rows = Math.ceil(axes.length / 2 / columns);
    themed.grid = { ...layout.grid, columns, rows, xgap: 0.25 };
    element.style.height = `${60 + 230 * rows}px`;
  }
  await (await plotly()).react(element, data, themed, CONFIG);
}

/** `refresh(version)` redraws the plots that are in view, if the study has changed since they were drawn. */
export function plotsPanel(path, signal, onTrial) {
  let version;
  const plots = PLOTS.map(([kind, title, absent]) => {
    const canvas = h("div.plot", { hidden: true });
    const note = h("div.empty.plot", null, "Loading…");
    return { kind, absent, canvas, note, card: h(`section.card.${kind}`, null, h("h2", null, title), canvas, note) };
  });

  async function update(plot) {
    if (!plot.inView || plot.busy || plot.version === version || signal.aborted) return;
    const wanted = version;
    plot.busy = true;
    try {
      const text = await (await request(`${path}/plots/${plot.kind}`)).text();
      if (text === "null") plot.note.textContent = plot.absent;
      if (text !== plot.text && !signal.aborted) await show(plot, JSON.parse(text));
      Object.assign(plot, { text, version: wanted });
    } catch (error) {
      plot.note.textContent = error.message;
    } finally {
      plot.busy = false;
    }
    if (plot.version === wanted) update(plot);
  }

  async function show(plot, figure) {
    if (figure && !window.Plotly && plot.kind === "history") plot.note.replaceChildren(sketch(figure));
    if (figure) await plotly();
    [plot.canvas.hidden, plot.note.hidden] = [!figure, Boolean(figure)];
    plot.note.textContent = plot.absent;
    if (!figure || signal.aborted) return;
    const isNew = !plot.canvas.on;
    await draw(plot.canvas, figure);
    const onclick = ({ points: [{ customdata }] }) => Number.isInteger(customdata) && onTrial(customdata);
    if (isNew && plot.kind !== "parallel") plot.canvas.on("plotly_click", onclick);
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

  function refresh(latest, classifies) {
    version = latest;
    plots.find(({ kind }) => kind === "confusion").card.hidden = !classifies;
    plots.forEach(update);
  }
  return { element: h("div.plots", null, plots.map(({ card }) => card)), refresh };
}
