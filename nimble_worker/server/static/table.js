// A small CSV. The server reads it as `batch` does, and each of its rows is then an ordinary job.

import { badge, summaryOf } from "./answers.js";
import { call, checkSize } from "./api.js";
import { announceEdit, counted, download, element, find, onPick } from "./dom.js";
import { ordered } from "./json.js";
import { labelOf, Mistakes, reworded, sentence, showAt, unmarkAll } from "./mistakes.js";

const AT_ONCE = 4;
const RETRY_SECONDS = [1, 2, 4];
const LONGEST_SHOWN = 300;
// Laying out a long table takes longer than a small model's answer.
const REDRAW_MILLISECONDS = 500;
// Any other error would strike the next row too, so it ends the run.
const ROW_ERRORS = ["prompt_too_long", "job_quarantined", "scoring_failed", "deadline_exceeded"];
// The reader's messages name `batch`'s flags. Each has a field of that id.
const FLAGS = ["encoding", "delimiter", "header-row", "no-quotes", "keep-short-rows"];

// The open file: its name and bytes, and the latest reading of them.
let file = null;

const listed = (...facts) => facts.filter(Boolean).join(" · ");

export const hasFile = () => Boolean(file);
/** Differs whenever the rows may. */
export const fileVersion = () => file?.version;

export function openFile(picked) {
  const bytes = new Promise((resolve, reject) => {
    checkSize(picked, "; `nimble-worker batch` takes any size");
    const reader = Object.assign(new FileReader(), { onerror: () => reject(reader.error) });
    reader.onload = () => resolve(reader.result.split("base64,")[1] ?? "");
    reader.readAsDataURL(picked);
  });
  find("file-name").textContent = picked.name;
  find("column").replaceChildren();
  for (const id of FLAGS) Object.assign(find(id), { value: "", checked: false });
  find("reading").open = false;
  setFile({ name: picked.name, bytes });
  find("column").focus();
  reread();
}

function setFile(opened) {
  file = opened;
  unmarkAll();
  document.body.classList.toggle("with-file", hasFile());
  announceEdit(find("file"));
}

function reread() {
  const reading = file;
  file.version = Math.random();
  readFile().catch((error) => reading === file && error.show());
}

/** Throws Mistakes. */
async function readFile() {
  const { name, bytes, version } = file;
  const isCurrent = () => version === file?.version;
  find("file-facts").textContent = "Reading…";
  find("doubts").replaceChildren();
  try {
    const upload = {
      file: await bytes,
      column: find("column").value || null,
      encoding: find("encoding").value.trim() || null,
      delimiter: find("delimiter").value || null,
      header_row: find("header-row").value ? Math.max(0, Math.trunc(find("header-row").value)) : null,
      no_quotes: find("no-quotes").checked,
      keep_short_rows: find("keep-short-rows").checked,
    };
    const table = await call("playground/rows", upload);
    if (isCurrent()) showFile(table);
    return { ...table, name, upload: { ...upload, column: table.column } };
  } catch (error) {
    if (isCurrent()) find("file-facts").textContent = "";
    throw error instanceof Mistakes ? error : mistakeOf(error.message);
  }
}

function showFile({ columns, column, encoding, total, skipped, doubts }) {
  const none = Object.assign(new Option("Choose one", ""), { hidden: true });
  find("column").replaceChildren(none, ...columns.map((name) => new Option(name, name, false, name === column)));
  find("file-facts").textContent = listed(counted(total, "row"), skipped, `read as ${encoding.replace("-sig", "").toUpperCase()}`);
  find("doubts").replaceChildren(...doubts.map((doubt) => element("p", "notice warning", sentence(withLabels(doubt)))));
}

function mistakeOf(message) {
  const flag = FLAGS.find((id) => message.includes(`--${id}`));
  if (flag) find("reading").open = true;
  return new Mistakes([find(flag ?? "column"), sentence(withLabels(message).replaceAll("`", ""))]);
}

function withLabels(message) {
  const label = (text, id) => text.replace(`--${id}: `, "").replace(`give --${id}`, `set --${id}`).replaceAll(`--${id}`, labelOf(find(id)));
  return FLAGS.reduce(label, message.replace(/--header-row (?=\d)/g, "$&to "));
}

function rowMistake({ code, message }, column) {
  if (code === "prompt_too_long") return sentence(`Too long for this model: ${reworded(message.replace(/^.*?: /s, ""))}`);
  const subject = [`${column}: `, "state: "].find((start) => message.startsWith(start));
  return sentence(subject ? `The text ${message.slice(subject.length)}` : withLabels(message));
}

/** Every row ends with answers or an error, also when the run is stopped or fails. */
export async function classifyFile(job, signal, showFacts) {
  const table = await readFile();
  signal.throwIfAborted();
  find("reading").open ||= table.column === null;
  if (table.column === null) throw new Mistakes([find("column"), "Choose the column that holds the texts. If the file has no header, set “Header row” to 0."]);
  const results = table.rows.map(({ error }) => error && { error });
  const waiting = [...results.keys()].filter((index) => !results[index]);
  const view = tableView(table, results);
  let fingerprint, failure;

  const next = async () => {
    const index = waiting.shift();
    const { number, state } = table.rows[index];
    // All rows come from the same model, even if a fleet's is changed meanwhile.
    const headers = fingerprint && { "X-Nimble-Fingerprint": fingerprint };
    try {
      const result = await patiently(() => call("systemone", { ...job, state }, { signal, headers }), signal);
      signal.throwIfAborted();
      if (!fingerprint) showFacts(result);
      fingerprint = result.fingerprint.id;
      results[index] = { answers: ordered(Object.entries(result.answers).map(likeliestOnly)), warnings: result.warnings };
      view.update(index, result.answers);
    } catch (error) {
      if (!ROW_ERRORS.includes(error.code) && error.location?.[0] !== "state") return void (failure ??= error);
      results[index] = { error: { row: number, code: error.code, message: error.message } };
      view.update(index);
    }
  };
  const lane = async (isDone = () => false) => {
    while (waiting.length && !failure && !isDone()) await next();
  };
  await lane(() => fingerprint);
  await Promise.all(Array.from({ length: AT_ONCE }, () => lane()));

  const message = `was not answered, as the run ${signal.aborted ? "was stopped" : "failed"}`;
  table.rows.forEach(({ number }, index) => (results[index] ??= { error: { row: number, code: "cancelled", message } }));
  view.finish();
  if (failure) throw failure;
}

async function patiently(send, signal) {
  for (const seconds of RETRY_SECONDS) {
    try {
      return await send();
    } catch (error) {
      if (!["overloaded", "unavailable"].includes(error.code)) throw error;
      await new Promise((resolve) => {
        setTimeout(resolve, 1000 * seconds);
        signal.addEventListener("abort", resolve, { once: true });
      });
    }
  }
  return send();
}

/** A model may have thousands of options, and a CSV has a column only for the chosen one. */
function likeliestOnly([id, answer]) {
  if (answer.type !== "choice") return [id, answer];
  return [id, { ...answer, probabilities: { [answer.choice]: answer.probabilities[answer.choice] } }];
}

function tableView(table, results) {
  const [progress, counts, head] = [element("progress", ""), element("p", "counts"), element("tr", "")];
  const save = Object.assign(element("button", "", "Download CSV"), { id: "download", disabled: true });
  const lines = table.rows.map(() => element("tr", ""));
  const body = element("tbody", "");
  const scroller = element("div", "scroller", element("table", "", element("thead", "", head), body));
  Object.assign(scroller, { tabIndex: 0, role: "region", ariaLabel: "The rows and their answers" });
  Object.assign(progress, { max: table.total, ariaLabel: "Rows done" });
  const changed = [];
  let ids = [], redraw;

  const draw = (index) => {
    const { number, state = "" } = table.rows[index];
    const { answers, warnings = [], error } = results[index] ?? {};
    const text = element("td", "text", state.length > LONGEST_SHOWN ? `${state.slice(0, LONGEST_SHOWN)}…` : state);
    text.dir = "auto";
    text.append(" ", badge("unfamiliar", ...Object.values(answers ?? {})), ...warnings.map((warning) => element("p", "warning", reworded(warning))));
    const instead = error ? element("td", "mistake", rowMistake(error, table.column)) : element("td", "hint", "…");
    instead.colSpan = Math.max(1, ids.length);
    const cells = answers ? ids.map((id) => answerCell(id, answers[id])) : [instead];
    lines[index].replaceChildren(element("td", "hint", `${number}`), text, ...cells);
  };
  const drawAll = () => {
    const titles = ["Row", table.column, ...(ids.length ? ids : ["Answers"])];
    head.replaceChildren(...titles.map((title) => Object.assign(element("th", "", title), { scope: "col" })));
    lines.forEach((_, index) => draw(index));
  };
  const count = () => {
    const done = results.filter(Boolean);
    const having = (flag) => done.filter(({ answers = {} }) => Object.values(answers).some((answer) => answer[flag])).length;
    const errors = done.filter(({ error }) => error).length;
    const notes = [[errors, "with an error"], [having("review"), "to review"], [having("unfamiliar"), "unfamiliar"]];
    const said = notes.filter(([number]) => number).map(([number, what]) => `${number} ${what}`);
    counts.textContent = listed(`${(done.length - errors).toLocaleString("en")} of ${counted(table.total, "row")} answered`, ...said, table.skipped);
    progress.value = done.length;
  };

  save.addEventListener("click", async () => {
    try {
      const { csv } = await call("playground/answers", { ...table.upload, results });
      download(`${table.name.replace(/\.[^.]*$/, "")}-answers.csv`, csv, "text/csv");
    } catch (error) {
      showAt(save, error, sentence(error.message));
    }
  });
  body.append(...lines);
  drawAll();
  count();
  find("answers").replaceChildren(element("div", "row field", counts, save), progress, scroller);
  find("results").scrollIntoView({ block: "nearest" });
  return {
    update(index, answers) {
      if (answers && !ids.length) {
        ids = Object.keys(answers);
        drawAll();
      }
      changed.push(index);
      redraw ??= setTimeout(() => {
        changed.splice(0).forEach(draw);
        count();
        redraw = null;
      }, REDRAW_MILLISECONDS);
    },
    finish() {
      clearTimeout(redraw);
      drawAll();
      count();
      progress.remove();
      save.disabled = false;
    },
  };
}

function answerCell(id, answer) {
  const { label, share } = summaryOf(answer);
  const cell = element("td", "", element("strong", "", label), " ", element("span", "share hint", share), " ", badge("review", answer));
  cell.dataset.question = id;
  return cell;
}

onPick(find("open"), find("file-picker"), ([picked]) => openFile(picked));
find("file").addEventListener("change", reread);
find("close").addEventListener("click", () => {
  setFile(null);
  find("text").focus();
});
