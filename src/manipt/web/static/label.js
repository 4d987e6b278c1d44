/** The state of the labelling page, and the actions of its keys and buttons. */

import { createElement, getElement, getErrorMessage, setText } from "./common.js";
import * as api from "./label-api.js";
import * as ui from "./label-view.js";

/** @import { Card, Overview, View } from "./label-api.js" */
/** @typedef {{view: View, offset: number, cards: Card[], totalCount: number}} LoadedPage */

const POLL_INTERVAL_MS = { busy: 300, idle: 2000 };
const MAX_PAGE_HISTORY = 100;
/** @type {Record<View, {hint: string, empty: string, action: string}>} */
const VIEW_TEXTS = {
  teach: {
    hint: "The photos that teach the model most. Correct the wrong suggestions, then accept.",
    empty: "Every photo is labelled or skipped.",
    action: "Accept page",
  },
  measure: {
    hint: "Random photos, which narrow the accuracy estimate. Check each one, then accept.",
    empty: "Every photo is labelled or skipped.",
    action: "Accept page",
  },
  doubtful: {
    hint: "The model disagrees with these labels. Correct the wrong ones, then keep the rest.",
    empty: "No label is doubtful.",
    action: "Keep labels",
  },
  labelled: { hint: "Your labels, the newest first.", empty: "No labels.", action: "Next page" },
  skipped: { hint: "The model does not use these.", empty: "No photos.", action: "Next page" },
};

const grid = getElement("grid", HTMLElement);
const classFilter = getElement("class-filter", HTMLSelectElement);
const newClassInput = getElement("new-class", HTMLInputElement);
const pickerInput = getElement("picker-input", HTMLInputElement);
const renameInput = getElement("rename-input", HTMLInputElement);
const detailsDialog = getElement("details", HTMLDialogElement);
const pickerDialog = getElement("picker", HTMLDialogElement);
const renameDialog = getElement("rename", HTMLDialogElement);

/** @type {Overview | undefined} */
let overview;
/** @type {string[]} */
let classNames = [];
/** @type {LoadedPage} */
let page = { view: "teach", offset: 0, cards: [], totalCount: 0 };
/** @type {LoadedPage[]} The previous pages, to which undo returns. */
let pageHistory = [];
let selectedIndex = 0;
let isReplacingPage = false;
let actionError = "";
let requestQueue = Promise.resolve();

/**
 * Run `action` after all earlier ones, so that fast typing is applied in order.
 * @param {() => Promise<unknown>} action
 */
function enqueueAction(action) {
  requestQueue = requestQueue.then(async () => {
    actionError = "";
    await action().catch((error) => (actionError = getErrorMessage(error)));
    await refreshOverview();
  });
}

async function refreshOverview() {
  const previousClasses = JSON.stringify(overview?.session.classes);
  try {
    overview = await api.getOverview();
  } catch (error) {
    setText("error", getErrorMessage(error));
    return;
  }
  const { classes, error } = overview.session;
  ui.renderOverview(overview);
  setText("error", actionError || error);
  if (JSON.stringify(classes) === previousClasses) return;
  classNames = classes.map(([name]) => name);
  const items = ui.createClassItems(classes, setSelectedLabel, openRenameDialog);
  getElement("classes", HTMLElement).replaceChildren(...items);
  const filter = classFilter.value;
  const options = classNames.map((name) => new Option(name, name, false, name === filter));
  classFilter.replaceChildren(new Option("All classes", ""), ...options);
  renderCaptions();
}

async function pollServer() {
  requestQueue = requestQueue.then(async () => {
    await refreshOverview();
    if (!page.cards.length) await loadPage().catch(() => {});
  });
  await requestQueue;
  const isBusy =
    !overview ||
    overview.session.is_refitting ||
    ui.isEncoding(overview.session) ||
    overview.save[0] === "running" ||
    (!page.cards.length && page.totalCount > 0);
  setTimeout(pollServer, POLL_INTERVAL_MS[isBusy ? "busy" : "idle"]);
}

/** @param {View} view */
function isUnlabelledView(view) {
  return view === "teach" || view === "measure";
}

async function loadPage(view = page.view, offset = page.offset) {
  const result = await api.getPage(view, offset, classFilter.value);
  const status = overview?.session;
  const isPartial =
    status && ui.isEncoding(status) && !status.error && result.cards.length < api.PAGE_SIZE;
  const isWaiting = isUnlabelledView(view) && (classNames.length < 2 || isPartial);
  showPage({ view, offset, cards: isWaiting ? [] : result.cards, totalCount: result.total_count });
  let message = VIEW_TEXTS[view].empty;
  if (classNames.length < 2) message = "Name two or more classes to get the first suggestions.";
  else if (isWaiting || result.total_count) message = "Preparing the suggestions…";
  setText("empty", page.cards.length ? "" : message);
}

/** @param {LoadedPage} nextPage */
function showPage(nextPage, index = 0) {
  if (page.cards.length) pageHistory = [page, ...pageHistory].slice(0, MAX_PAGE_HISTORY);
  page = nextPage;
  const { view, offset, cards, totalCount } = page;
  grid.replaceChildren(...cards.map((card) => ui.createCard(card, showDetails)));
  for (const [cardIndex, element] of getCardElements().entries()) {
    element.onfocus = element.onpointerdown = () => selectCard(cardIndex);
  }
  for (const tab of getViewTabs()) tab.ariaPressed = String(tab.value === view);
  const range = `${offset + 1}–${offset + cards.length} of ${totalCount.toLocaleString()}.`;
  const hasRange = cards.length && !isUnlabelledView(view);
  setText("hint", `${VIEW_TEXTS[view].hint} ${hasRange ? range : ""}`);
  setText("accept-text", VIEW_TEXTS[view].action);
  setText("empty", "");
  for (const id of ["accept", "skip", "find-class"]) {
    getElement(id, HTMLButtonElement).disabled = !cards.length;
  }
  classFilter.hidden = view !== "labelled";
  renderCaptions();
  selectCard(index, !isTextField(document.activeElement));
}

function getCardElements() {
  return [...grid.querySelectorAll("li")];
}

function getViewTabs() {
  return [...getElement("views", HTMLElement).querySelectorAll("button")];
}

/** @param {EventTarget | null} target */
function isTextField(target) {
  return target instanceof HTMLInputElement || target instanceof HTMLSelectElement;
}

function renderCaptions() {
  const elements = getCardElements();
  for (const [index, card] of page.cards.entries()) {
    card.suggestions = card.suggestions.filter(([name]) => classNames.includes(name));
    ui.renderCaption(elements[index], card, classNames, (name) => {
      setLabel(card, name);
      selectCard(index);
    });
  }
}

/** @param {number} index */
function selectCard(index, takesFocus = true) {
  selectedIndex = Math.max(0, Math.min(index, page.cards.length - 1));
  const elements = getCardElements();
  for (const [cardIndex, element] of elements.entries()) {
    element.tabIndex = cardIndex === selectedIndex ? 0 : -1;
  }
  if (takesFocus) elements[selectedIndex]?.focus();
}

/**
 * A card is shown as confirmed only after the server has stored its label.
 * @param {Card} card
 * @param {string | null} name A class, or null to skip the photo.
 */
function setLabel(card, name, isNewClass = false) {
  enqueueAction(async () => {
    if (isNewClass) await api.postJson("classes/add", { names: [name] });
    await api.postJson("labels", { labels: { [card.id]: name } });
    Object.assign(card, { label: name, is_skipped: name === null });
    renderCaptions();
  });
}

/** @param {string | null} name */
function setSelectedLabel(name, isNewClass = false) {
  const card = page.cards[selectedIndex];
  if (!card || isReplacingPage) return;
  setLabel(card, name, isNewClass);
  detailsDialog.close();
  selectCard(selectedIndex + 1);
}

/** @param {() => Promise<unknown>} action An action that replaces the page. */
function enqueuePageChange(action) {
  isReplacingPage = true;
  enqueueAction(() => action().finally(() => (isReplacingPage = false)));
}

function acceptPage() {
  const { view, offset, cards } = page;
  // A repeated key press must not confirm photos that the user has not seen.
  const isVisible = [...grid.querySelectorAll("img")].every((image) => image.complete);
  if (isReplacingPage || !cards.length || !isVisible) return;
  enqueuePageChange(async () => {
    if (view === "labelled" || view === "skipped") {
      const filter = classFilter.value;
      const remaining = cards.filter((card) =>
        view === "skipped" ? card.is_skipped : card.label && [card.label, ""].includes(filter),
      );
      const isLast = offset + cards.length >= page.totalCount;
      return loadPage(view, isLast ? 0 : offset + remaining.length);
    }
    // Neither request replaces a label that was changed in another tab or in the table.
    if (view === "doubtful") {
      await api.postJson("labels/keep", { photo_ids: cards.map((card) => card.id) });
      return loadPage();
    }
    const accepted = cards.filter((c) => !c.label && !c.is_skipped && c.suggestions.length);
    const labels = Object.fromEntries(accepted.map((card) => [card.id, card.suggestions[0][0]]));
    await api.postJson("labels", { labels, overwrite: false });
    for (const card of accepted) card.label = labels[card.id];
    renderCaptions();
    return loadPage();
  });
}

function undoChange() {
  enqueuePageChange(async () => {
    /** @type {Card[]} */
    const reverted = await api.postJson("undo");
    if (!reverted.length) return refreshOverview().then(() => loadPage());
    const { id } = reverted[0];
    const target = [page, ...pageHistory].find(({ cards }) => cards.some((c) => c.id === id)) ?? {
      ...page,
      cards: reverted,
    };
    for (const card of target.cards) {
      const { label, is_skipped } = reverted.find((other) => other.id === card.id) ?? card;
      Object.assign(card, { label, is_skipped });
    }
    showPage(
      target,
      target.cards.findIndex((card) => reverted.some((other) => other.id === card.id)),
    );
  });
}

function showDetails() {
  const card = page.cards[selectedIndex];
  if (!card) return;
  const list = getElement("neighbours", HTMLElement);
  const image = createElement("img", { src: api.getImageUrl(card.id, true), alt: card.path });
  getElement("details-photo", HTMLElement).replaceChildren(image);
  setText("details-path", card.path);
  list.replaceChildren();
  detailsDialog.showModal();
  enqueueAction(async () => {
    const neighbours = await api.getNeighbours(card.id);
    list.replaceChildren(...neighbours.map((other) => ui.createNeighbour(other, classNames)));
    setText("neighbours-note", neighbours.length ? "" : "None yet: only the class names are used.");
  });
}

function openPicker() {
  if (!page.cards.length) return;
  pickerInput.value = "";
  renderPickerOptions();
  pickerDialog.showModal();
}

/** The first option is the form's default button, which Enter activates. */
function renderPickerOptions() {
  const text = pickerInput.value.trim().replace(/\s+/g, " ").normalize();
  const query = text.toLowerCase();
  const matches = classNames
    .filter((name) => name.toLowerCase().includes(query))
    .sort((a, b) => a.toLowerCase().indexOf(query) - b.toLowerCase().indexOf(query));
  const exactMatch = matches.find((name) => name.toLowerCase() === query);
  const buttons = [...new Set(exactMatch ? [exactMatch, ...matches] : matches)].map((name) =>
    createElement(
      "button",
      { onclick: () => choosePickerOption(name) },
      ui.createClassName(name, classNames),
    ),
  );
  if (text && !exactMatch) {
    buttons.push(
      createElement("button", { onclick: () => choosePickerOption(text) }, `New class “${text}”`),
    );
  }
  getElement("picker-options", HTMLElement).replaceChildren(...buttons);
}

/** @param {string} name */
function choosePickerOption(name) {
  pickerDialog.close();
  setSelectedLabel(name, !classNames.includes(name));
}

/** @param {string} name */
function openRenameDialog(name) {
  renameInput.value = renameInput.defaultValue = name;
  renameDialog.showModal();
  renameInput.select();
}

function renameClass() {
  const oldName = renameInput.defaultValue;
  const newName = renameInput.value;
  enqueueAction(async () => {
    await api.postJson("classes/rename", { old_name: oldName, new_name: newName });
    const storedName = (await api.getOverview()).session.classes[classNames.indexOf(oldName)][0];
    for (const card of [page, ...pageHistory].flatMap(({ cards }) => cards)) {
      if (card.label === oldName) card.label = storedName;
      for (const pair of card.suggestions) if (pair[0] === oldName) pair[0] = storedName;
    }
    await refreshOverview();
    selectCard(selectedIndex);
  });
}

function removeClass() {
  const name = renameInput.defaultValue;
  renameDialog.close();
  enqueueAction(() => api.postJson("classes/remove", { name }));
}

/** @param {SubmitEvent} event */
function addClasses(event) {
  event.preventDefault();
  const names = newClassInput.value.split(",").filter((name) => name.trim());
  if (!names.length) return selectCard(selectedIndex);
  enqueueAction(async () => {
    await api.postJson("classes/add", { names });
    newClassInput.value = "";
    await refreshOverview();
    if (names.length > 1 || overview?.session.labelled_count) newClassInput.blur();
    // Later, the page stays, since one of its photos is probably the reason for the class.
    if (overview?.session.labelled_count) selectCard(selectedIndex);
    else await loadPage();
  });
}

/** @param {KeyboardEvent} event */
function handleKey(event) {
  if (event.key === "Escape" && event.target === newClassInput) return selectCard(selectedIndex);
  if (isTextField(event.target) || pickerDialog.open || renameDialog.open || event.altKey) return;
  const key = event.key.length === 1 ? event.key.toLowerCase() : event.key;
  if ((event.ctrlKey || event.metaKey) && key !== "z") return;
  const isButton = event.target instanceof Element && event.target.matches("button, summary");
  if (isButton && (key === "Enter" || key === " ")) return;

  const columnCount = getComputedStyle(grid).gridTemplateColumns.split(" ").length;
  /** @type {Record<string, number | undefined>} */
  const steps = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -columnCount, ArrowDown: columnCount };
  /** @type {Record<string, (() => void) | undefined>} */
  const actions = { s: () => setSelectedLabel(null) };
  for (const [index, name] of classNames.slice(0, ui.CLASS_KEYS.length).entries()) {
    actions[ui.CLASS_KEYS[index]] = () => setSelectedLabel(name);
  }
  if (!detailsDialog.open) {
    Object.assign(actions, { Enter: acceptPage, " ": showDetails, "/": openPicker });
    Object.assign(actions, { u: undoChange, z: undoChange, n: () => newClassInput.focus() });
  }
  const step = detailsDialog.open ? undefined : steps[key];
  if (!step && !actions[key]) return;
  event.preventDefault();
  if (step && page.cards[selectedIndex + step]) selectCard(selectedIndex + step);
  else if (!event.repeat) actions[key]?.();
}

document.onkeydown = handleKey;
getElement("accept", HTMLElement).onclick = (event) => event.detail < 2 && acceptPage();
getElement("undo", HTMLElement).onclick = undoChange;
getElement("skip", HTMLElement).onclick = () => setSelectedLabel(null);
getElement("find-class", HTMLElement).onclick = openPicker;
getElement("save", HTMLElement).onclick = () => enqueueAction(() => api.postJson("save"));
getElement("remove-class", HTMLElement).onclick = removeClass;
getElement("rename-form", HTMLElement).onsubmit = renameClass;
getElement("picker-form", HTMLElement).onsubmit = (event) => event.preventDefault();
getElement("new-class-form", HTMLElement).onsubmit = addClasses;
pickerInput.oninput = renderPickerOptions;
classFilter.onchange = () => enqueuePageChange(() => loadPage("labelled", 0));
for (const tab of getViewTabs()) {
  tab.onclick = () => enqueuePageChange(() => loadPage(/** @type {View} */ (tab.value), 0));
}
await pollServer();
if (classNames.length < 2) newClassInput.focus();
