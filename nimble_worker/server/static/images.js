// The job's images: picked, dropped or pasted. The files are sent as they are; the server judges them.

const list = document.querySelector("#images");
const picker = document.querySelector("#picker");
const template = document.querySelector("#image");
const PREVIEW_PIXELS = 192;
const files = new WeakMap();

export const readImages = () => [...list.children].map((item) => files.get(item));

function add(added) {
  for (const file of added) {
    const item = template.content.firstElementChild.cloneNode(true);
    files.set(item, file);
    item.title = item.querySelector("span").textContent = file.name;
    const remove = item.querySelector("button");
    remove.ariaLabel = `Remove ${file.name}`;
    remove.addEventListener("click", () => {
      (item.nextElementSibling?.querySelector("button") ?? document.querySelector("#pick")).focus();
      item.remove();
      changed();
    });
    list.append(item);
    preview(file, item);
  }
  changed();
}

// On a canvas, as the page's policy lets an <img> load nothing but the server's own files.
async function preview(file, item) {
  const canvas = item.querySelector("canvas");
  const bitmap = await createImageBitmap(file).catch(() => null);
  if (!bitmap) {
    canvas.replaceWith(Object.assign(document.createElement("em"), { textContent: "No preview" }));
    return;
  }
  const scale = PREVIEW_PIXELS / Math.max(bitmap.width, bitmap.height);
  canvas.width = Math.max(1, bitmap.width * scale);
  canvas.height = Math.max(1, bitmap.height * scale);
  const context = Object.assign(canvas.getContext("2d"), { imageSmoothingQuality: "high" });
  context.drawImage(bitmap, 0, 0, canvas.width, canvas.height);
  bitmap.close();
}

function changed() {
  list.dispatchEvent(new Event("input", { bubbles: true }));
}

const carriesFiles = (event) => event.dataTransfer.types.includes("Files");
const showDropping = (isDropping) => document.querySelector("#job").classList.toggle("dropping", isDropping);

document.querySelector("#pick").addEventListener("click", () => picker.click());
picker.addEventListener("change", () => {
  add(picker.files);
  picker.value = ""; // so that the same file can be picked again
});
document.addEventListener("paste", (event) => {
  const { files: pasted, types } = event.clipboardData;
  // Office programs put a picture of the copied text beside the text itself.
  if (!pasted.length || (types.includes("text/plain") && types.includes("text/html"))) return;
  event.preventDefault();
  add(pasted);
});
document.addEventListener("dragover", (event) => {
  if (!carriesFiles(event)) return;
  event.preventDefault();
  showDropping(true);
});
document.addEventListener("dragleave", () => showDropping(false));
document.addEventListener("drop", (event) => {
  showDropping(false);
  if (!carriesFiles(event)) return;
  event.preventDefault();
  add(event.dataTransfer.files);
});
