// The token stays in this origin's storage and goes out as a header. A cookie would reach other ports of this host.

const KEY = "paceline-token";

export const token = {
  get: () => localStorage.getItem(KEY),
  set: (value) => localStorage.setItem(KEY, value),
  clear: () => localStorage.removeItem(KEY),
};

export class Refusal extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

const SILENCE = "The service does not answer";

/** A refusal with no status means that the service was out of reach. Its alert goes once the service is back. */
export async function request(path, options = {}) {
  const headers = { Authorization: `Bearer ${token.get()}`, ...options.headers };
  const response = await fetch(path, { ...options, headers }).catch(() => null);
  if (!response || response.status === 502 || response.status === 504) throw new Refusal(null, SILENCE);
  document.querySelectorAll(".alert.passing").forEach((box) => (box.hidden = true));
  if (response.ok) return response;
  if (response.status === 401 && !options.headers?.Authorization) {
    token.clear();
    dispatchEvent(new Event("hashchange"));
  }
  const body = await response.json().catch(() => ({}));
  throw new Refusal(response.status, body.detail ?? `The service answered ${response.status}`);
}

export const get = async (path) => (await request(path)).json();

export async function post(path, body, type = "application/json") {
  const headers = typeof body === "string" ? { "Content-Type": type } : {};
  return (await request(path, { method: "POST", body, headers })).json();
}

export function withFile(file) {
  const body = new FormData();
  body.append("file", file);
  return body;
}

export async function download(path, filename, options) {
  const href = URL.createObjectURL(await (await request(path, options)).blob());
  Object.assign(document.createElement("a"), { href, download: filename }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

/**
 * Calls `step`, which returns the seconds to its next call, until `signal` aborts. Returns a function that calls it now.
 * Polling needs no open connection, of which a browser allows only six to one host over all of its tabs.
 */
export function poll(signal, step) {
  const banner = document.getElementById("offline");
  let wake = () => {};
  let woken = false;
  const now = () => ((woken = true), wake());
  document.addEventListener("visibilitychange", now, { signal });
  (async () => {
    while (!signal.aborted) {
      let seconds = 3;
      woken = false;
      try {
        seconds = await step();
        banner.hidden = true;
      } catch (error) {
        const cause = error instanceof Refusal ? error.message : SILENCE;
        banner.textContent = `${cause}. Trying again…`;
        banner.hidden = signal.aborted;
        console.error(error);
      }
      if (!woken) await new Promise((resolve) => setTimeout((wake = resolve), 1000 * (document.hidden ? 10 : seconds)));
    }
  })();
  return now;
}
