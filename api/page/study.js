import { askToDelete, askToPredict, askToResume } from "./actions.js";
import { download, get, poll, post, request } from "./api.js";
import { alertBox, attempt, bar, fill, h, pill } from "./dom.js";
import * as format from "./format.js";
import { bestTrial, tiles } from "./overview.js";
import { plotsPanel } from "./plots.js";
import { showTrial, trialsPanel } from "./trials.js";

const PHASES = { search: "searching", confirm: "confirming the leaders", refit: "refitting the winner", test: "testing" };
const PLOTS_EVERY = 3000; // milliseconds

export function studyView(name, signal) {
  const path = `studies/${name}`;
  let study;
  const box = alertBox();
  const [heading, actions, progress] = [h("div"), h("div.actions"), h("div.stack")];
  const [figures, best, spec, log] = [h("div.tiles"), h("section.card.best"), h("pre"), h("pre")];
  const onTrial = (number) => showTrial(path, study, number, signal);
  const [plots, trials] = [plotsPanel(path, signal, onTrial), trialsPanel(path, onTrial)];
  const logs = h("details.card", { ontoggle: () => refreshNow() }, h("summary", null, "Job log"), log);
  const specs = h("details.card", null, h("summary", null, "Spec"), spec);
  const parts = [box, progress, figures, best, plots.element, trials.element, logs, specs];
  const view = h("div.stack", { hidden: true }, h("div.title", null, heading, actions), parts);

  function buttons([active, owner, mlflow, diverged]) {
    const stop = attempt(box, async () => (await post(`${path}/stop`), refreshNow()));
    const model = attempt(box, () => download(`${path}/model`, `${name}-model.zip`));
    return [
      mlflow && h("a.button", { href: format.inMlflow(mlflow), target: "_blank", rel: "noopener" }, "Open in MLflow ↗"),
      owner && h("button", { onclick: () => askToPredict(path, study) }, "Predict"),
      owner && h("button", { onclick: model }, `Download ${owner}`),
      h("a.button", { href: `#/compare/${name}` }, "Compare"),
      h(diverged ? "a.button.primary" : "a.button", { href: `#/new/${name}` }, diverged ? "Copy and change" : "Copy"),
      !active && h("button", { onclick: () => askToDelete(path, study) }, "Delete"),
      active && h("button.danger", { onclick: stop }, "Stop"),
      !active && !diverged && h("button.primary", { onclick: () => askToResume(path, study, refreshNow) }, "Resume"),
    ];
  }

  function show() {
    const { state, phase, reason, notes, divergence } = study;
    const percent = `${Math.floor(100 * study.progress)}%`;
    document.title = `${state === "running" ? percent : state} · ${name} · paceline`;
    const { sampler, pruner } = study.spec;
    fill(heading, [state, study.data, study.ended_by], () => [
      h("h1", null, name, " ", pill(state), study.ended_by && [" ", h("span.note", null, format.ending(study))]),
      h("p.muted", null, `${format.subject(study)} · sampler ${sampler} · pruner ${pruner}`),
      study.data && h("p.muted", null, format.reading(study)),
    ]);
    const active = format.isActive(study);
    fill(actions, [active, study.has_model && format.modelName(study), study.mlflow_url, divergence], buttons);
    const caption = [`${percent} of the work`, PHASES[phase], reason].filter(Boolean).join(" · ");
    const behind = !active && study.mlflow && !study.mlflow.caught_up;
    fill(progress, [state, study.progress, caption, notes, behind], () => [
      state === "failed" && h("p.alert", null, divergence ?? reason ?? "The study failed."),
      (active || state === "stopped") && h("div.progress", null, bar(study.progress, state), h("span.muted", null, caption)),
      notes.map((note) => h("p.remark", null, note)),
      behind && h("p.muted", null, "MLflow does not hold all of this study yet. It catches up by itself, and nothing is lost."),
    ]);
    fill(figures, study, tiles);
    fill(best, [state, study.best, study.best_run, study.earlier_winner, study.baseline, study.pareto, study.test_reads], () => bestTrial(study, onTrial));
    fill(spec, study.spec, () => JSON.stringify(study.spec, null, 2));
    view.hidden = false;
  }

  async function showLog() {
    const text = await (await request(`${path}/logs?tail=500`)).text();
    const atEnd = log.scrollTop + log.clientHeight >= log.scrollHeight - 4;
    fill(log, text, () => text || "The service has run no job for this study.");
    if (atEnd) log.scrollTop = log.scrollHeight;
  }

  const refreshNow = poll(signal, async () => {
    try {
      study = await get(path);
    } catch (error) {
      if (error.status !== 404) throw error;
      view.replaceChildren(h("p.alert", null, error.message), h("a", { href: "#/" }, "All studies"));
      view.hidden = false;
      return 3600;
    }
    if (signal.aborted) return 0;
    show();
    const active = format.isActive(study);
    const version = active ? Math.floor(Date.now() / PLOTS_EVERY) : `${study.state} ${study.elapsed} ${study.created}`;
    plots.refresh(version, !study.spec.train && (study.task ?? "classification") === "classification");
    await Promise.all([trials.refresh(study), logs.open && showLog()]);
    return active ? 1 : 3;
  });
  return view;
}
