// Joins the form, the server and the answers.

import { clearResult, showResult } from "./answers.js";
import { addQuestion, readQuestions, showOwnQuestions, showQuestions, thresholdIn } from "./editor.js";
import { readImages } from "./images.js";
import * as snippets from "./snippets.js";

const SAMPLES = {
  triage: "I was charged twice for my March invoice. Please refund one of the payments today.",
  moderation: "You are an idiot and nobody here wants to read your garbage.",
  sentiment: "The battery lasts all week and the screen is gorgeous. Best purchase this year.",
};
const POLL_MILLISECONDS = 2000;

const find = (id) => document.getElementById(id);
// Relative, so that the page also works under a proxy's path prefix.
const baseUrl = new URL(".", location.href).href.replace(/\/$/, "");
let pending;
// Undefined until the server has said.
let hasOwnQuestions;

function readJob() {
  const asked = hasOwnQuestions ? {} : { questions: readQuestions() };
  return { state: find("text").value, ...asked, ...thresholdIn(find("threshold")) };
}

function authorization() {
  const key = find("key").value.trim();
  if (/[^!-~]/.test(key)) throw new Error("An API key is printable ASCII without spaces.");
  return key ? { Authorization: `Bearer ${key}` } : {};
}

async function learnQuestions() {
  const response = await fetch("v1/models", { headers: authorization() }).catch(() => null);
  const [model] = response?.ok ? (await response.json()).models : [];
  if (!model) return;
  hasOwnQuestions = "questions" in model;
  showOwnQuestions(model.questions);
  if (hasOwnQuestions && !pending && Object.values(SAMPLES).includes(find("text").value)) find("text").value = "";
  showSnippet();
}

async function classify() {
  pending?.abort(); // the server then drops that job
  const request = (pending = new AbortController());
  find("results").ariaBusy = "true";
  find("results").classList.remove("stale");
  try {
    if (hasOwnQuestions === undefined) await learnQuestions();
    const started = performance.now();
    const result = await post(readJob(), readImages(), request.signal);
    showResult(result, performance.now() - started, hasOwnQuestions);
    find("error").hidden = true;
  } catch (error) {
    if (request.signal.aborted) return;
    clearResult();
    Object.assign(find("error"), { textContent: error.message, hidden: false });
  }
  find("results").ariaBusy = "false";
  find("answers-title").scrollIntoView({ block: "nearest" });
}

function formOf(job, images) {
  const form = new FormData();
  form.append("request", JSON.stringify(job));
  for (const image of images) form.append("images", image);
  return form;
}

async function post(job, images, signal) {
  const headers = { ...authorization(), ...(images.length ? {} : { "Content-Type": "application/json" }) };
  const body = images.length ? formOf(job, images) : JSON.stringify(job);
  const response = await fetch("v1/systemone", { method: "POST", headers, body, signal }).catch(() => {
    const orImages = images.length ? " Or an image is too large, or its file has changed." : "";
    throw new Error(`The server cannot be reached. Is it still running?${orImages}`);
  });
  if (response.ok) return response.json();
  if (response.status === 401) {
    find("key-row").hidden = false;
    find("key").focus();
    showSnippet();
    throw new Error(headers.Authorization ? "The API key is wrong." : "This server needs an API key.");
  }
  const refusal = await response.json().catch(() => null);
  // A fleet's model may have been changed.
  if (refusal?.error?.field?.startsWith("questions")) await learnQuestions();
  throw new Error(refusal?.error?.message ?? `The server replied with status ${response.status}.`);
}

function showSnippet() {
  const write = snippets[find("language").querySelector(":checked").value];
  find("copy").textContent = "Copy";
  try {
    const names = readImages().map((image) => image.name);
    find("snippet").textContent = write(baseUrl, readJob(), names, !find("key-row").hidden);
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

async function watchReadiness() {
  const response = await fetch("ready").catch(() => null);
  const text = response ? (response.ok ? "Ready" : "Waiting for a model…") : "Server unreachable";
  const isNews = find("readiness").textContent !== text;
  if (isNews) find("readiness").textContent = text;
  find("readiness").classList.toggle("ready", Boolean(response?.ok));
  setTimeout(watchReadiness, POLL_MILLISECONDS);
  if (isNews && response?.ok) await learnQuestions();
}

function edited() {
  find("results").classList.toggle("stale", !find("facts").hidden);
  showSnippet();
}

function usePreset(questionSets) {
  const name = find("preset").value;
  const text = find("text");
  if (!text.value || Object.values(SAMPLES).includes(text.value)) text.value = SAMPLES[name] ?? "";
  showQuestions(questionSets[name]);
  edited();
}

find("job").addEventListener("submit", (event) => {
  event.preventDefault();
  classify();
});
document.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || !(event.ctrlKey || event.metaKey)) return;
  event.preventDefault();
  classify();
});
find("job").addEventListener("input", edited);
find("add").addEventListener("click", () => {
  const { id } = addQuestion().elements;
  id.focus();
  id.select();
  edited();
});
find("language").addEventListener("change", showSnippet);
find("copy").addEventListener("click", copySnippet);
if (navigator.userAgent.includes("Mac")) find("modifier").textContent = "⌘";

const questionSets = await (await fetch("playground/question-sets.json")).json();
find("preset").append(...Object.keys(questionSets).map((name) => new Option(name)));
find("preset").addEventListener("change", () => usePreset(questionSets));
usePreset(questionSets);
watchReadiness();
