// Whole sets of questions: presets, files, undoing either, and keeping the work through a reload.

import { call, checkSize } from "./api.js";
import { announceEdit, download, find, onPick } from "./dom.js";
import { checked, draftOf, readDrafts, readQuestions, showDrafts, thresholdIn } from "./editor.js";
import { parse } from "./json.js";
import { sentence, showAt, unmark } from "./mistakes.js";

const SAMPLES = {
  triage: "I was charged twice for my March invoice. Please refund one of the payments today.",
  moderation: "You are an idiot and nobody here wants to read your garbage.",
  sentiment: "The battery lasts all week and the screen is gorgeous. Best purchase this year.",
};
// The number is the version of what is stored.
const STORED = `nimble-playground-1:${location.pathname}`;
const presets = parse(await (await fetch("playground/question-sets.json")).text());
// The user's own work that was last replaced.
let replaced = null;

const draftsOf = (questions) => Object.entries(questions).map(([id, question]) => draftOf(id, question));
const readWork = () => ({ drafts: readDrafts(), threshold: find("threshold").value });

function presetInUse() {
  const typed = (drafts) => JSON.stringify(drafts.map((draft) => ({ ...draft, source: null })));
  const current = typed(readDrafts());
  return Object.keys(presets).find((name) => typed(draftsOf(presets[name])) === current);
}

/** Only the user's own work is set aside, so that it outlasts a look through the presets. */
function replaceWork(work, isUndo = false) {
  if (!presetInUse() && readDrafts().length) replaced = readWork();
  else if (isUndo) replaced = null;
  showDrafts(work.drafts);
  find("threshold").value = work.threshold;
  announceEdit(find("threshold"));
}

export const hasSampleText = () => Object.values(SAMPLES).includes(find("text").value);

export function offerSampleText() {
  if (!find("text").value || hasSampleText()) find("text").value = SAMPLES[presetInUse()] ?? find("text").value;
}

export async function loadSet(file) {
  try {
    checkSize(file);
    const { questions, threshold } = await call("playground/questions", file);
    unmark(find("load"));
    replaceWork({ drafts: draftsOf(questions), threshold: `${threshold ?? ""}` });
  } catch (error) {
    showAt(find("load"), error, `${file.name} was not loaded. ${sentence(error.message)}`);
  }
}

/** Questions outlast the tab. A text may be private, so only the tab keeps it. */
export function keepWork(task) {
  find("preset").value = presetInUse() ?? "";
  find("replaced").hidden = !replaced;
  const kept = { ...readWork(), replaced, task };
  try {
    localStorage.setItem(STORED, JSON.stringify(kept));
    sessionStorage.setItem(STORED, JSON.stringify({ ...kept, text: find("text").value }));
    find("unkept").hidden = true;
  } catch {
    find("unkept").hidden = false;
  }
}

/** Returns the task that was chosen. */
export function restoreWork() {
  try {
    const kept = parse(sessionStorage.getItem(STORED) ?? localStorage.getItem(STORED));
    showDrafts(kept.drafts);
    find("threshold").value = kept.threshold;
    find("text").value = kept.text ?? "";
    replaced = kept.replaced;
    return kept.task;
  } catch {
    // A first visit, or a browser that stores nothing.
    showDrafts(draftsOf(Object.values(presets)[0]));
  } finally {
    offerSampleText();
  }
}

find("preset").append(...Object.keys(presets).map((name) => new Option(name)));
find("preset").addEventListener("input", ({ target }) => {
  replaceWork({ ...readWork(), drafts: draftsOf(presets[target.value]) });
  offerSampleText();
});
find("undo").addEventListener("click", () => {
  replaceWork(replaced, true);
  find("preset").focus();
});
onPick(find("load"), find("set-picker"), ([file]) => loadSet(file));
find("save").addEventListener("click", () => {
  try {
    const set = checked((marks) => ({ ...thresholdIn(find("threshold"), marks), questions: readQuestions(marks) }));
    download("questions.json", `${JSON.stringify(set, null, 2)}\n`, "application/json");
  } catch (error) {
    showAt(find("save"), error);
  }
});
