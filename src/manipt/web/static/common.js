/** DOM and HTTP helpers. Text reaches the page only as text nodes and attribute values. */

/**
 * Create an element.
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {Partial<HTMLElementTagNameMap[Tag]>} properties
 * @param {...(Node | string)} children
 * @returns {HTMLElementTagNameMap[Tag]}
 */
export function createElement(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

/**
 * Return the element with `id`, or throw if it is not an instance of `type`.
 * @template {HTMLElement} Type
 * @param {string} id
 * @param {new () => Type} type
 * @returns {Type}
 */
export function getElement(id, type) {
  const element = document.getElementById(id);
  if (!(element instanceof type)) throw new TypeError(`#${id} is not a ${type.name}`);
  return element;
}

/**
 * Replace the text of the element with `id`, unless it is unchanged.
 * @param {string} id
 * @param {string} text
 */
export function setText(id, text) {
  const element = getElement(id, HTMLElement);
  if (element.textContent !== text) element.textContent = text;
}

/**
 * Return the parsed response, or throw an Error with the cause that the server gives.
 * @param {string} url
 * @param {RequestInit} [options]
 * @returns {Promise<any>}
 */
export async function fetchJson(url, options) {
  const response = await fetch(url, options).catch(() => {
    throw new Error("The server does not answer. Start it again, and repeat the last action.");
  });
  if (response.ok) return response.json();
  const body = await response.json().catch(() => ({}));
  throw new Error(body.detail ?? `The server failed with status ${response.status}.`);
}

/** @param {unknown} error */
export function getErrorMessage(error) {
  return error instanceof Error ? error.message : String(error);
}

/** @param {number} probability A value from 0 to 1. */
export function formatPercent(probability) {
  return `${Math.round(100 * probability)}%`;
}
