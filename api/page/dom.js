// Builds the page from elements and text nodes only, so that a name or a message can never become markup.

/** h("td.number", {title: "…", onclick}, ...children). Null and false children are left out. */
export function h(selector, properties, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes);
  for (const [name, value] of Object.entries(properties ?? {})) {
    if (name === "style") Object.assign(element.style, value);
    else element[name] = value;
  }
  element.append(...present(children));
  return element;
}

const present = (children) => children.flat(Infinity).filter((child) => child != null && child !== false);

const shown = new WeakMap();

const CONTROLS = "a, button, input, select";

/** Refills an element only if its data changed. The focus goes to the control of the same name, or else place. */
export function fill(element, data, render) {
  const key = JSON.stringify(data);
  if (shown.get(element) === key) return;
  shown.set(element, key);
  const focused = document.activeElement;
  const place = [...element.querySelectorAll(CONTROLS)].indexOf(focused);
  element.replaceChildren(...present([render(data)]));
  if (place < 0) return;
  const controls = [...element.querySelectorAll(CONTROLS)];
  const namesake = controls.find((control) => control.textContent === focused.textContent);
  (namesake ?? controls[place] ?? controls.at(-1))?.focus({ preventScroll: true });
}

export const pill = (state) => h(`span.pill.${state}`, null, state);

export function bar(fraction, state) {
  const done = h(`div.${state}`, { style: { width: `${100 * fraction}%` } });
  return h("div.bar", { role: "progressbar", ariaLabel: "Progress", ariaValueNow: Math.round(100 * fraction) }, done);
}

/** A list of [name, value] pairs. */
export function facts(pairs) {
  const rows = pairs.filter(Boolean).map(([name, value]) => h("div", null, h("dt", null, name), h("dd", null, value)));
  return h("dl.facts", null, rows);
}

/** One at a time. The second click of a double click lands on the backdrop, and must not close it. */
export function modal(title, ...children) {
  document.querySelector("dialog[open]")?.close();
  const close = h("button.plain", { ariaLabel: "Close", onclick: () => dialog.close() }, "✕");
  const body = h("div", null, h("header", null, h("h2", null, title), close), children);
  const dialog = h("dialog", { onclose: () => dialog.remove() }, body);
  dialog.onmousedown = (event) => event.target === dialog && event.detail < 2 && dialog.close();
  document.getElementById("view").append(dialog);
  dialog.showModal();
  return dialog;
}

export const alertBox = () => h("p.alert", { role: "alert", hidden: true });

export function warn(box, error) {
  Object.assign(box, { textContent: error?.message ?? "", hidden: !error });
  box.classList.toggle("passing", error?.status === null);
}

/** A handler that runs `work` once at a time, and shows a refusal in `box`. Disabling would take the focus away. */
export function attempt(box, work) {
  return async (event) => {
    event.preventDefault();
    const control = event.submitter ?? event.currentTarget;
    if (control.ariaBusy) return;
    control.ariaBusy = box.hidden = true;
    try {
      await work();
    } catch (error) {
      warn(box, error);
    } finally {
      control.ariaBusy = null;
    }
  };
}

/** A place to drop or choose a file. The input is emptied, so that it never shows a file that is not in use. */
export function dropZone(label, onFile) {
  const onchange = () => {
    const [file] = input.files;
    input.value = "";
    if (file) onFile(file);
  };
  const input = h("input", { type: "file", title: "", onchange });
  return h("label.drop", null, label, input);
}

export const options = (values) => values.map((value) => h("option", { value }, value));

export const table = (kind, headings, rows) =>
  h(kind, null, h("thead", null, h("tr", null, headings)), h("tbody", null, rows.map((cells) => h("tr", null, cells))));
