// A file that is dropped or pasted anywhere is a table, a set of questions, or else an image.

import { find } from "./dom.js";
import { addImages } from "./images.js";
import { Mistakes } from "./mistakes.js";
import { loadSet } from "./sets.js";
import { hasFile, openFile } from "./table.js";
import { ownQuestions } from "./tasks.js";

const isTable = ({ name }) => /\.(csv|tsv|tab|txt|xlsx?|parquet|gz)$/i.test(name);
const isSet = ({ name }) => /\.json$/i.test(name);
const carriesFiles = (event) => event.dataTransfer.types.includes("Files");
const showDropping = (isDropping) => find("job").classList.toggle("dropping", isDropping);

function take(files) {
  const [tables, sets] = [files.filter(isTable), files.filter(isSet)];
  const images = files.filter((file) => !isTable(file) && !isSet(file));
  const refuse = (message) => new Mistakes([find(hasFile() ? "column" : "text"), message]).show();
  if (tables.length > 1 || sets.length > 1) return refuse("Give one CSV and one set of questions at a time.");
  if (sets.length && ownQuestions()) return refuse("This model answers only its own questions, so it takes no set.");
  if (images.length && (tables.length || hasFile())) return refuse(`${images[0].name} is no CSV, and an image goes only with a single text.`);
  tables.forEach(openFile);
  sets.forEach(loadSet);
  addImages(images);
}

document.addEventListener("paste", (event) => {
  const { files, types } = event.clipboardData;
  // Office programs put a picture of the copied text beside the text itself.
  if (!files.length || (types.includes("text/plain") && types.includes("text/html"))) return;
  event.preventDefault();
  take([...files]);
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
  take([...event.dataTransfer.files]);
});
