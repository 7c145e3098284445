// What a draft would run: its table's first rows, and its model, ranges and time.

import { facts, h, table } from "./dom.js";
import * as format from "./format.js";

const COLUMNS = 40; // the most that are shown, besides the label

export function firstRows({ columns }) {
  if (!columns.length) return null;
  const shown = columns.filter((column, index) => index < COLUMNS || column.taken_for === "label");
  const kind = ({ taken_for }) => (taken_for === "label" ? ".label" : taken_for?.startsWith("left out") ? ".unused" : "");
  const headings = shown.map((column) => h(`th${kind(column)}`, null, column.name, h("div.note", null, column.taken_for)));
  const rows = shown[0].cells.map((_, row) => shown.map((column) => h(`td${kind(column)}`, null, column.cells[row])));
  const rest = columns.length - shown.length;
  return [h("div.scroll", null, table("table.rows", headings, rows)), rest > 0 && h("p.note", null, `And ${format.count(rest, "more column")}.`)];
}

/** `seconds` is null where the service cannot time a study, and undefined while it does. */
function time({ time }, seconds) {
  const most = time && `at most ${format.duration(time)}`;
  const about = seconds && `about ${format.duration(seconds < 120 ? 10 * Math.ceil(seconds / 10) : 60 * Math.round(seconds / 60))}`;
  return [seconds === undefined ? "timing…" : about, most].filter(Boolean).join(", and ") || "estimated once it trains";
}

export function plan([{ spec, task, rows, notes }, seconds]) {
  if (!spec) return null;
  const { budget, confirm, folds } = spec;
  const sizes = Object.entries(rows).map(([split, count]) => `${format.value(count)} ${split}`);
  const limits = [budget.trials && format.count(budget.trials, "trial"), budget.target != null && `a target of ${budget.target}`];
  return [
    facts([
      spec.train ? ["Training function", spec.train] : ["Model", spec.model],
      task && ["Task", task],
      sizes.length > 0 && ["Rows", sizes.join(", ") + (folds > 1 ? `; ${folds} folds` : "")],
      ["Objective", spec.objective.join(", ")],
      limits.some(Boolean) && ["Up to", limits.filter(Boolean).join(", or ")],
      confirm && ["Then", `the best ${confirm.top} again, over ${format.count(confirm.seeds, "seed")}`],
      ["Expected time", time(budget, seconds)],
    ]),
    facts(Object.entries(spec.params).map(([name, given]) => [name, format.domain(given)])),
    notes.map((note) => h("p.remark", null, note)),
  ];
}

export function parameters(model) {
  if (!model) return h("p.note", null, "The spec names no installed model.");
  if (model.error) return h("p.alert", null, model.error);
  const row = ([name, schema]) => [
    h("td", null, h("code", null, name)),
    h("td", null, String(schema.default ?? "")),
    h("td.muted.wrap", null, schema.description ?? schema.enum?.join(", ")),
  ];
  const headings = ["Parameter", "Default", ""].map((text) => h("th", null, text));
  return table("table", headings, Object.entries(model.params).map(row));
}
