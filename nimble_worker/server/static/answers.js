// Draws a result.

import { element, find } from "./dom.js";
import { asText } from "./json.js";
import { reworded } from "./mistakes.js";

const MOST_SHOWN = 8;
const UNFAMILIAR = "Unfamiliar: this is unlike the rows that the model was trained on, so check its answers.";
const BADGES = { review: "A person should check this: its confidence is under the threshold, or the text is unfamiliar.", unfamiliar: UNFAMILIAR };

const percent = (share) => `${(100 * share).toFixed(1)}%`;
const likeliest = (options) => options.reduce((leader, option) => (option.share > leader.share ? option : leader));

/** `ranked` is for a model's own questions: their order means nothing, and there may be thousands. */
export function showAnswers(result, ranked) {
  const all = Object.entries(result.answers);
  const notices = [...(all.some(([, answer]) => answer.unfamiliar) ? [UNFAMILIAR] : []), ...(result.warnings ?? []).map(reworded)];
  const isTag = ([, answer]) => ranked && answer.type === "noul" && all.length > MOST_SHOWN;
  const tags = all.filter(isTag).sort(([, a], [, b]) => b.noul - a.noul);
  const draw = ([id, answer]) => card(id, answer, ranked);
  find("answers").replaceChildren(
    ...notices.map((notice) => element("p", "notice warning", notice)),
    ...all.filter((entry) => !isTag(entry)).map(draw),
    ...folded(tags, draw, tags.filter(([, answer]) => answer.noul > 0.5).length),
  );
}

/** `milliseconds` is given for a lone job. */
export function showFacts(result, milliseconds) {
  const { id, ...parts } = result.fingerprint;
  const fingerprint = fact("Fingerprint", id);
  fingerprint.title = Object.entries(parts).map(([name, value]) => `${name}: ${value}`).join("\n");
  const costs = [fact("Latency", `${Math.round(milliseconds)} ms`), fact("Tokens", `${result.usage.input_tokens}`)];
  find("facts").replaceChildren(...(milliseconds ? costs : []), fact("Model", result.model), fingerprint);
}

export function clearResult() {
  find("answers").replaceChildren();
  find("facts").replaceChildren();
}

export function summaryOf(answer) {
  const { label, share } = likeliest(optionsOf(answer));
  return { label, share: percent(share) };
}

/** Empty unless one of the answers has that flag. */
export function badge(flag, ...answers) {
  if (!answers.some((answer) => answer[flag])) return "";
  return Object.assign(element("span", `badge ${flag}`, flag), { title: BADGES[flag] });
}

/** The first few, and the rest once they are asked for. */
function folded(items, draw, least = 0) {
  const rest = items.slice(Math.max(least, MOST_SHOWN));
  if (rest.length < 2) return items.map(draw);
  const more = element("details", "", element("summary", "", `and ${rest.length} more`));
  more.addEventListener("toggle", () => more.append(...rest.map(draw)), { once: true });
  return [...items.slice(0, -rest.length).map(draw), more];
}

function card(id, answer, ranked) {
  const options = optionsOf(answer);
  const isRanked = answer.type === "choice" && (ranked || options.length > 2 * MOST_SHOWN);
  if (isRanked) options.sort((a, b) => b.share - a.share);
  const best = likeliest(options);
  const verdict = answer.type === "score" ? `${answer.score.toFixed(2)} of ${options.length - 1}` : best.label;
  // A yes or no shows its confidence only where a threshold is compared with it.
  const confidence = answer.confidence ?? ("review" in answer ? Math.abs(2 * answer.noul - 1) : null);
  const heading = [
    element("h3", "", id),
    element("strong", "", verdict),
    badge("review", answer),
    element("span", "hint", confidence === null ? "" : `confidence ${confidence.toFixed(2)}`),
  ];
  return element(
    "article",
    isRanked ? "answer ranked" : "answer",
    element("div", "verdict", ...heading),
    ...folded(options, (option) => row(option, option === best), isRanked ? 0 : options.length),
  );
}

function optionsOf(answer) {
  if (answer.type === "noul") {
    return [{ label: "yes", share: answer.noul }, { label: "no", share: 1 - answer.noul }];
  }
  return Object.entries(answer.probabilities).map(([key, share]) => ({
    label: answer.type === "score" ? `${key} · ${asText(answer.legend[key])}` : key,
    share,
  }));
}

function row({ label, share }, isBest) {
  const bar = element("div", "bar");
  bar.style.width = `${100 * share}%`;
  return element(
    "div",
    isBest ? "option best" : "option",
    element("span", "label", label),
    element("div", "track", bar),
    element("span", "share", percent(share)),
  );
}

function fact(name, value) {
  return element("div", "", element("dt", "", name), element("dd", "", value));
}
