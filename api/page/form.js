// The form holds one thing, the text of a spec. The service applies each control's change to it, and all that is shown
// comes from the service's reading of that text, so the study that starts is the one on the screen.

import { get, poll, post, withFile } from "./api.js";
import { alertBox, attempt, dropZone, fill, h, options, warn } from "./dom.js";
import { firstRows, parameters, plan } from "./preview.js";

const KEY = "paceline-drafts";
const OWN = "defaults for your file";
const TASKS = ["classification", "regression", "multilabel"];
const TYPING = 400; // milliseconds without a key, after which the draft is checked

/** With `original`, the form starts from that study's spec. Each starting point keeps its own draft in this tab. */
export function formView(original, signal) {
  const saved = JSON.parse(sessionStorage.getItem(KEY)) ?? { source: OWN, drafts: {} };
  let sources, models, answer, uploading, refused, timer, timing;
  let edits = 0;
  const times = new Map();
  const draft = () => (saved.drafts[saved.source] ??= { text: sources[saved.source], changes: {} });
  const save = () => sessionStorage.setItem(KEY, JSON.stringify(saved));

  const box = alertBox();
  const [about, status, rows, summary, reference] = [h("p.note"), h("p", { role: "status" }), h("div"), h("div.stack"), h("div.scroll")];
  const source = h("select", { onchange: () => ((saved.source = source.value), change(answer?.data?.path && { data: answer.data })) });
  const name = h("input", { maxLength: 63, oninput: () => ((draft().named = true), change({ name: name.value }, TYPING)) });
  const label = h("select", { onchange: () => change({ data: { label: label.value, task: null } }) });
  const task = h("select", { onchange: () => change({ data: { task: task.value || null } }) });
  const onSpec = () => (Object.assign(draft(), { text: spec.value, typed: true, named: true }), change({}, TYPING));
  const spec = h("textarea", { rows: 20, spellcheck: false, oninput: onSpec });
  const choices = h("div.row", { hidden: true }, h("label", null, "Label", label), h("label", null, "Task", task));

  function change(changes, delay = 0) {
    const waiting = draft().changes;
    draft().changes = { ...waiting, ...changes, data: changes?.data ? { ...waiting.data, ...changes.data } : waiting.data };
    edits++;
    save();
    clearTimeout(timer);
    timer = setTimeout(checkNow, delay);
  }

  async function check() {
    const [mine, own] = [edits, draft()];
    const latest = await post("drafts", JSON.stringify({ text: own.text, ...own.changes, suggest_name: !own.named }));
    if (mine !== edits || signal.aborted) return false;
    answer = latest;
    if (answer.text != null) Object.assign(own, { text: answer.text, changes: {} });
    save();
    show();
    return true;
  }

  function show() {
    const { columns, data, data_name, labels, problem } = answer;
    const text = draft().typed ? draft().text : (answer.completed ?? draft().text);
    if (spec.value !== text) spec.value = text;
    if (answer.text != null && name.value !== answer.name) name.value = answer.name;
    about.textContent = sources[saved.source].match(/^# (.*)/)?.[1] ?? "";
    const dismiss = h("button.plain.link", { type: "button", onclick: () => ((refused = null), show()) }, "Go on without it");
    if (!uploading) status.replaceChildren(...(refused ? [`${refused.name} was refused. `, dismiss] : data_name ? ["Data: ", h("b", null, data_name)] : []));
    choices.hidden = !data?.path;
    label.parentElement.hidden = !columns.length;
    const picked = [data?.label ?? answer.label].flat().join(", ");
    fill(label, [labels, picked], () => [!labels.includes(picked) && h("option", { value: picked, disabled: true }, picked || "Pick the column to predict"), options(labels)]);
    fill(task, [answer.task, data?.task], () => [h("option", { value: "" }, `automatic${answer.task && !data?.task ? `: ${answer.task}` : ""}`), options(TASKS)]);
    [label.value, task.value] = [picked, data?.task ?? ""];
    fill(rows, { columns }, firstRows);
    showPlan();
    fill(reference, answer.spec?.model ?? answer.model, (model) => parameters(models.find((one) => one.name === model)));
    const unlabelled = columns.length && !picked && /data\.label/.test(problem);
    warn(box, refused?.error ?? (problem && draft().text && !unlabelled ? new Error(problem) : null));
  }

  /** One request for a time is under way at most, since each trains for seconds. */
  async function showPlan() {
    const key = answer.spec && JSON.stringify({ ...answer.spec, name: "any" });
    fill(summary, [answer, times.get(key), times.has(key)], plan);
    if (!key || times.has(key) || timing || signal.aborted) return;
    timing = true;
    times.set(key, (await post("forecasts", JSON.stringify({ text: key })).catch(() => ({ seconds: null }))).seconds);
    timing = false;
    showPlan();
  }

  async function upload(file) {
    status.textContent = `Uploading ${file.name}…`;
    const sent = post("datasets", withFile(file));
    const mine = (uploading = sent.then(({ path }) => ({ path }), (error) => ({ error })));
    const { path, error } = await mine;
    if (uploading !== mine || signal.aborted) return;
    [uploading, refused] = [null, error && { name: file.name, error }];
    if (error) return show();
    status.textContent = `Reading ${file.name}…`;
    change({ data: { path } });
  }

  const onsubmit = attempt(box, async () => {
    while (uploading) await uploading;
    if (!(await check()) || refused) return;
    if (answer.problem) throw new Error(draft().text ? answer.problem : "Drop a file, or start from a preset.");
    const study = await post("studies?new=true", draft().text, "application/yaml");
    delete saved.drafts[saved.source];
    save();
    edits++;
    if (!signal.aborted) location.hash = `#/studies/${study.name}`;
  });

  // Polled, so that a check which the service missed is made once it is back.
  let checked;
  const checkNow = poll(signal, async () => {
    if (!sources) {
      const copied = original && get(`studies/${original}`).catch((error) => (error.status === 404 ? null : Promise.reject(error)));
      const [presets, installed, study] = await Promise.all([get("presets"), get("models"), copied]);
      [sources, models] = [{ [OWN]: "", ...presets }, installed];
      if (study) sources[(saved.source = `copy of ${original}`)] = JSON.stringify(study.spec);
      if (!(saved.source in sources)) saved.source = OWN;
      source.append(...options(Object.keys(sources)));
      source.value = saved.source;
      form.hidden = false;
    }
    const mine = edits;
    try {
      if (checked !== mine) await check();
    } catch (error) {
      if (error.status !== 413 && error.status !== 422) throw error;
      warn(box, error);
    }
    checked = mine;
    return 3600;
  });

  const reset = () => (delete saved.drafts[saved.source], (refused = uploading = null), change());
  const hint = h("p.note", null, "A value fixes a parameter. A list, or a range such as {low: 0.01, high: 0.5, log: true}, searches it.");
  const editor = h("div.columns", null, h("div.stack", null, h("label", null, "Spec", spec), hint), reference);
  const ontoggle = ({ target }) => ((saved.open = target.open), save());
  const form = h(
    "form.card.stack",
    { onsubmit, hidden: true },
    dropZone("Drop your data here, or choose a file: a table, an .npz, or a zip of images", upload),
    status,
    rows,
    choices,
    h("div.row", null, h("label", null, "Start from", source, about), h("label", null, "Name", name)),
    summary,
    box,
    h("div.actions", null, h("button.primary", null, "Start study"), h("button", { type: "button", onclick: reset }, "Reset")),
    h("details", { open: saved.open, ontoggle }, h("summary", null, "Edit as YAML"), editor),
  );
  return h("div.stack", null, h("h1", null, "New study"), form);
}
