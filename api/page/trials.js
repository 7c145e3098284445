import { download, get } from "./api.js";
import { alertBox, attempt, facts, fill, h, modal, pill } from "./dom.js";
import * as format from "./format.js";
import { draw } from "./plots.js";

const PAGE = 15;
const STATES = ["complete", "pruned", "diverged", "skipped", "failed", "running", "waiting"];

const took = (trial) => format.duration(trial.started && trial.ended ? trial.ended - trial.started : null);

/** Each is [what it sorts by, its heading, its cell]. */
function columns(study, trials) {
  const [objective] = study.objective;
  const isSearched = ([, value]) => value !== null && typeof value === "object";
  const searched = Object.entries(study.spec.params).filter(isSearched);
  const metrics = new Set(trials.flatMap((trial) => Object.keys(trial.metrics)));
  metrics.delete(objective);
  return [
    ["value", objective, (trial) => format.metric(study, objective, trial.value)],
    ["epochs", "epochs", (trial) => format.value(trial.epochs)],
    ...searched.map(([name]) => [`params.${name}`, name, (trial) => format.value(trial.params[name])]),
    ...[...metrics].map((name) => [`metrics.${name}`, name, (trial) => format.metric(study, name, trial.metrics[name])]),
    [null, "took", took],
  ];
}

export async function showTrial(path, study, number) {
  const trial = await get(`${path}/trials/${number}`);
  const curves = Object.entries(trial.curve).filter(([name]) => name !== "parameters");
  const canvas = h("div.plot", { hidden: !curves.length });
  const dialog = modal(
    [`Trial ${number} `, pill(trial.state)],
    trial.reason && h("p.alert", null, trial.reason),
    facts(Object.entries(trial.params).map(([name, value]) => [name, format.value(value)])),
    facts([
      ...Object.entries(trial.metrics).map(([name, value]) => [name, format.metric(study, name, value)]),
      ["epochs", format.value(trial.epochs)],
      ["took", took(trial)],
      ["seed", String(trial.seed ?? "–")],
    ]),
    canvas,
    h(
      "div.title",
      null,
      h("code", null, `paceline rerun ${study.name} ${number}`),
      trial.mlflow_url && h("a.button", { href: trial.mlflow_url, target: "_blank", rel: "noopener" }, "MLflow run ↗"),
    ),
  );
  dialog.classList.add("wide");
  dialog.addEventListener("close", () => window.Plotly?.purge(canvas));
  const data = curves.map(([name, y]) => ({ name: name.replaceAll("<", "&lt;"), y, x0: 1, mode: "lines" }));
  if (data.length) await draw(canvas, { data, layout: { xaxis: { title: { text: "epoch" } } } });
}

export function trialsPanel(path) {
  let study, sort;
  let offset = 0;
  let asked = 0;
  const box = alertBox();
  const [head, body, range] = [h("thead"), h("tbody"), h("span.muted")];
  const go = (change) => attempt(box, async () => (change(), refresh(study)));
  const options = [h("option", { value: "" }, "all states"), STATES.map((name) => h("option", null, name))];
  const state = h("select", { ariaLabel: "State", onchange: go(() => (offset = 0)) }, options);
  const turn = (pages) => () => ((offset = Math.max(0, offset + pages * PAGE)), refresh(study));
  const previous = h("button", { onclick: turn(-1) }, "Previous");
  const next = h("button", { onclick: turn(1) }, "Next");
  const csv = attempt(box, () => download(`${path}/trials?format=csv`, `${study.name}.csv`));

  function heading(key, text, kind = "th.number") {
    if (!key) return h(kind, null, text);
    const ariaSort = { [key]: "ascending", [`-${key}`]: "descending" }[sort];
    const onclick = go(() => ([sort, offset] = [sort === key ? `-${key}` : key, 0]));
    return h(kind, { ariaSort }, h("button.plain", { onclick }, text));
  }

  function row(trial, shown) {
    const tags = [
      trial.number === study.best?.number && "best",
      trial.origin !== "sampler" && trial.origin,
      !trial.feasible && "infeasible",
    ];
    return h(
      "tr.clickable",
      { onclick: attempt(box, () => showTrial(path, study, trial.number)), title: trial.reason ?? "" },
      h("td", null, h("button.plain.link", { ariaLabel: `Trial ${trial.number}` }, String(trial.number))),
      h("td", null, pill(trial.state), tags.map((tag) => tag && h("span.tag", null, tag))),
      shown.map(([, , cell]) => h("td.number", null, cell(trial))),
    );
  }

  async function refresh(latest) {
    study = latest;
    sort ??= study.spec.maximize.includes(study.objective[0]) ? "-value" : "value";
    const query = new URLSearchParams({ sort, offset, limit: PAGE, ...(state.value && { state: state.value }) });
    const mine = ++asked;
    const { total, trials } = await get(`${path}/trials?${query}`);
    if (mine !== asked) return;
    if (offset && offset >= total) return turn(-1)();
    const shown = columns(study, trials);
    const first = () => [heading("number", "trial", "th"), heading("state", "state", "th")];
    fill(head, [sort, shown], () => h("tr", null, first(), shown.map(([key, text]) => heading(key, text))));
    fill(body, [trials, study.best?.number], () => trials.map((trial) => row(trial, shown)));
    range.textContent = total ? `${offset + 1}–${offset + trials.length} of ${format.value(total)}` : "No trials";
    [previous.disabled, next.disabled] = [offset === 0, offset + PAGE >= total];
  }

  const actions = h("div.actions", null, range, previous, next, state, h("button", { onclick: csv }, "Download CSV"));
  const table = h("div.scroll", null, h("table.trials", null, head, body));
  const element = h("section.card.flush", null, h("div.title", null, h("h2", null, "Trials"), actions), box, table);
  return { element, refresh };
}
