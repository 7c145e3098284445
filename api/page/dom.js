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

/** Refills an element only if its data changed, which keeps the reader's selection and focus. */
export function fill(element, data, render) {
  const key = JSON.stringify(data);
  if (shown.get(element) === key) return;
  shown.set(element, key);
  element.replaceChildren(...present([render(data)]));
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

export function modal(title, ...children) {
  const close = h("button.plain", { ariaLabel: "Close", onclick: () => dialog.close() }, "✕");
  const body = h("div", null, h("header", null, h("h2", null, title), close), children);
  const dialog = h("dialog", { onclose: () => dialog.remove() }, body);
  dialog.onmousedown = (event) => event.target === dialog && dialog.close();
  document.getElementById("view").append(dialog);
  dialog.showModal();
  return dialog;
}

export const alertBox = () => h("p.alert", { role: "alert", hidden: true });

/** A handler that runs `work` with its control disabled, and shows a refusal in `box`. */
export function attempt(box, work) {
  return async (event) => {
    event.preventDefault();
    const control = event.submitter ?? event.currentTarget;
    control.disabled = box.hidden = true;
    try {
      await work();
    } catch (error) {
      box.textContent = error.message;
      box.hidden = false;
    } finally {
      control.disabled = false;
    }
  };
}
