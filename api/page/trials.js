import { download, get, poll } from "./api.js";
import { alertBox, attempt, facts, fill, h, modal, options, pill, warn } from "./dom.js";
import * as format from "./format.js";
import { draw } from "./plots.js";

const PAGE = 15;
const STATES = ["complete", "pruned", "diverged", "skipped", "failed", "running", "waiting"];

const took = (trial) => format.duration(trial.started && trial.ended ? trial.ended - trial.started : null);

/** Each is [what it sorts by, its heading, its cell]. */
function columns(study, trials) {
  const [objective] = study.objective;
  const isSearched = ([, value]) => value !== null && typeof value === "object";
  const given = Object.entries(study.spec.params).filter(isSearched);
  const searched = new Set([...given.map(([name]) => name), ...trials.flatMap((trial) => Object.keys(trial.params))]);
  const metrics = new Set(trials.flatMap((trial) => Object.keys(trial.metrics)));
  metrics.delete(objective);
  return [
    ["value", objective, (trial) => format.metric(study, objective, trial.value)],
    ["epochs", "epochs", (trial) => format.value(trial.epochs)],
    ...[...searched].map((name) => [`params.${name}`, name, (trial) => format.value(trial.params[name])]),
    ...[...metrics].map((name) => [`metrics.${name}`, name, (trial) => format.metric(study, name, trial.metrics[name])]),
    [null, "took", took],
  ];
}

/** Error rates get an axis of their own, in percent. */
function curves(study, trial) {
  const scored = Object.entries(trial.curve).filter(([name, y]) => name !== "parameters" && y.some((x) => x != null));
  const data = scored.map(([name, y]) => {
    const [mode, yaxis] = [y.length < 30 ? "lines+markers" : "lines", format.inPercent(study, name) ? "y2" : "y"];
    return { name: name.replaceAll("<", "&lt;"), y, x0: 1, mode, yaxis };
  });
  const xaxis = { title: { text: "epoch" }, dtick: scored.every(([, y]) => y.length < 10) ? 1 : undefined };
  const yaxis2 = { overlaying: "y", side: "right", tickformat: ".2~%", rangemode: "tozero", showgrid: false, tickmode: "auto" };
  return { data, layout: { xaxis, yaxis: { exponentformat: "e" }, yaxis2, legend: { orientation: "h", y: 1, yanchor: "bottom" } } };
}

function describe(study, trial, drawn) {
  const metrics = Object.keys(trial.metrics).length ? trial.metrics : { [study.objective[0]]: trial.value };
  const absent = { diverged: "It diverged in its first epoch, so it has no curve.", running: "Its curve appears after its first epoch." };
  return [
    trial.reason && h("p.alert", null, trial.reason),
    facts(Object.entries(trial.params).map(([name, value]) => [name, format.value(value)])),
    facts([
      ...Object.entries(metrics).map(([name, value]) => [name, format.metric(study, name, value)]),
      ["epochs", format.value(trial.epochs)],
      ["took", took(trial)],
      ["seed", String(trial.seed ?? "–")],
    ]),
    !drawn && h("p.empty", null, absent[trial.state] ?? "It has no curve."),
  ];
}

/** Follows the trial for as long as its dialog is open. */
export function showTrial(path, study, number, leaving) {
  const [state, body, canvas, links] = [h("span"), h("div.stack"), h("div.plot", { hidden: true }), h("div.title")];
  const dialog = modal([`Trial ${number} `, state], body, canvas, links);
  const closing = new AbortController();
  dialog.classList.add("wide");
  dialog.addEventListener("close", () => (closing.abort(), window.Plotly?.purge(canvas)));
  poll(AbortSignal.any([leaving, closing.signal]), async () => {
    const trial = await get(`${path}/trials/${number}`);
    const figure = curves(study, trial);
    if (!dialog.open) return 0;
    canvas.hidden = !figure.data.length;
    fill(state, trial.state, pill);
    fill(body, trial, () => describe(study, trial, !canvas.hidden));
    fill(links, [trial.mlflow_url], ([href]) => [
      h("code", null, `paceline rerun ${study.name} ${number}`),
      href && h("a.button", { href: format.inMlflow(href), target: "_blank", rel: "noopener" }, "MLflow run ↗"),
    ]);
    if (!canvas.hidden) await draw(canvas, figure);
    return trial.state === "running" || trial.state === "waiting" ? 1 : 5;
  });
}

export function trialsPanel(path, onTrial) {
  let study, sort;
  let offset = 0;
  let asked = 0;
  const box = alertBox();
  const [head, body, range] = [h("thead"), h("tbody"), h("span.muted")];
  const go = (change) => () => (change(), refresh(study).catch((error) => warn(box, error)));
  const state = h("select", { ariaLabel: "State", onchange: go(() => (offset = 0)) }, h("option", { value: "" }, "all states"), options(STATES));
  const chosen = () => ({ sort, ...(state.value && { state: state.value }) });
  const turn = (pages) => go(() => (offset = Math.max(0, offset + pages * PAGE)));
  const previous = h("button", { onclick: turn(-1) }, "Previous");
  const next = h("button", { onclick: () => next.ariaDisabled === "true" || turn(1)() }, "Next");
  const csv = attempt(box, () => download(`${path}/trials?format=csv&${new URLSearchParams(chosen())}`, `${study.name}.csv`));

  function heading(key, text, kind = "th.number") {
    if (!key) return h(kind, null, text);
    const ariaSort = { [key]: "ascending", [`-${key}`]: "descending" }[sort];
    const onclick = go(() => ([sort, offset] = [sort === key ? `-${key}` : key, 0]));
    return h(kind, { ariaSort }, h("button.plain", { onclick }, text));
  }

  function row(trial, shown) {
    const tags = [
      trial.number === format.winner(study)?.number && (study.earlier_winner ? "earlier winner" : "winner"),
      format.winner(study)?.ensemble?.trials.includes(trial.number) && "in the model",
      trial.number === study.best_run?.number && "best run",
      trial.origin !== "sampler" && trial.origin,
      !trial.feasible && "infeasible",
    ];
    return h(
      "tr.clickable",
      { onclick: () => onTrial(trial.number), title: trial.reason ?? "" },
      h("td", null, h("button.plain.link", { ariaLabel: `Trial ${trial.number}` }, String(trial.number))),
      h("td", null, pill(trial.state), tags.map((tag) => tag && h("span.tag", null, tag))),
      shown.map(([, , cell]) => h("td.number", null, cell(trial))),
    );
  }

  async function refresh(latest) {
    study = latest;
    sort ??= study.spec.maximize.includes(study.objective[0]) ? "-value" : "value";
    const query = new URLSearchParams({ ...chosen(), offset, limit: PAGE });
    const mine = ++asked;
    const { total, trials } = await get(`${path}/trials?${query}`);
    if (mine !== asked) return;
    if (offset && offset >= total) return turn(-1)();
    const shown = columns(study, trials);
    const first = () => [heading("number", "trial", "th"), heading("state", "state", "th")];
    fill(head, [sort, shown], () => h("tr", null, first(), shown.map(([key, text]) => heading(key, text))));
    fill(body, [trials, study.best?.confirmed, study.best_run?.number, format.winner(study)], () => trials.map((trial) => row(trial, shown)));
    range.textContent = total ? `${offset + 1}–${offset + trials.length} of ${format.value(total)}` : "No trials";
    [previous.ariaDisabled, next.ariaDisabled] = [offset === 0, offset + PAGE >= total];
  }

  const actions = h("div.actions", null, range, previous, next, state, h("button", { onclick: csv }, "Download CSV"));
  const table = h("div.scroll", null, h("table.trials", null, head, body));
  const element = h("section.card.flush", null, h("div.title", null, h("h2", null, "Trials"), actions), box, table);
  return { element, refresh };
}
