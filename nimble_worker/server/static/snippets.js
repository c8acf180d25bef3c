// The request as code to paste. The key is named by its variable, never written out,
// and an image by its file's name: a browser does not know the folder.

import { limits } from "./api.js";

// Python's clients give up after 5 or 10 seconds. The server answers or refuses by its own deadline.
const TIMEOUT = `timeout=${Math.ceil(limits.deadlineSeconds) + 10}`;

export function curl(baseUrl, job, images, needsKey) {
  const quoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;
  const json = JSON.stringify(job, null, 2);
  // The inner quotes are curl's, to which a comma or a semicolon would otherwise end the name.
  const file = (name) => `-F ${quoted(`images=@"./${name.replace(/["\\]/g, "\\$&")}"`)}`;
  const body = images.length
    ? [...images.map(file), `--form-string ${quoted(`request=${json}`)}`]
    : ["-H 'Content-Type: application/json'", `-d ${quoted(json)}`];
  return [
    `curl ${quoted(`${baseUrl}/v1/systemone`)}`,
    ...(needsKey ? ['-H "Authorization: Bearer $TYPESAFE_API_KEY"'] : []),
    ...body,
  ].join(" \\\n  ");
}

/** TypeSafe's SDK sends no job without questions, nor a question without wording. */
function plainPython(baseUrl, job, images, needsKey) {
  const files = images.map((name) => `("images", open(${literal(name)}, "rb"))`);
  return [
    ...(images.length ? ["import json"] : []),
    ...(needsKey ? ["import os"] : []),
    "import httpx",
    "",
    `job = ${literal(job)}`,
    "response = httpx.post(",
    `    ${literal(`${baseUrl}/v1/systemone`)},`,
    ...(needsKey ? ['    headers={"Authorization": "Bearer " + os.environ["TYPESAFE_API_KEY"]},'] : []),
    ...(images.length ? ['    data={"request": json.dumps(job)},', `    files=[${files.join(", ")}],`] : ["    json=job,"]),
    `    ${TIMEOUT},`,
    ")",
    'print(response.raise_for_status().json()["answers"])',
  ].join("\n");
}

export function python(baseUrl, job, images, needsKey) {
  const isWorded = job.questions && Object.values(job.questions).every(({ instructions }) => instructions);
  if (!isWorded) return plainPython(baseUrl, job, images, needsKey);
  const key = needsKey ? ")  # reads TYPESAFE_API_KEY" : ', api_key="unused")';
  const when = (condition, ...lines) => (condition ? lines : []);
  const assets = images.map((name, index) => `        "<image ${index + 1}>": Image(Path(${literal(name)})),`);
  const asksReview = [job, ...Object.values(job.questions)].some((part) => "threshold" in part);
  return [
    ...when(images.length, "from pathlib import Path", ""),
    `from typesafe_sdk import ${images.length ? "Image, " : ""}TypeSafeClient  # pip install typesafe-sdk`,
    "",
    `client = TypeSafeClient(base_url=${literal(baseUrl)}, ${TIMEOUT}${key}`,
    "response = client.system_one(",
    ...when(job.model, `    model=${literal(job.model)},`),
    `    state=${literal(job.state)},`,
    `    questions=${literal(job.questions, "    ")},`,
    ...when(images.length, "    assets={", ...assets, "    },"),
    ...when("threshold" in job, `    extra_body={"threshold": ${literal(job.threshold)}},`),
    ")",
    asksReview ? 'print(response.raw_http_response.json()["answers"])  # with "review"' : "print(response.answers)",
  ].join("\n");
}

function literal(value, indent = "") {
  if (value === null) return "None";
  if (typeof value === "boolean") return value ? "True" : "False";
  if (typeof value !== "object") return JSON.stringify(value);
  if (Array.isArray(value)) return `[${value.map((item) => literal(item)).join(", ")}]`;
  const inner = `${indent}    `;
  const members = Object.entries(value)
    .filter(([, item]) => item !== undefined)
    .map(([key, item]) => `${inner}${literal(key)}: ${literal(item, inner)},\n`);
  return `{\n${members.join("")}${indent}}`;
}
