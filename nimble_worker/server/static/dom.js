// Everything is set as text, never as markup: labels and cells are the user's own.

export const find = (id) => document.getElementById(id);
export const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

export function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children);
  return made;
}

/** Tells the form of a change that was not typed. */
export function announceEdit(source) {
  source.dispatchEvent(new Event("input", { bubbles: true }));
}

export function download(name, text, type) {
  const href = URL.createObjectURL(new Blob([text], { type }));
  Object.assign(document.createElement("a"), { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

export function onPick(button, picker, take) {
  button.addEventListener("click", () => picker.click());
  picker.addEventListener("change", () => {
    take([...picker.files]);
    picker.value = ""; // so that the same file can be picked again
  });
}
