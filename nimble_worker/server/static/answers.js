// Draws a result. Everything is set as text, never as markup: labels are the user's own.

const answers = document.querySelector("#answers");
const facts = document.querySelector("#facts");
const MOST_SHOWN = 8;
const UNFAMILIAR = "Unfamiliar: this is unlike the rows that the model was trained on.";

/** `ranked` is for a model's own questions: their order means nothing, and there may be thousands. */
export function showResult(result, milliseconds, ranked) {
  const all = Object.entries(result.answers);
  const notices = [...(all[0][1].unfamiliar ? [UNFAMILIAR] : []), ...(result.warnings ?? [])];
  const isTag = ([, answer]) => ranked && answer.type === "noul";
  const tags = all.filter(isTag).sort(([, a], [, b]) => b.noul - a.noul);
  const draw = ([id, answer]) => card(id, answer, ranked);
  answers.replaceChildren(
    ...notices.map((notice) => element("p", "notice warning", notice)),
    ...all.filter((entry) => !isTag(entry)).map(draw),
    ...folded(tags, draw, tags.filter(([, answer]) => answer.noul > 0.5).length),
  );
  const { id, ...parts } = result.fingerprint;
  const fingerprint = fact("Fingerprint", id);
  fingerprint.title = Object.entries(parts).map(([name, value]) => `${name}: ${value}`).join("\n");
  facts.replaceChildren(
    fact("Latency", `${Math.round(milliseconds)} ms`),
    fact("Tokens", String(result.usage.input_tokens)),
    fact("Model", result.model),
    fingerprint,
  );
  facts.hidden = false;
}

export function clearResult() {
  answers.replaceChildren();
  facts.hidden = true;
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
  const best = options.reduce((leader, option) => (option.share > leader.share ? option : leader));
  const verdict = answer.type === "score" ? `${answer.score.toFixed(2)} of ${options.length - 1}` : best.label;
  // A yes or no shows its confidence only where a threshold is compared with it.
  const confidence = answer.confidence ?? ("review" in answer ? Math.abs(2 * answer.noul - 1) : null);
  const heading = [
    element("h3", "", id),
    element("strong", "", verdict),
    ...(answer.review ? [element("span", "review", "review")] : []),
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
    label: answer.type === "score" ? `${key} · ${answer.legend[key]}` : key,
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
    element("span", "share", `${(100 * share).toFixed(1)}%`),
  );
}

function fact(name, value) {
  return element("div", "", element("dt", "", name), element("dd", "", value));
}

export function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children);
  return made;
}
