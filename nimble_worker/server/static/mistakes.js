// A mistake is shown under the field that mends it.

import { element, find } from "./dom.js";

let count = 0;

export class Mistakes extends Error {
  /** Pairs of a field and what is wrong with it. */
  constructor(...marks) {
    super(marks[0][1]);
    this.marks = marks;
  }

  show() {
    for (const [field, message] of this.marks) {
      unmark(field);
      const note = Object.assign(element("p", "mistake", message), { id: `mistake-${++count}`, role: "alert" });
      field.ariaInvalid = "true";
      field.setAttribute("aria-describedby", note.id);
      field.closest(".field").append(note);
    }
    this.marks[0][0].focus();
    this.marks[0][0].closest(".field").scrollIntoView({ block: "nearest" });
  }
}

export function unmark(field) {
  if (!field.ariaInvalid) return;
  find(field.getAttribute("aria-describedby")).remove();
  field.removeAttribute("aria-describedby");
  field.ariaInvalid = null;
}

export function unmarkAll() {
  document.querySelectorAll("[aria-invalid]").forEach(unmark);
}

/** Whatever went wrong with a file, at the button that picks it. The key's field keeps its own. */
export function showAt(field, error, message = error.message) {
  (error instanceof Mistakes ? error : new Mistakes([field, message])).show();
}

export const labelOf = (field) => `“${field.labels[0].querySelector("span").textContent}”`;
/** The API's words, as the page has them. */
export const reworded = (reason) =>
  reason.replace(/^state:/, "Text:").replace(/\b(the|this) state\b/g, "$1 text").replace(/\bnoul\b/g, "yes or no");
export const sentence = (text) => text[0].toUpperCase() + text.slice(1) + (/[.?]$/.test(text) ? "" : ".");
