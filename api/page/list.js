import { get, poll } from "./api.js";
import { bar, fill, h, pill } from "./dom.js";
import * as format from "./format.js";

const tested = (study) =>
  format.tested(study).map(([label, name, test]) => h("div", null, test && `${label} `, format.spread(study, name, test)));
const HEADINGS = ["Study", "State", "Progress", "Trials", "Best run", "Test", "Time", "Created"];

function cells(study) {
  const { best_run, name, objective } = study;
  const left = study.time_left != null && `${format.duration(study.time_left)} left`;
  const note = (text) => text && h("div.note", { title: text }, text);
  return [
    h("td", null, h("a.name", { href: `#/studies/${name}`, title: name }, name), note(format.subject(study))),
    h("td", null, pill(study.state), note(study.divergence ?? study.reason ?? study.phase ?? format.ending(study))),
    h("td.progress", null, bar(study.progress, study.state), note(left)),
    h("td.number", null, format.trialCount(study)),
    h("td.number", null, format.metric(study, objective[0], best_run?.value), note(objective[0])),
    h("td.number", null, tested(study)),
    h("td.number", null, format.duration(study.elapsed || null)),
    h("td.number.muted", null, format.date(study.created)),
  ];
}

export function listView(signal) {
  let studies = [];
  const rows = new Map();
  const body = h("tbody");
  const filter = h("input", { type: "search", placeholder: "Filter", ariaLabel: "Filter studies", oninput: show });
  const head = h("tr", null, HEADINGS.map((text, index) => h(index > 2 ? "th.number" : "th", null, text)));
  const empty = h("p.empty");

  function show() {
    const words = filter.value.toLowerCase().split(/\s+/);
    const about = (study) => `${study.name} ${study.state} ${format.subject(study)}`.toLowerCase();
    const matching = studies.filter((study) => words.every((word) => about(study).includes(word)));
    for (const study of matching) {
      if (!rows.has(study.name)) rows.set(study.name, h("tr"));
      fill(rows.get(study.name), study, cells);
    }
    fill(body, matching.map(({ name }) => name), (names) => names.map((name) => rows.get(name)));
    empty.hidden = matching.length > 0;
    empty.textContent = studies.length ? "No study matches." : "No studies yet. Start one here, or with paceline run.";
  }

  poll(signal, async () => {
    studies = await get("studies");
    show();
    return studies.some(format.isActive) ? 2 : 4;
  });
  const start = h("a.button.primary", { href: "#/new" }, "Start a study");
  return h(
    "div.stack",
    null,
    h("div.title", null, h("h1", null, "Studies"), h("div.actions", null, filter, start)),
    h("section.card.flush.scroll", null, h("table.studies", null, h("thead", null, head), body), empty),
  );
}
