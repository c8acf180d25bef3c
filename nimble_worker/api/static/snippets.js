// The request as code to paste. The key is named by its variable, never written out.

export function curl(baseUrl, job, needsKey) {
  const quoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;
  return [
    `curl ${quoted(`${baseUrl}/v1/systemone`)}`,
    ...(needsKey ? ['-H "Authorization: Bearer $TYPESAFE_API_KEY"'] : []),
    "-H 'Content-Type: application/json'",
    `-d ${quoted(JSON.stringify(job, null, 2))}`,
  ].join(" \\\n  ");
}

export function python(baseUrl, job, needsKey) {
  for (const [id, { type, instructions, criteria }] of Object.entries(job.questions)) {
    if (type === "noul" && !instructions && !criteria) throw new Error(`Say what to ask in “${id}”: the SDK needs it.`);
  }
  const key = needsKey ? ")  # reads TYPESAFE_API_KEY" : ', api_key="unused")';
  return [
    "from typesafe_sdk import TypeSafeClient  # pip install typesafe-sdk",
    "",
    `client = TypeSafeClient(base_url=${literal(baseUrl)}${key}`,
    "response = client.system_one(",
    `    state=${literal(job.state)},`,
    `    questions=${literal(job.questions, "    ")},`,
    ")",
    "print(response.answers)",
  ].join("\n");
}

function literal(value, indent = "") {
  if (value === null) return "None";
  if (typeof value === "string") return JSON.stringify(value);
  if (Array.isArray(value)) return `[${value.map((item) => literal(item)).join(", ")}]`;
  const inner = `${indent}    `;
  const members = Object.entries(value).map(([key, item]) => `${inner}${literal(key)}: ${literal(item, inner)},\n`);
  return `{\n${members.join("")}${indent}}`;
}
