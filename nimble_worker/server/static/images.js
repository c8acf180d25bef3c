// The job's images. The files are sent as they are; the server judges them.

import { announceEdit, find, onPick } from "./dom.js";

const list = find("images");
const PREVIEW_PIXELS = 192;
const files = new WeakMap();

export const readImages = () => [...list.children].map((item) => files.get(item));

export function addImages(added) {
  for (const file of added) {
    const item = find("image").content.firstElementChild.cloneNode(true);
    files.set(item, file);
    item.title = item.querySelector("span").textContent = file.name;
    const remove = item.querySelector("button");
    remove.ariaLabel = `Remove ${file.name}`;
    remove.addEventListener("click", () => {
      (item.nextElementSibling?.querySelector("button") ?? find("pick")).focus();
      item.remove();
      announceEdit(list);
    });
    list.append(item);
    preview(file, item);
  }
  announceEdit(list);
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

onPick(find("pick"), find("picker"), addImages);
