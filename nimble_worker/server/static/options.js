// A question's options, to and from the lines that a person types. Each line is `label` or
// `label: meaning`, and a label that would be misread is put in quotes.

import { asText, ordered } from "./json.js";

const QUOTED = /^("(?:[^"\\\t]|\\["\\/bfnrt]|\\u[\da-fA-F]{4})*")(?::\s+(.*))?$/;
const SIDES = new Map([["yes", "true"], ["true", "true"], ["no", "false"], ["false", "false"]]);

export function textOf({ type, criteria }) {
  const entries = Array.isArray(criteria) ? criteria.map((label) => [asText(label), null]) : Object.entries(criteria ?? {});
  const line = ([label, meaning]) => {
    const isPlain = !/^["\s]|[\s:]$|[\n\r]/.test(label) && (type === "score" || !label.includes(": "));
    const shown = isPlain && (entries.length > 1 || !label.includes(",")) ? label : JSON.stringify(label);
    return meaning === null ? shown : `${shown}: ${asText(meaning).replace(/\s*[\n\r]\s*/g, " ")}`;
  };
  if (type !== "noul") return entries.map(line).join("\n");
  const described = entries.filter(([, meaning]) => meaning !== null);
  return described.map(([side, meaning]) => line([side === "true" ? "yes" : "no", meaning])).join("\n");
}

/** Pairs of a label and its meaning. A lone line is a list with commas, as one option is no choice. */
export function optionsIn(text, type) {
  let lines = text.split("\n").map((line) => line.trim()).filter(Boolean);
  if (lines.length === 1 && !QUOTED.test(lines[0]) && !lines[0].includes(": ")) {
    lines = lines[0].split(/[,，、]/).map((label) => label.trim()).filter(Boolean);
  }
  return lines.map((line) => {
    const [, quoted, meaning = null] = QUOTED.exec(line) ?? [];
    if (quoted && (type !== "score" || meaning === null)) return [JSON.parse(quoted), meaning];
    const colon = type === "score" ? -1 : line.indexOf(": ");
    return colon < 0 ? [line, null] : [line.slice(0, colon).trim(), line.slice(colon + 2).trim()];
  });
}

/** Undefined for a yes or no that describes neither side. Throws what is wrong, in the page's words. */
export function criteriaIn(text, type) {
  let options = optionsIn(text, type);
  if (type === "noul") {
    options = options.map(([label, meaning]) => [SIDES.get(label.toLowerCase()), meaning]);
    if (options.some(([side]) => !side)) throw new Error("Start each line with “yes: ” or “no: ”, or leave this empty.");
    if (new Set(options.map(([side]) => side)).size < options.length) throw new Error("Describe yes and no once each.");
    return options.length ? ordered(options) : undefined;
  }
  const labels = options.map(([label]) => label);
  if (labels.length < 2) throw new Error(`Give at least two ${type === "score" ? "levels" : "options"}, one on each line.`);
  if (type === "score") return labels;
  if (labels.some((label) => !label.trim())) throw new Error("An option has no name before its colon.");
  const repeated = labels.find((label, index) => labels.indexOf(label) < index);
  if (repeated) throw new Error(`Two options are named “${repeated}”. Rename one.`);
  return ordered(options);
}
