const NOTHING = "–";

export function value(x) {
  if (x == null) return NOTHING;
  if (typeof x !== "number") return typeof x === "object" ? JSON.stringify(x) : String(x);
  if (Number.isInteger(x)) return x.toLocaleString("en");
  if (Math.abs(x) >= 1e4 && Math.abs(x) < 1e12) return Math.round(x).toLocaleString("en");
  return Math.abs(x) < 1e-3 || Math.abs(x) >= 1e4 ? x.toExponential(2) : x.toPrecision(4);
}

/** Error rates are fractions in data and percentages on screen. A regression's error is an RMSE. */
export function metric(study, name, x) {
  if (x == null || !/^(val|test)_error$/.test(name) || study.task === "regression") return value(x);
  return `${(100 * x).toFixed(2)}%`;
}

export function spread(study, name, figures) {
  if (!figures) return NOTHING;
  const mean = metric(study, name, figures.mean);
  if (figures.sd == null) return mean;
  return `${mean} ± ${mean.endsWith("%") ? metric(study, name, figures.sd) : figures.sd.toPrecision(2)}`;
}

/** The winner's test figures as [label, metric, figures], the objective's first. */
export function tested({ best, task }) {
  const error = [task === "regression" ? "RMSE" : "error", "test_error", best?.test_error];
  const own = best?.test_error?.objective;
  return own ? [[own.name, "", own], error] : [error];
}

export function duration(seconds) {
  if (seconds == null) return NOTHING;
  if (seconds < 10) return `${seconds.toFixed(1)} s`;
  const s = Math.round(seconds);
  if (s < 60) return `${s} s`;
  if (s < 3600) return `${Math.floor(s / 60)} min ${s % 60} s`;
  return `${Math.floor(s / 3600)} h ${Math.floor((s % 3600) / 60)} min`;
}

export const date = (unix) => new Date(1000 * unix).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });

export const dataName = (spec) => spec.data.path ?? spec.data;

export const isActive = (study) => study.state === "queued" || study.state === "running";

export const ended = ({ counts }) => counts.complete + counts.pruned + counts.diverged + counts.failed;

export function trialCount(study) {
  const budget = study.spec.budget.trials;
  return value(ended(study)) + (budget ? ` / ${value(budget)}` : "");
}

/** What the user's files were taken for. */
export function reading({ task, data }) {
  const some = (names) => (names.length > 24 ? `${names.slice(0, 16).join(", ")} and ${names.length - 16} more` : names.join(", "));
  const leftOut = Object.entries(data.left_out).map(([name, why]) => `${name} (${why})`);
  const parts = [data.label.length ? `${task} of ${some(data.label)}` : task];
  if (data.columns.length) parts.push(`from ${some(data.columns)}`);
  if (leftOut.length) parts.push(`left out: ${some(leftOut)}`);
  return parts.join(" · ");
}
