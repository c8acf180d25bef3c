// The question editor: one card for each question, to and from a job's JSON.
// A draft is what a card holds, mistakes and all, with the question that it was made from as `source`.

import { announceEdit, counted, find } from "./dom.js";
import { asText, ordered } from "./json.js";
import { Mistakes, unmark } from "./mistakes.js";
import { criteriaIn, optionsIn, textOf } from "./options.js";

const list = find("questions");
const sources = new WeakMap();
const FIELDS = ["id", "type", "instructions", "criteria", "threshold"];
const OPTIONS = {
  noul: ["Meanings", "Optional. yes: what counts as yes"],
  choice: ["Options", "One on each line, as label or label: meaning"],
  score: ["Levels", "One on each line, lowest first"],
};

/** Without wording of its own, a question is asked by its name. */
export function draftOf(id, source) {
  const instructions = asText(source.instructions ?? id);
  return { id, type: source.type, instructions, criteria: textOf(source), threshold: `${source.threshold ?? ""}`, source };
}

export function readDrafts() {
  const typed = (card) => Object.fromEntries(FIELDS.map((name) => [name, card.elements[name].value]));
  return [...list.children].map((card) => ({ ...typed(card), source: sources.get(card) }));
}

export function showDrafts(drafts) {
  list.replaceChildren();
  drafts.forEach(addCard);
}

function addCard(draft) {
  const card = find("question").content.firstElementChild.cloneNode(true);
  const fields = card.elements;
  for (const name of FIELDS) fields[name].value = draft[name] ?? "";
  sources.set(card, draft.source);

  const describe = () => {
    const type = fields.type.value;
    const [title, placeholder] = OPTIONS[type];
    const count = optionsIn(fields.criteria.value, type).length;
    card.ariaLabel = `Question ${fields.id.value}`;
    card.querySelector(".options-title").textContent = title;
    card.querySelector(".count").textContent = count && type !== "noul" ? counted(count, title.slice(0, -1).toLowerCase()) : "";
    fields.criteria.placeholder = placeholder;
    // For browsers that cannot size a field to its content.
    fields.criteria.rows = Math.min(8, fields.criteria.value.split("\n").length);
  };
  describe();
  card.addEventListener("input", describe);
  fields.type.addEventListener("input", () => unmark(fields.criteria));
  fields.remove.addEventListener("click", () => {
    (card.nextElementSibling?.elements.id ?? find("add")).focus();
    card.remove();
    announceEdit(list);
  });
  list.append(card);
  return card;
}

/** Adds what is wrong to `marks`. */
export function readQuestions(marks) {
  if (!list.children.length) marks.push([find("add"), "Add a question, or choose a preset."]);
  const questions = new Map();
  for (const card of list.children) {
    const { id: name, type, instructions, criteria, threshold } = card.elements;
    const id = name.value.trim();
    if (!id) marks.push([name, "Give this question a name."]);
    else if (questions.has(id)) marks.push([name, `Another question is named “${id}”. Rename one.`]);
    if (!instructions.value.trim()) marks.push([instructions, "Write the question that the model should answer."]);

    // A field that was left alone keeps what its text cannot show, such as a structure or a line break.
    const source = sources.get(card);
    const before = source && draftOf(id, source);
    const isKept = (field) => field.value === before?.[field.name].replace(/\r\n?/g, "\n");
    const question = { type: type.value };
    question.instructions = isKept(instructions) ? (source.instructions ?? undefined) : instructions.value.trim();
    try {
      const isSame = isKept(type) && isKept(criteria) && criteria.value;
      question.criteria = isSame ? source.criteria : criteriaIn(criteria.value, type.value);
    } catch (error) {
      marks.push([criteria, error.message]);
    }
    questions.set(id, { ...question, ...thresholdIn(threshold, marks) });
  }
  return ordered([...questions]);
}

export function thresholdIn(field, marks) {
  const text = field.value.trim().replace(",", ".");
  if (!text) return {};
  const threshold = Number(text);
  if (threshold >= 0 && threshold <= 1) return { threshold };
  const percent = Number(text.replace("%", ""));
  const hint = percent > 1 && percent <= 100 ? `for ${percent}%, write ${+(percent / 100).toPrecision(12)}` : "such as 0.8";
  marks.push([field, `Give a number from 0 to 1: ${hint}.`]);
  return {};
}

/** What `read` returns, unless it marked a field. */
export function checked(read) {
  const marks = [];
  const value = read(marks);
  if (marks.length) throw new Mistakes(...marks);
  return value;
}

/** The field of a refusal at `questions.<id>.<key>`, if the editor has one. */
export function fieldAt(id, key) {
  const card = [...list.children].find(({ elements }) => elements.id.value.trim() === id);
  return card?.elements[FIELDS.includes(key) ? key : "instructions"];
}

/** The wording and options of that question, or of all. */
export function wordedFields(id) {
  const cards = [...list.children].filter(({ elements }) => id === undefined || elements.id.value.trim() === id);
  return cards.flatMap(({ elements }) => [elements.instructions, elements.criteria]);
}

find("add").addEventListener("click", () => {
  const taken = new Set(readDrafts().map(({ id }) => id));
  let number = taken.size + 1;
  while (taken.has(`question_${number}`)) number += 1;
  const { id } = addCard({ id: `question_${number}`, type: "noul" }).elements;
  unmark(find("add"));
  id.focus();
  id.select();
  announceEdit(list);
});
