// JSON whose objects keep their order. A plain object puts keys such as "10" and "2" first, sorted,
// and the order of questions and options is part of what a model reads.

const STRING = /"[^"\\]*(?:\\.[^"\\]*)*"(\s*:)?/g;

export function ordered(entries) {
  const keys = entries.map(([key]) => key);
  return new Proxy(Object.fromEntries(entries), { ownKeys: () => keys });
}

export function parse(text) {
  // With a mark in front, no key looks like a number.
  const marked = text.replace(STRING, (string, isKey) => (isKey ? `"_${string.slice(1)}` : string));
  return JSON.parse(marked, (_, value) =>
    value?.constructor === Object ? ordered(Object.entries(value).map(([key, item]) => [key.slice(1), item])) : value,
  );
}

/** A text, or the JSON of a structure that stands for one. */
export const asText = (content) => (typeof content === "string" ? content : JSON.stringify(content));
