/** The page of `manipt serve`: classifies a photo that is dropped, pasted or chosen. */

import { createElement, fetchJson, formatPercent } from "./common.js";
import { getElement, getErrorMessage, setText } from "./common.js";

const TOP_K = 5;
const MAX_LISTED_CLASSES = 20;

const fileInput = getElement("file", HTMLInputElement);
const preview = getElement("preview", HTMLImageElement);
const list = getElement("predictions", HTMLElement);
/** @type {Promise<{classes: string[], has_tags: boolean}>} */
const health = fetchJson("/health");
/** @type {File | undefined} */
let latestFile;

/** @param {{label: string, probability: number}} prediction */
function createPrediction({ label, probability }) {
  return createElement(
    "li",
    {},
    createElement("span", { dir: "auto" }, label),
    createElement("progress", { value: probability, ariaHidden: "true" }),
    createElement("small", {}, formatPercent(probability)),
  );
}

/** @param {File | undefined} file */
async function classifyFile(file) {
  if (!file) return;
  latestFile = file;
  URL.revokeObjectURL(preview.src);
  preview.src = URL.createObjectURL(file);
  list.replaceChildren();
  setText("error", "");
  try {
    const topK = (await health).has_tags ? 1 : TOP_K;
    const { predictions } = await fetchJson(`/predict?top_k=${topK}`, {
      method: "POST",
      body: file,
    });
    if (file !== latestFile) return;
    list.replaceChildren(...predictions.map(createPrediction));
    if (!predictions.length) list.append(createElement("li", {}, "No tag applies."));
  } catch (error) {
    if (file === latestFile) setText("error", getErrorMessage(error));
  }
}

preview.onload = () => (preview.hidden = false);
preview.onerror = () => (preview.hidden = true);
fileInput.onchange = () => classifyFile(fileInput.files?.[0]);
document.onpaste = (event) => classifyFile(event.clipboardData?.files[0]);
document.ondragover = (event) => event.preventDefault();
document.ondrop = (event) => {
  event.preventDefault();
  classifyFile(event.dataTransfer?.files[0]);
};

const { classes } = await health;
const suffix = classes.length > MAX_LISTED_CLASSES ? `, … (${classes.length} in all)` : "";
setText("classes", `Classes: ${classes.slice(0, MAX_LISTED_CLASSES).join(", ")}${suffix}`);
