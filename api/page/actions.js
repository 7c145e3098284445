// The dialogs behind a study's buttons.

import { download, post, request, withFile } from "./api.js";
import { alertBox, attempt, dropZone, h, modal, warn } from "./dom.js";
import * as format from "./format.js";

const LIMITS = { trials: "Trials in all", time: "Seconds in all", target: "Target value", trial_time: "Seconds for one trial" };

/** What the form proposes: room to go on, if the study has none. */
function proposal(study, name, limit) {
  if (study.state !== "finished" || name === "trial_time") return limit;
  if (name === "target") return study.ended_by === "target" ? "" : limit;
  return study.ended_by === "target" && name === "trials" && format.ended(study) < limit ? limit : 2 * limit;
}

export function askToResume(path, study, then) {
  const box = alertBox();
  const { budget } = study.spec;
  const limits = Object.entries(budget).filter(([, limit]) => limit != null);
  const inputs = limits.map(([name, limit]) =>
    h("input", { name, value: proposal(study, name, limit), type: "number", step: name === "trials" ? 1 : "any", placeholder: "no limit" }),
  );
  const onsubmit = attempt(box, async () => {
    const raised = Object.fromEntries(inputs.map((input) => [input.name, input.value ? input.valueAsNumber : null]));
    await post(`${path}/resume`, JSON.stringify({ budget: raised }));
    dialog.close();
    then();
  });
  if (budget.trials == null && budget.time == null && study.ended_by === "target") inputs[0].value = budget.target;
  const met = study.ended_by === "target" && h("p.muted", null, `It has met its target of ${budget.target}, so it needs a harder one or none.`);
  const labels = inputs.map((input) => h("label", null, LIMITS[input.name], input));
  const form = h("form.stack", { onsubmit }, met, labels, box, h("div", null, h("button.primary", null, "Resume study")));
  const dialog = modal(`Resume ${study.name}`, form);
}

export function askToDelete(path, study) {
  const box = alertBox();
  const onclick = attempt(box, async () => {
    await request(path, { method: "DELETE" });
    location.hash = "#/";
  });
  const warning = h("p", null, "Its trials, checkpoints and model are removed for good. Its MLflow runs stay.");
  modal(`Delete ${study.name}?`, warning, box, h("div", null, h("button.danger", { onclick }, "Delete study")));
}

export function askToPredict(path, study) {
  const [box, status, proba] = [alertBox(), h("p.muted", { role: "status" }), h("input", { type: "checkbox" })];
  const zone = dropZone("Drop a file to predict on, or choose one", async (file) => {
    const answers = `${file.name.replace(/\.[^.]*$/, "")}-predictions.csv`;
    [box.hidden, status.textContent] = [true, `Predicting on ${file.name}…`];
    try {
      await download(`${path}/predict?proba=${proba.checked}`, answers, { method: "POST", body: withFile(file) });
      status.textContent = `Downloaded ${answers}, with an answer for each row in the file's order.`;
    } catch (error) {
      status.textContent = "";
      warn(box, error);
    }
  });
  const about = h("p.muted", null, "The file is laid out like the training data, and needs no labels.");
  const choice = study.task !== "regression" && h("label.inline", null, proba, "Add each class's probability");
  modal(`Predict with ${format.modelName(study)}`, about, choice, zone, status, box);
}
