// The figures at the top of a study's view.

import { facts, h } from "./dom.js";
import * as format from "./format.js";

function tile(name, figure, note) {
  return h("div.card.tile", null, h("h2", null, name), h("p.figure", null, figure), h("p.note", null, note || " "));
}

export function details(study, name, { seeds, ensemble, interval, trivial }) {
  const show = (x) => format.metric(study, name, x);
  const range = interval ? ` (${interval.map(show).join(" to ")})` : "";
  const whose = study.earlier_winner ? `of ${format.modelName(study)} · ` : "";
  return `${whose}${format.count(seeds, format.winner(study).ensemble ? "member" : "seed")} · ensemble ${show(ensemble)}${range}${trivial == null ? "" : ` · trivial ${show(trivial)}`}`;
}

export function tiles(study) {
  const { best_run, counts, objective } = study;
  const running = study.state === "running";
  const states = Object.entries(counts).filter(([, count]) => count);
  const rate = running ? study.rate : study.epochs / study.elapsed;
  const awaited = study.spec.confirm ? "read once, after confirmation" : "the spec has confirm: none";
  return [
    tile("Trials", format.trialCount(study), states.map(([state, count]) => `${format.value(count)} ${state}`).join(" · ")),
    tile("Best single run", format.metric(study, objective[0], best_run?.value), best_run && `${objective[0]} of trial ${best_run.number}`),
    ...format
      .tested(study)
      .map(([label, name, test]) => tile(`Test ${label}`, format.spread(study, name, test), test ? details(study, name, test) : awaited)),
    tile(
      study.spec.train ? "Reports a second" : "Epochs a second",
      rate > 0 && isFinite(rate) ? rate.toFixed(rate < 100 ? 1 : 0) : "–",
      [running && format.count(study.workers, "worker"), study.engine && `${study.engine} engine`].filter(Boolean).join(" · "),
    ),
    running
      ? tile("Time left", format.duration(study.time_left), `${format.duration(study.elapsed)} so far`)
      : tile("Time", format.duration(study.elapsed || null), `created ${format.date(study.created)}`),
  ];
}

export function bestTrial(study, onTrial) {
  const { baseline, best, best_run, earlier_winner, objective, pareto } = study;
  if (!best) return [h("h2", null, "Best trial"), h("p.muted", null, "No trial is complete.")];
  const link = (number) => h("button.plain.link", { onclick: () => onTrial(number) }, `trial ${number}`);
  const links = (numbers) => numbers.map((number, index) => [index > 0 && ", ", link(number)]);
  const score = (figures) => format.spread(study, objective[0], figures);
  const single = (trial) => format.metric(study, objective[0], trial.value);
  const rival = best.runner_up;
  const ends = Object.entries(study.edges).map(([name, end]) => `params.${name}.${end}`);
  const remarks = [
    best.confirmed && [`Confirmed over ${format.count(best.confirmed.seeds, "fresh seed")}: ${objective[0]} ${score(best.confirmed)}.`],
    best_run && best_run.number !== best.number && [
      "The best single run is ",
      link(best_run.number),
      `, with ${single(best_run)} against the winner's ${single(best)}. One run holds luck, so fresh seeds decide.`,
    ],
    best.ensemble && [
      "The model is an ensemble of ",
      links(format.members(study)),
      `, which scored ${single(best.ensemble)} against ${format.metric(study, objective[0], best.ensemble.seeds_value)} for the winner's own seeds.`,
    ],
    rival && ["The runner-up, ", link(rival.number), `, has ${score(rival)}`, rival.within_noise && ", within noise", "."],
    baseline?.value != null && ["The baseline, ", link(baseline.number), `, has ${single(baseline)}.`],
    study.state === "finished" && ends.length > 0 && [`The winning settings lie near ${ends.join(" and ")}, so a wider range may do better.`],
    study.test_reads > 1 && [`The test split has been read ${study.test_reads} times, as the study was extended.`],
    pareto && [
      "Pareto front: ",
      links(pareto.slice(0, 12).map(({ number }) => number)),
      pareto.length > 12 ? ` and ${pareto.length - 12} more.` : ".",
    ],
  ].filter(Boolean);
  const settings = Object.entries(best.params).map(([name, value]) => [name, format.value(value)]);
  const title = best.confirmed ? "Winner: " : study.state === "finished" ? "Best trial: " : "Best trial so far: ";
  return [
    h("h2", null, title, link(best.number)),
    facts([...settings, best.head && ["head", best.head], best.epoch && ["best epoch", best.epoch]]),
    remarks.length > 0 && h("p.muted", null, remarks.map((remark) => [remark, " "])),
    earlier_winner &&
      h(
        "p.remark",
        null,
        study.has_model ? "The model and its test figures are still those of " : "The last winner is ",
        links(format.members(study)),
        ", from before the study was extended. The trials since then have yet to be confirmed.",
      ),
  ];
}
