// Joins the form, the server and the answers.

import { clearResult, showAnswers, showFacts } from "./answers.js";
import { call } from "./api.js";
import { find } from "./dom.js";
import "./drops.js";
import { checked, fieldAt, readQuestions, thresholdIn, wordedFields } from "./editor.js";
import { readImages } from "./images.js";
import { labelOf, Mistakes, reworded, sentence, unmark, unmarkAll } from "./mistakes.js";
import { keepWork, restoreWork } from "./sets.js";
import * as snippets from "./snippets.js";
import { classifyFile, fileVersion, hasFile } from "./table.js";
import { knowsTasks, learnTasks, ownQuestions, taskName } from "./tasks.js";

const POLL_MILLISECONDS = 2000;
const CHANGED = "The server's tasks have changed. Check the questions, and classify again.";
const SWAPPED = "The run stopped, as the next rows would have come from another model. Classify again.";

const baseUrl = new URL(".", location.href).href.replace(/\/$/, "");
const keptTask = restoreWork();
const learn = () => learnTasks(keptTask);
// The run in progress, and the input that the answers on show are for.
let pending, asked;

function readJob(marks) {
  const state = hasFile() ? undefined : find("text").value;
  const threshold = thresholdIn(find("threshold"), marks);
  return { model: taskName(), state, ...(ownQuestions() ? {} : { questions: readQuestions(marks) }), ...threshold };
}

function currentInput() {
  const images = readImages().map(({ name, size, lastModified }) => [name, size, lastModified]);
  return JSON.stringify([readJob([]), fileVersion() ?? images]);
}

function requestOf(job) {
  if (!readImages().length) return job;
  const form = new FormData();
  form.append("request", JSON.stringify(job));
  for (const image of readImages()) form.append("images", image);
  return form;
}

async function ask(signal) {
  if (!knowsTasks()) await learn();
  const job = checked((marks) => {
    const isEmpty = !hasFile() && !find("text").value.trim() && !readImages().length;
    if (isEmpty) marks.push([find("text"), "Write or paste a text to classify."]);
    return readJob(marks);
  });
  const input = currentInput();
  if (hasFile()) {
    clearResult();
    asked = input;
    showStaleness();
    return classifyFile(job, signal, showFacts);
  }
  const started = performance.now();
  const result = await call("systemone", requestOf(job), { signal });
  showAnswers(result, !job.questions);
  showFacts(result, performance.now() - started);
  asked = input;
  revealResults();
  // A lone model that replaced a fleet's tasks answers under any name.
  if (job.model && job.model !== result.model) await learnQuietly();
}

async function classify() {
  if (pending && hasFile()) return;
  pending?.abort(); // the server then drops that job
  const run = (pending = new AbortController());
  unmarkAll();
  find("error").hidden = true;
  showBusy(true);
  try {
    await ask(run.signal);
  } catch (error) {
    if (!run.signal.aborted) await showFailure(error);
  }
  if (pending !== run) return;
  pending = null;
  showBusy(false);
  showStaleness();
}

async function showFailure(error) {
  // A fleet's tasks may have been changed.
  const isSwapped = error.code === "fingerprint_mismatch";
  const hasChanged = (isSwapped || ["model", "questions"].includes(error.location?.[0])) && (await learn().catch(() => false));
  const mistakes = error instanceof Mistakes ? error : !hasChanged && mistakeOf(error);
  if (mistakes) return mistakes.show();
  if (!hasFile()) clearResult();
  const message = isSwapped ? SWAPPED : hasChanged ? CHANGED : error.message;
  Object.assign(find("error"), { textContent: sentence(message), hidden: false });
  revealResults();
}

/** The server's refusal, at its field and under that field's label. */
function mistakeOf({ code, location: [part, id, key] = [], reason }) {
  const say = (field, subject) => reason && field.checkVisibility() && new Mistakes([field, sentence(`${subject} ${reworded(reason)}`)]);
  if (code === "prompt_too_long") return say(longestAt(part, id), "Too long for this model:");
  if (part === "state") return say(find("text"), "The text");
  if (part === "images") return say(find("text"), readImages()[id] ? `“${readImages()[id].name}”` : "Images:");
  if (part !== "questions") return null;
  const field = fieldAt(id, key);
  if (!field) return say(find("add"), "The set");
  return say(field, reason?.startsWith("options ") ? "The" : labelOf(field));
}

/** A prompt joins a text, a wording and options, and the server may blame all the questions at once. */
function longestAt(part, id) {
  const asked = part === "questions" ? wordedFields(id).filter((field) => field.checkVisibility()) : [];
  const fields = id !== undefined && asked.length ? asked : [find("text"), ...asked];
  return fields.reduce((longest, field) => (field.value.length > longest.value.length ? field : longest));
}

function showBusy(isBusy) {
  if (!isBusy && document.activeElement === find("stop")) find("classify").focus();
  find("results").ariaBusy = `${isBusy}`;
  find("classify").textContent = isBusy ? "Classifying…" : "Classify";
  document.body.classList.toggle("busy", isBusy);
}

function showStaleness() {
  const isStale = Boolean(find("answers").firstChild) && asked !== currentInput();
  find("results").classList.toggle("stale", isStale);
  find("stale").hidden = !isStale;
}

/** On a phone they are under all the questions, and beside them they may have been scrolled away. */
function revealResults() {
  const { top } = find("results").getBoundingClientRect();
  if (top < 0 || top > innerHeight / 2) find("results").scrollIntoView();
}

function showSnippet() {
  const write = snippets[find("language").querySelector(":checked").value];
  const names = readImages().map((image) => image.name);
  find("copy").textContent = "Copy";
  if (hasFile()) return;
  try {
    find("snippet").textContent = write(baseUrl, checked(readJob), names, !find("key-row").hidden);
  } catch (error) {
    find("snippet").textContent = `# ${error.message}`;
  }
}

async function copySnippet() {
  try {
    await navigator.clipboard.writeText(find("snippet").textContent);
    find("copy").textContent = "Copied";
  } catch {
    // Plain HTTP beyond loopback has no clipboard API.
    getSelection().selectAllChildren(find("snippet"));
    find("copy").textContent = document.execCommand("copy") ? "Copied" : "Selected";
  }
}

// Classify reports whatever is wrong.
const learnQuietly = () => learn().catch(showSnippet);

async function watchReadiness() {
  const response = await fetch("ready").catch(() => null);
  const text = response ? (response.ok ? "Ready" : "Waiting for a model…") : "Server unreachable";
  const isNews = find("readiness").textContent !== text;
  if (isNews && response?.ok) await learnQuietly();
  if (isNews) find("readiness").textContent = text;
  find("readiness").classList.toggle("ready", Boolean(response?.ok));
  setTimeout(watchReadiness, POLL_MILLISECONDS);
}

function edited() {
  keepWork(taskName() ?? keptTask);
  showStaleness();
  showSnippet();
}

find("job").addEventListener("submit", (event) => {
  event.preventDefault();
  classify();
});
document.addEventListener("keydown", (event) => {
  if (event.key === "Escape") pending?.abort();
  if (event.key !== "Enter" || !(event.ctrlKey || event.metaKey)) return;
  event.preventDefault();
  classify();
});
find("job").addEventListener("input", ({ target }) => {
  unmark(target === find("images") ? find("text") : target);
  edited();
});
find("file").addEventListener("change", showStaleness);
find("stop").addEventListener("click", () => pending?.abort());
find("key").addEventListener("change", learnQuietly);
addEventListener("focus", learnQuietly);
find("language").addEventListener("change", showSnippet);
find("copy").addEventListener("click", copySnippet);
if (navigator.userAgent.includes("Mac")) find("modifier").textContent = "⌘";

edited();
watchReadiness();
