import { get, request, token } from "./api.js";
import { compareView } from "./compare.js";
import { alertBox, attempt, h } from "./dom.js";
import { formView } from "./form.js";
import { inMlflow } from "./format.js";
import { listView } from "./list.js";
import { studyView } from "./study.js";

const byId = (id) => document.getElementById(id);
let leaving = new AbortController();

function signInView() {
  const box = alertBox();
  const field = h("input", { type: "password", required: true, autocomplete: "current-password", pattern: "[ -~]+" });
  const onsubmit = attempt(box, async () => {
    const candidate = field.value.trim();
    await request("links", { headers: { Authorization: `Bearer ${candidate}` } }).catch((error) => {
      throw error.status === 401 ? new Error("That is not this service's token.") : error;
    });
    token.set(candidate);
    route();
  });
  queueMicrotask(() => field.focus());
  return h(
    "form.card.sign-in",
    { onsubmit },
    h("h1", null, "Sign in"),
    h("p.muted", null, "The token is PACELINE_TOKEN, or the contents of the file that paceline serve names as it starts."),
    h("label", null, "Token", field),
    box,
    h("button.primary", null, "Sign in"),
  );
}

function view(signal) {
  if (!token.get()) return signInView();
  const [, place, name, other] = location.hash.split("/");
  if (place === "compare") return compareView([name, other], signal);
  if (place === "studies" && /^[A-Za-z0-9][\w.-]*$/.test(name ?? "")) return studyView(name, signal);
  return place === "new" ? formView(name, signal) : listView(signal);
}

async function route() {
  leaving.abort();
  leaving = new AbortController();
  document.title = "paceline";
  byId("offline").hidden = true;
  byId("nav").hidden = !token.get();
  byId("view").replaceChildren(view(leaving.signal));
  if (!token.get()) return;
  const { mlflow } = await get("links").catch(() => ({}));
  Object.assign(byId("mlflow"), { href: inMlflow(`${mlflow}/#/experiments`), hidden: !mlflow });
}

byId("sign-out").onclick = () => (token.clear(), sessionStorage.clear(), route());
addEventListener("hashchange", route);
route();
