// Two studies side by side: their results, their progress, and where their specs differ.

import { get, poll } from "./api.js";
import { fill, h, pill, table } from "./dom.js";
import * as format from "./format.js";
import { details } from "./overview.js";
import { draw } from "./plots.js";

const COLOURS = ["#2563eb", "#ea580c"];

/** A study's figures, by the name of their row. */
function results(study) {
  const [[objective], winner] = [study.objective, format.winner(study)];
  const scored = (trial, text) => trial && `${objective} ${text} (trial ${trial.number})`;
  const tests = format.tested(study).filter(([, , test]) => test);
  return {
    State: [h("a", { href: `#/studies/${study.name}` }, pill(study.state)), " ", format.ending(study)],
    Trains: format.subject(study),
    Trials: format.trialCount(study),
    Time: format.duration(study.elapsed),
    "Best single run": scored(study.best_run, format.metric(study, objective, study.best_run?.value)),
    "Winner, over fresh seeds": scored(winner, format.spread(study, objective, winner?.confirmed)),
    ...Object.fromEntries(
      tests.map(([label, name, test]) => [`Test ${label}`, [format.spread(study, name, test), h("p.note", null, details(study, name, test))]]),
    ),
  };
}

const mapped = (object, change) => Object.fromEntries(Object.entries(object ?? {}).map(change));
const settings = (study) => mapped((format.winner(study) ?? study.best)?.params, ([name, x]) => [name, format.value(x)]);

function given({ spec: { name, params, ...rest }, data_name }) {
  const isSection = (x) => x?.constructor === Object;
  const pairs = Object.entries(rest).flatMap(([key, x]) => (isSection(x) ? Object.entries(x).map(([k, v]) => [`${key}.${k}`, v]) : [[key, x]]));
  const fields = Object.fromEntries(pairs.map(([key, x]) => [key, x == null ? x : key === "data.path" ? `${data_name} (${x})` : format.value(x)]));
  return { ...mapped(params, ([key, x]) => [`params.${key}`, format.domain(x)]), ...fields };
}

function section(title, pair, describe, onlyDifferences) {
  const [left, right] = pair.map(describe);
  const keys = Object.keys({ ...left, ...right }).filter((key) => !onlyDifferences || left[key] != right[key]);
  const rows = keys.map((key) => [key, left[key], right[key]].map((cell) => h("td", null, cell ?? "–")));
  const headings = [title, ...pair.map(({ name }) => name)].map((text) => h("th", null, text));
  return rows.length > 0 && h("section.card.flush", null, table("table.compared", headings, rows));
}

function caveat([a, b]) {
  const same = (pick) => JSON.stringify(pick(a)) === JSON.stringify(pick(b));
  if (!same(({ spec }) => [spec.data, spec.train])) return "These studies differ in their data or its splits, so their figures may not be comparable.";
  if (!same(({ spec }) => [spec.objective[0], spec.folds])) return "These studies differ in their objective or folds, so compare only their test figures.";
}

export function compareView(names, signal) {
  const [pickers, above, below, canvas] = [h("div.row"), h("div.stack"), h("div.stack"), h("div.plot")];
  const plot = h("section.card", { hidden: true }, h("h2", null, "Best single run so far"), canvas);

  function picker(studies, side) {
    const onchange = ({ target }) => (location.hash = `#/compare/${names.with(side, target.value).join("/")}`);
    const choices = studies.map((name) => h("option", { selected: name === names[side] }, name));
    return h("label", null, ["Study", "Against"][side], h("select", { onchange }, choices));
  }

  async function showProgress(pair) {
    const figures = await Promise.all(pair.map(({ name }) => get(`studies/${name}/plots/history`)));
    const lines = figures.map((figure) => figure?.data.find(({ name }) => name === "best so far"));
    plot.hidden = !lines.every(Boolean) || pair[0].objective[0] !== pair[1].objective[0] || pair[0].task !== pair[1].task;
    if (plot.hidden || signal.aborted) return;
    const data = lines.map((trace, side) => ({ ...trace, name: names[side], hoverinfo: "x+y", line: { shape: "hv", color: COLOURS[side] } }));
    const { xaxis, yaxis } = figures[0].layout;
    await draw(canvas, { data, layout: { xaxis: { title: xaxis.title }, yaxis } });
  }

  poll(signal, async () => {
    const studies = await get("studies");
    const all = studies.map(({ name }) => name);
    if (!all.includes(names[0])) names[0] = all[0];
    if (!all.includes(names[1])) names[1] = all.find((name) => name !== names[0]);
    const pair = names.map((name) => studies.find((study) => study.name === name));
    if (!pair[1]) return fill(above, null, () => h("p.empty", null, "Comparing takes two studies.")), 4;
    fill(pickers, [all, names], () => [picker(all, 0), picker(all, 1)]);
    fill(above, pair, () => [caveat(pair) && h("p.remark", null, caveat(pair)), section("Result", pair, results)]);
    fill(below, pair, () => [section("Best settings", pair, settings), section("Where the specs differ", pair, given, true)]);
    await showProgress(pair);
    return pair.some(format.isActive) ? 2 : 10;
  });
  signal.addEventListener("abort", () => window.Plotly?.purge(canvas));
  return h("div.stack", null, h("h1", null, "Compare"), pickers, above, plot, below);
}
