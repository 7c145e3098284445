// The figures at the top of a study's view.

import { facts, h } from "./dom.js";
import * as format from "./format.js";

function tile(name, figure, note) {
  return h("div.card.tile", null, h("h2", null, name), h("p.figure", null, figure), h("p.note", null, note || " "));
}

function details(study, name, { seeds, ensemble, interval, trivial }) {
  const show = (x) => format.metric(study, name, x);
  const range = interval ? ` (${interval.map(show).join(" to ")})` : "";
  return `${seeds} seeds · ensemble ${show(ensemble)}${range}${trivial == null ? "" : ` · trivial ${show(trivial)}`}`;
}

export function tiles(study) {
  const { best, counts, objective } = study;
  const running = study.state === "running";
  const states = Object.entries(counts).filter(([, count]) => count);
  const rate = running ? study.rate : study.epochs / study.elapsed;
  const workers = running && `${study.workers} ${study.workers === 1 ? "worker" : "workers"}`;
  const awaited = study.spec.confirm ? "read once, after confirmation" : "the spec has confirm: none";
  return [
    tile("Trials", format.trialCount(study), states.map(([state, count]) => `${format.value(count)} ${state}`).join(" · ")),
    tile(`Best ${objective[0]}`, format.metric(study, objective[0], best?.value), best && `trial ${best.number}`),
    ...format
      .tested(study)
      .map(([label, name, test]) => tile(`Test ${label}`, format.spread(study, name, test), test ? details(study, name, test) : awaited)),
    tile(
      "Epochs a second",
      rate > 0 && isFinite(rate) ? rate.toFixed(rate < 100 ? 1 : 0) : "–",
      [workers, study.engine && `${study.engine} engine`].filter(Boolean).join(" · "),
    ),
    running
      ? tile("Time left", format.duration(study.time_left), `${format.duration(study.elapsed)} so far`)
      : tile("Time", format.duration(study.elapsed || null), `created ${format.date(study.created)}`),
  ];
}

export function bestTrial(study, onTrial) {
  const { baseline, best, objective, pareto } = study;
  if (!best) return [h("h2", null, "Best trial so far"), h("p.muted", null, "No trial is complete yet.")];
  const link = (number) => h("button.plain.link", { onclick: () => onTrial(number) }, `trial ${number}`);
  const score = (figures) => format.spread(study, objective[0], figures);
  const rival = best.runner_up;
  const ends = Object.entries(study.edges).map(([name, end]) => `params.${name}.${end}`);
  const remarks = [
    best.confirmed && [`Confirmed over ${best.confirmed.seeds} seeds: ${objective[0]} ${score(best.confirmed)}.`],
    rival && ["The runner-up, ", link(rival.number), `, has ${score(rival)}`, rival.within_noise && ", within noise", "."],
    baseline?.value != null && [
      "The baseline, ",
      link(baseline.number),
      `, has ${format.metric(study, objective[0], baseline.value)}.`,
    ],
    study.state === "finished" && ends.length > 0 && [`It lies near ${ends.join(" and ")}, so a wider range may do better.`],
    study.test_reads > 1 && [`The test split has been read ${study.test_reads} times, as the study was extended.`],
    pareto && [
      "Pareto front: ",
      pareto.slice(0, 12).map(({ number }, index) => [index > 0 && ", ", link(number)]),
      pareto.length > 12 ? ` and ${pareto.length - 12} more.` : ".",
    ],
  ].filter(Boolean);
  const settings = Object.entries(best.params).map(([name, value]) => [name, format.value(value)]);
  return [
    h("h2", null, best.confirmed ? "Winner: " : "Best trial so far: ", link(best.number)),
    facts([...settings, best.head && ["head", best.head], best.epoch && ["best epoch", best.epoch]]),
    remarks.length > 0 && h("p.muted", null, remarks.map((remark) => [remark, " "])),
  ];
}
