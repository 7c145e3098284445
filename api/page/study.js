import { download, get, poll, post, request } from "./api.js";
import { alertBox, attempt, bar, fill, h, modal, pill } from "./dom.js";
import * as format from "./format.js";
import { bestTrial, tiles } from "./overview.js";
import { plotsPanel } from "./plots.js";
import { showTrial, trialsPanel } from "./trials.js";

const PHASES = { search: "searching", confirm: "confirming the leaders", refit: "refitting the winner", test: "testing" };
const LIMITS = { trials: "Trials in all", time: "Seconds of searching in all", target: "Target value" };
const PLOTS_EVERY = 3000; // milliseconds

function askToResume(path, study, then) {
  const box = alertBox();
  const limits = Object.entries(study.spec.budget).filter(([, limit]) => limit != null);
  const inputs = limits.map(([name, limit]) => {
    const value = study.state === "finished" && name !== "target" ? 2 * limit : limit;
    return h("input", { name, value, type: "number", step: name === "trials" ? 1 : "any", required: true });
  });
  const onsubmit = attempt(box, async () => {
    const budget = Object.fromEntries(inputs.map((input) => [input.name, input.valueAsNumber]));
    await post(`${path}/resume`, JSON.stringify({ budget }));
    dialog.close();
    then();
  });
  const labels = inputs.map((input) => h("label", null, LIMITS[input.name], input));
  const form = h("form.stack", { onsubmit }, labels, box, h("div", null, h("button.primary", null, "Resume study")));
  const dialog = modal(`Resume ${study.name}`, form);
}

function askToDelete(path, study) {
  const box = alertBox();
  const onclick = attempt(box, async () => {
    await request(path, { method: "DELETE" });
    location.hash = "#/";
  });
  const warning = h("p", null, "Its trials, checkpoints and model are removed for good. Its MLflow runs stay.");
  modal(`Delete ${study.name}?`, warning, box, h("div", null, h("button.danger", { onclick }, "Delete study")));
}

export function studyView(name, signal) {
  const path = `studies/${name}`;
  let study;
  const box = alertBox();
  const [heading, actions, progress] = [h("div"), h("div.actions"), h("div.stack")];
  const [figures, best, spec, log] = [h("div.tiles"), h("section.card.best"), h("pre"), h("pre")];
  const onTrial = (number) => showTrial(path, study, number);
  const [plots, trials] = [plotsPanel(path, signal, onTrial), trialsPanel(path)];
  const logs = h("details.card", { ontoggle: () => refreshNow() }, h("summary", null, "Job log"), log);
  const specs = h("details.card", null, h("summary", null, "Spec"), spec);
  const parts = [box, progress, figures, best, plots.element, trials.element, logs, specs];
  const view = h("div.stack", { hidden: true }, h("div.title", null, heading, actions), parts);

  function buttons([active, hasModel, mlflow]) {
    const stop = attempt(box, async () => (await post(`${path}/stop`), refreshNow()));
    const model = attempt(box, () => download(`${path}/model`, `${name}-model.zip`));
    return [
      mlflow && h("a.button", { href: mlflow, target: "_blank", rel: "noopener" }, "Open in MLflow ↗"),
      hasModel && h("button", { onclick: model }, "Download model"),
      h("a.button", { href: `#/new/${name}` }, "Copy"),
      !active && h("button", { onclick: () => askToDelete(path, study) }, "Delete"),
      active
        ? h("button.danger", { onclick: stop }, "Stop")
        : h("button.primary", { onclick: () => askToResume(path, study, refreshNow) }, "Resume"),
    ];
  }

  function show() {
    const { state, phase, reason, notes } = study;
    const percent = `${Math.floor(100 * study.progress)}%`;
    document.title = `${state === "running" ? percent : state} · ${name} · paceline`;
    const { model, sampler, pruner } = study.spec;
    fill(heading, [state, study.data], () => [
      h("h1", null, name, " ", pill(state)),
      h("p.muted", null, `${model} on ${format.dataName(study.spec)} · sampler ${sampler} · pruner ${pruner}`),
      study.data && h("p.muted", null, format.reading(study)),
    ]);
    fill(actions, [format.isActive(study), study.has_model, study.mlflow_url], buttons);
    const doing = [PHASES[phase], state !== "failed" && reason].filter(Boolean).join(", ");
    const caption = h("span.muted", null, doing ? `${percent} · ${doing}` : percent);
    fill(progress, [state, study.progress, doing, reason, notes], () => [
      state === "failed" && h("p.alert", null, reason ?? "The study failed."),
      state !== "finished" && h("div.progress", null, bar(study.progress, state), caption),
      notes.map((note) => h("p.remark", null, note)),
    ]);
    fill(figures, study, tiles);
    fill(best, [study.best, study.baseline, study.pareto, study.test_reads], () => bestTrial(study, onTrial));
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
    plots.refresh(active ? Math.floor(Date.now() / PLOTS_EVERY) : `${study.state} ${study.elapsed} ${study.created}`);
    await Promise.all([trials.refresh(study), logs.open && showLog()]);
    return active ? 1 : 3;
  });
  return view;
}
