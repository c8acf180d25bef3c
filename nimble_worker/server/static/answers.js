// Draws a result. Everything is set as text, never as markup: labels are the user's own.

const answers = document.querySelector("#answers");
const facts = document.querySelector("#facts");

export function showResult(result, milliseconds) {
  answers.replaceChildren(
    ...(result.warnings ?? []).map((warning) => element("p", "notice warning", warning)),
    ...Object.entries(result.answers).map(([id, answer]) => card(id, answer)),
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

function card(id, answer) {
  const options = optionsOf(answer);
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
    "answer",
    element("div", "verdict", ...heading),
    ...options.map((option) => row(option, option === best)),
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

function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children);
  return made;
}
