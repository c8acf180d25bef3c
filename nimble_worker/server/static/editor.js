// The question editor: one card for each question, to and from a job's JSON.

import { element } from "./answers.js";

const list = document.querySelector("#questions");
const template = document.querySelector("#question");

const HINTS = {
  noul: "Optional. true: what yes means",
  choice: "One option on each line, as label or label: meaning",
  score: "One level on each line, lowest first",
};

export function showQuestions(questions) {
  list.replaceChildren();
  for (const [id, question] of Object.entries(questions)) addQuestion(id, question);
}

/** A model's own questions take the editor's place; without any, it comes back. */
export function showOwnQuestions(questions) {
  for (const id of ["questions", "preset-row", "add-row"]) document.getElementById(id).hidden = Boolean(questions);
  const entries = Object.entries(questions ?? {});
  const tags = entries.filter(([, { type }]) => type === "noul").map(([id]) => id);
  const listed = (title, names) =>
    element("details", "", element("summary", "", `${title} (${names.length})`), element("p", "", names.join(", ")));
  const own = Object.assign(document.querySelector("#own"), { hidden: !questions });
  own.replaceChildren(
    element("p", "hint", "This model answers its own questions, and no others."),
    ...entries
      .filter(([, { type }]) => type !== "noul")
      .map(([id, { type, criteria }]) => listed(`${id}: a ${type}`, type === "score" ? criteria : Object.keys(criteria))),
    ...(tags.length ? [listed("Yes or no", tags)] : []),
  );
}

export function addQuestion(id = unusedId(), question = { type: "noul" }) {
  const card = template.content.firstElementChild.cloneNode(true);
  const fields = card.elements;
  fields.id.value = id;
  fields.type.value = question.type;
  fields.instructions.value = question.instructions ?? "";
  fields.threshold.value = question.threshold ?? "";
  fields.criteria.value = linesOf(question.criteria ?? []).join("\n");

  const describe = () => {
    card.setAttribute("aria-label", `Question ${fields.id.value}`);
    fields.criteria.placeholder = HINTS[fields.type.value];
    // For browsers that cannot size a field to its content.
    fields.criteria.rows = Math.min(8, fields.criteria.value.split("\n").length);
  };
  describe();
  card.addEventListener("input", describe);
  fields.remove.addEventListener("click", () => {
    (card.nextElementSibling?.elements.id ?? document.querySelector("#add")).focus();
    card.remove();
    list.dispatchEvent(new Event("input", { bubbles: true }));
  });
  list.append(card);
  return card;
}

/** Throws where JSON would silently keep only one of two entries. The server checks the rest. */
export function readQuestions() {
  const entries = [...list.children].map(({ elements: fields }) => {
    const id = fields.id.value.trim();
    const question = { type: fields.type.value };
    const instructions = fields.instructions.value.trim();
    const lines = fields.criteria.value.split("\n").map((line) => line.trim()).filter(Boolean);
    if (instructions) question.instructions = instructions;
    if (question.type === "score") question.criteria = lines;
    else if (question.type === "choice" || lines.length) {
      question.criteria = distinct(lines.map(labelAndMeaning), `options of ${id}`);
    }
    return [id, { ...question, ...thresholdIn(fields.threshold) }];
  });
  return distinct(entries, "questions");
}

/** What is no number is passed on as typed, for the server to refuse. */
export function thresholdIn(input) {
  const text = input.value.trim();
  const number = Number(text.replace(",", "."));
  return text ? { threshold: Number.isFinite(number) ? number : text } : {};
}

function linesOf(criteria) {
  if (Array.isArray(criteria)) return criteria;
  const isSide = (label) => label === "true" || label === "false";
  const entries = Object.entries(criteria);
  if (entries.every(([label, meaning]) => isSide(label) && meaning === null)) return [];
  return entries.map(([label, meaning]) => (meaning === null ? label : `${label}: ${meaning}`));
}

function labelAndMeaning(line) {
  const colon = line.indexOf(": ");
  return colon < 0 ? [line, null] : [line.slice(0, colon).trim(), line.slice(colon + 2).trim()];
}

function distinct(entries, what) {
  const seen = new Set();
  for (const [name] of entries) {
    if (seen.has(name)) throw new Error(`Two ${what} are named “${name}”. Rename one.`);
    seen.add(name);
  }
  return Object.fromEntries(entries);
}

function unusedId() {
  const taken = new Set([...list.children].map((card) => card.elements.id.value));
  let number = taken.size + 1;
  while (taken.has(`question_${number}`)) number += 1;
  return `question_${number}`;
}
