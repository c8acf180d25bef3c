// What the server offers: the choice among its tasks, and the questions that a task has of its own.

import { call } from "./api.js";
import { announceEdit, counted, element, find } from "./dom.js";
import { asText } from "./json.js";
import { hasSampleText, offerSampleText } from "./sets.js";

const TYPES = { noul: "Yes or no", choice: "Choice", score: "Score" };
const MOST_SHOWN = 12;
const chooser = find("task");
let models = [];

const chosen = () => models.find(({ name }) => name === chooser.value);
export const knowsTasks = () => models.length > 0;
export const ownQuestions = () => chosen()?.questions;
/** A lone model answers under any name, so it needs none. */
export const taskName = () => (models.length > 1 ? chooser.value : undefined);

/** Returns whether anything changed. `wanted` is chosen if it is there. */
export async function learnTasks(wanted) {
  const listed = (await call("models")).models;
  if (!listed.length || JSON.stringify(listed) === JSON.stringify(models)) return false;
  const first = listed.find(({ name }) => name === (taskName() ?? wanted)) ?? listed.find((model) => model.default);
  models = listed;
  chooser.replaceChildren(...models.map(({ name }) => new Option(name, name, false, name === first?.name)));
  find("task-row").hidden = models.length < 2;
  announceEdit(chooser);
  return true;
}

chooser.addEventListener("input", () => {
  const own = ownQuestions();
  for (const part of document.querySelectorAll(".editing")) part.hidden = Boolean(own);
  find("own").hidden = !own;
  if (!own) return offerSampleText();
  if (hasSampleText() && find("results").ariaBusy !== "true") find("text").value = "";
  const entries = Object.entries(own);
  const isTag = ([, { type }]) => type === "noul" && entries.length > MOST_SHOWN;
  const tags = entries.filter(isTag).map(([id]) => [id, null]);
  find("own").replaceChildren(
    element("p", "hint", `${chooser.value} answers its own questions, which cannot be edited.`),
    ...entries.filter((entry) => !isTag(entry)).map(card),
    ...(tags.length ? [element("article", "own", labels(tags, "yes-or-no question"))] : []),
  );
});

function card([id, { type, instructions, criteria, threshold }]) {
  const options = type === "score" ? criteria.map((level) => [asText(level), null]) : Object.entries(criteria);
  const review = typeof threshold === "number" ? `, review below ${+threshold.toPrecision(3)}` : "";
  return element(
    "article",
    "own",
    element("div", "verdict", element("h3", "", id), element("span", "hint", TYPES[type] + review)),
    ...(instructions ? [element("p", "", asText(instructions))] : []),
    ...(type === "noul" ? [] : [labels(options, type === "score" ? "level" : "option")]),
  );
}

function labels(options, noun) {
  const list = element("ul", "labels");
  for (const [label, meaning] of options) list.append(element("li", "", meaning ? `${label}: ${asText(meaning)}` : label));
  if (options.length <= MOST_SHOWN) return list;
  return element("details", "", element("summary", "", counted(options.length, noun)), list);
}
