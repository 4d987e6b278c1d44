/** Builds the elements of the labelling page. This module has no state. */

import { createElement, formatPercent, getElement, setText } from "./common.js";
import { getImageUrl } from "./label-api.js";

/** @import { Card, Neighbour, Overview, Status } from "./label-api.js" */

export const CLASS_KEYS = "1234567890";

/**
 * Return an element with `name`, in the colour of its class.
 * @param {string} name
 * @param {string[]} classNames
 */
export function createClassName(name, classNames) {
  const element = createElement("span", { className: "name", title: name, dir: "auto" }, name);
  // The golden angle keeps the hues of consecutive classes far apart.
  element.style.setProperty("--hue", String(250 + 137.5 * classNames.indexOf(name)));
  return element;
}

/**
 * Return the element of `card`. Its caption is filled by `renderCaption`.
 * @param {Card} card
 * @param {() => void} showDetails
 */
export function createCard(card, showDetails) {
  const image = createElement("img", { src: getImageUrl(card.id), alt: card.path });
  const button = createElement(
    "button",
    { className: "why", tabIndex: -1, title: "Enlarge, with the nearest labelled photos (Space)" },
    "Why?",
  );
  button.onclick = image.ondblclick = showDetails;
  const photo = createElement("div", { className: "photo", title: card.path }, image, button);
  const caption = createElement("div", { className: "caption" });
  return createElement("li", { className: "card", tabIndex: -1 }, photo, caption);
}

/**
 * Show the state of `card` in its `element`.
 * @param {HTMLElement} element
 * @param {Card} card
 * @param {string[]} classNames
 * @param {(name: string) => void} setLabel
 */
export function renderCaption(element, card, classNames, setLabel) {
  const state = card.label ? "confirmed" : card.is_skipped ? "skipped" : "suggested";
  const options = card.suggestions.filter(([name]) => name !== card.label);
  const buttons = options.slice(0, state === "suggested" ? 3 : 2).map(([name, probability]) =>
    createElement(
      "button",
      { tabIndex: -1, title: `Label as ${name}`, onclick: () => setLabel(name) },
      createClassName(name, classNames),
      createElement("small", {}, formatPercent(probability)),
    ),
  );
  if (state !== "suggested") {
    const text = card.label ? createClassName(card.label, classNames) : "Skipped";
    buttons.unshift(createElement("button", { disabled: true }, text, card.label ? "✓" : ""));
  }
  element.dataset.state = state;
  const name = card.label ?? (card.is_skipped ? "" : (card.suggestions[0]?.[0] ?? "nothing"));
  element.ariaLabel = `${card.path}: ${state} ${name}`;
  element.lastElementChild?.replaceChildren(...buttons);
}

/**
 * Return a list item for each class.
 * @param {Status["classes"]} classes
 * @param {(name: string) => void} setLabel
 * @param {(name: string) => void} editClass
 */
export function createClassItems(classes, setLabel, editClass) {
  const classNames = classes.map(([name]) => name);
  return classes.map(([name, labelCount], index) =>
    createElement(
      "li",
      {},
      createElement(
        "button",
        { className: "assign", onclick: () => setLabel(name) },
        createElement("kbd", {}, CLASS_KEYS[index] ?? ""),
        createClassName(name, classNames),
        createElement("small", {}, labelCount.toLocaleString()),
      ),
      createElement(
        "button",
        { className: "edit", ariaLabel: `Rename ${name}`, onclick: () => editClass(name) },
        "✎",
      ),
    ),
  );
}

/**
 * @param {Neighbour} neighbour
 * @param {string[]} classNames
 */
export function createNeighbour({ id, path, label, similarity }, classNames) {
  const image = createElement("img", { src: getImageUrl(id), alt: path, title: path });
  const score = createElement("small", { title: "Cosine similarity" }, similarity.toFixed(2));
  const caption = createElement("p", {}, createClassName(label, classNames), score);
  return createElement("li", {}, createElement("div", { className: "photo" }, image), caption);
}

/** @param {Status} status */
export function isEncoding(status) {
  return status.encoded_count + status.unreadable_count < status.photo_count;
}

/**
 * Show the progress, the accuracy and the state of the saved model.
 * @param {Overview} overview
 */
export function renderOverview({ source, table, session, save: [phase, message] }) {
  setText("source", source);
  getElement("labelled-count", HTMLElement).title = `Saved in ${table}`;
  setText("labelled-count", session.labelled_count.toLocaleString());
  setText("photo-count", session.photo_count.toLocaleString());
  setText("doubtful-count", session.doubtful_count ? String(session.doubtful_count) : "");
  setText("skipped-count", session.skipped_count ? String(session.skipped_count) : "");
  getElement("undo", HTMLButtonElement).disabled = !session.can_undo;

  getElement("encoding", HTMLElement).hidden = !isEncoding(session);
  getElement("encoding-progress", HTMLProgressElement).value =
    session.encoded_count / session.photo_count;
  setText("encoded-count", session.encoded_count.toLocaleString());
  getElement("unreadable", HTMLElement).hidden = !session.unreadable_count;
  setText("unreadable-count", session.unreadable_count.toLocaleString());
  setText("unreadable-messages", session.unreadable_messages.join("\n"));

  getElement("save", HTMLButtonElement).ariaBusy = String(phase === "running");
  setText("save", phase === "running" ? "Saving…" : "Save model");
  setText("save-message", message);
  getElement("save-message", HTMLElement).classList.toggle("failed", phase === "failed");

  const [accuracy, lower, , sampleSize] = session.estimate ?? [0, 0, 0, 0];
  setText("accuracy", sampleSize ? `${Math.round(accuracy)}%` : "–");
  // The estimate is biased low, so the upper bound of its interval is too often exceeded.
  setText("interval", sampleSize ? `at least ${Math.floor(lower)}%` : "");
  setText(
    "accuracy-note",
    sampleSize
      ? `From ${sampleSize.toLocaleString()} random photos. It errs low at first; Measure refines it.`
      : "Appears after a few pages: it needs 10 labelled random photos.",
  );
  getElement("interval-bar", HTMLElement).style.width = `${accuracy}%`;
}
