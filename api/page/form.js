import { get, post } from "./api.js";
import { alertBox, attempt, h } from "./dom.js";

const line = (key) => new RegExp(`^${key}:.*(\\n[ \\t]+.*)*`, "m");
const read = (text, key) => text.match(new RegExp(`^${key}: *"?([^"#\\s]*)`, "m"))?.[1];
const write = (text, key, value) =>
  line(key).test(text) ? text.replace(line(key), () => `${key}: ${value}`) : `${key}: ${value}\n${text}`;

/** JSON is valid YAML, so only the top two levels need laying out. */
function asYaml(spec) {
  const isEmpty = (value) => value === null || (typeof value === "object" && !Object.keys(value).length);
  const isUnset = (key, value) => isEmpty(value) && /^(step|when|trials|time|target|workers|threads|cohort)$/.test(key);
  const flow = (value) => JSON.stringify(value, (key, inner) => (isUnset(key, inner) ? undefined : inner));
  const entry = ([key, value]) => `${key}: ${flow(value)}\n`;
  const params = Object.entries(spec.params).map((pair) => `  ${entry(pair)}`);
  return Object.entries(spec)
    .filter(([key, value]) => key === "confirm" || !isEmpty(value))
    .map((pair) => (pair[0] === "params" ? `params:\n${params.join("")}` : entry(pair)))
    .join("");
}

function parameters(model) {
  if (!model) return h("p.empty", null, "The spec names no installed model.");
  if (model.error) return h("p.alert", null, model.error);
  const row = ([name, schema]) =>
    h(
      "tr",
      null,
      h("td", null, h("code", null, name)),
      h("td", null, String(schema.default ?? "")),
      h("td.muted.wrap", null, schema.description ?? schema.enum?.join(", ")),
    );
  const head = h("tr", null, ["Parameter", "Default", ""].map((text) => h("th", null, text)));
  return h("table", null, h("thead", null, head), h("tbody", null, Object.entries(model.params).map(row)));
}

/** With `original`, the form starts from that study's spec. */
export function formView(original, signal) {
  let presets, models, taken;
  const box = alertBox();
  const preset = h("select", { onchange: () => load(presets[preset.value]) });
  const name = h("input", { required: true, maxLength: 63, oninput: () => edit("name", JSON.stringify(name.value)) });
  const spec = h("textarea", { rows: 22, spellcheck: false, required: true, oninput: reflect });
  const file = h("input", { type: "file", onchange: attempt(box, upload) });
  const reference = h("section.card.flush.scroll");

  function edit(key, value) {
    spec.value = write(spec.value, key, value);
  }

  function reflect() {
    name.value = read(spec.value, "name") ?? "";
    reference.replaceChildren(parameters(models.find((model) => model.name === (read(spec.value, "model") ?? "sresnet"))));
  }

  function load(text) {
    const stem = read(text, "name");
    let free = stem;
    for (let count = 2; taken.has(free); count++) free = `${stem}-${count}`;
    spec.value = free === stem ? text : write(text, "name", free);
    reflect();
  }

  async function upload() {
    if (!file.files.length) return;
    const form = new FormData();
    form.append("file", file.files[0]);
    edit("data", `{path: "${(await post("datasets", form)).path}"}`);
  }

  const onsubmit = attempt(box, async () => {
    const study = await post("studies", spec.value, "application/yaml");
    if (!signal.aborted) location.hash = `#/studies/${study.name}`;
  });
  const fields = h(
    "fieldset",
    { disabled: true },
    h("div.row", null, h("label", null, "Preset", preset), h("label", null, "Name", name)),
    h("label", null, "Spec", spec),
    h("p.note", null, "A value fixes a parameter. A list, or a range such as {low: 0.01, high: 0.5, log: true}, searches it."),
    h("label", null, "Your own data (optional)", file),
    box,
    h("div", null, h("button.primary", null, "Start study")),
  );

  Promise.all([get("presets"), get("models"), get("studies")]).then(
    (answers) => {
      [presets, models] = answers;
      taken = new Set(answers[2].map((study) => study.name));
      const copied = answers[2].find((study) => study.name === original);
      if (copied) presets = { [`copy of ${original}`]: asYaml(copied.spec), ...presets };
      preset.append(...Object.keys(presets).map((key) => h("option", null, key)));
      load(presets[preset.value]);
      fields.disabled = false;
    },
    (error) => Object.assign(box, { textContent: error.message, hidden: false }),
  );
  const columns = h("div.columns", null, h("form.card", { onsubmit }, fields), reference);
  return h("div.stack", null, h("div.title", null, h("h1", null, "New study")), columns);
}
