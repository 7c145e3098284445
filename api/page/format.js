const NOTHING = "–";

export function value(x) {
  if (x == null) return NOTHING;
  if (typeof x !== "number") return typeof x === "object" ? JSON.stringify(x) : String(x);
  const size = Math.abs(x);
  if (size >= 1e10 || (size > 0 && size < 1e-3)) return x.toExponential(2);
  return Number.isInteger(x) || size >= 1e3 ? Math.round(x).toLocaleString("en") : x.toPrecision(4);
}

export const count = (number, noun) => `${value(number)} ${noun}${number === 1 ? "" : "s"}`;

/** Error rates are fractions in data and percentages on screen. A regression's error is an RMSE. */
export const inPercent = (study, name) => /^(val|test)_error$/.test(name) && study.task !== "regression" && !study.spec.train;

export const metric = (study, name, x) => (x != null && inPercent(study, name) ? `${(100 * x).toFixed(2)}%` : value(x));

export function spread(study, name, figures) {
  if (!figures) return NOTHING;
  const mean = metric(study, name, figures.mean);
  if (figures.sd == null) return mean;
  return `${mean} ± ${mean.endsWith("%") ? metric(study, name, figures.sd) : value(+figures.sd.toPrecision(2)).replace(/(\.\d*[1-9])0+$/, "$1")}`;
}

/** The trial that was confirmed last, with its figures. Any stored model is its own. */
export const winner = (study) => (study.best?.confirmed ? study.best : study.earlier_winner);

/** The stored model's test figures as [label, metric, figures], the objective's first. */
export function tested(study) {
  const test = winner(study)?.test_error;
  const error = [study.task === "regression" ? "RMSE" : "error", "test_error", test];
  return study.spec.train ? [] : test?.objective ? [[test.objective.name, "", test.objective], error] : [error];
}

export function duration(seconds) {
  if (seconds == null) return NOTHING;
  if (seconds < 10) return `${seconds.toFixed(1)} s`;
  const s = Math.round(seconds);
  if (s < 60) return `${s} s`;
  if (s < 3600) return `${Math.floor(s / 60)} min${s % 60 ? ` ${s % 60} s` : ""}`;
  return `${Math.floor(s / 3600)} h ${Math.floor((s % 3600) / 60)} min`;
}

export const date = (unix) => new Date(1000 * unix).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });

export const subject = ({ spec, data_name }) => spec.train ?? `${spec.model} on ${data_name}`;

const ENDINGS = { trials: "ran all its trials", time: "used up its time", target: "met its target", space: "ran out of settings to try" };

export const ending = (study) => ENDINGS[study.ended_by];

/** A parameter as a spec gives it. */
export function domain(given) {
  if (given?.low == null) return (given?.choices ?? (Array.isArray(given) ? given : [given])).map(short).join(", ");
  return `${short(given.low)} to ${short(given.high)}${given.log ? ", log" : ""}`;
}

const short = (x) => (typeof x === "number" && x && Math.abs(x) < 1e-3 ? x.toExponential() : typeof x === "string" ? x : JSON.stringify(x));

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

/** The numbers of the trials that the stored model is made of. */
export const members = (study) => [...new Set(winner(study)?.ensemble?.trials ?? [winner(study)?.number])].sort((a, b) => a - b);

export function modelName(study) {
  const numbers = members(study);
  return numbers.length > 1 ? `the ensemble of ${numbers.length} trials` : `trial ${numbers[0]}'s model`;
}

/** Without this, MLflow opens the address in its GenAI view. */
export const inMlflow = (url) => `${url}?workflowType=machine_learning`;
