/** The routes of `manipt label`, and the types of their responses. */

import { fetchJson } from "./common.js";

/**
 * @typedef {"teach" | "measure" | "doubtful" | "labelled" | "skipped"} View
 *
 * @typedef {object} Card
 * @property {string} id
 * @property {string} path
 * @property {string | null} label The confirmed class.
 * @property {boolean} is_skipped
 * @property {[name: string, probability: number][]} suggestions
 *
 * @typedef {{cards: Card[], total_count: number}} Page
 * @typedef {{id: string, path: string, label: string, similarity: number}} Neighbour
 *
 * @typedef {object} Status
 * @property {[name: string, labelCount: number][]} classes
 * @property {number} photo_count
 * @property {number} encoded_count
 * @property {number} unreadable_count
 * @property {string[]} unreadable_messages
 * @property {number} labelled_count
 * @property {number} skipped_count
 * @property {number} doubtful_count
 * @property {[accuracy: number, lower: number, upper: number, sampleSize: number] | null} estimate
 * @property {boolean} can_undo
 * @property {boolean} is_refitting
 * @property {string} error
 *
 * @typedef {object} Overview
 * @property {string} source
 * @property {string} table
 * @property {Status} session
 * @property {[phase: "idle" | "running" | "saved" | "failed", message: string]} save
 */

export const PAGE_SIZE = 12;

/** @returns {Promise<Overview>} */
export function getOverview() {
  return fetchJson("/api/overview");
}

/**
 * @param {View} view
 * @param {number} offset
 * @param {string} className Restricts the labelled photos to one class, unless it is empty.
 * @returns {Promise<Page>}
 */
export function getPage(view, offset, className) {
  const query = new URLSearchParams({ view, offset: String(offset) });
  if (className) query.set("class_name", className);
  return fetchJson(`/api/page?${query}`);
}

/**
 * @param {string} photoId
 * @returns {Promise<Neighbour[]>}
 */
export function getNeighbours(photoId) {
  return fetchJson(`/api/photos/${photoId}/neighbours`);
}

/** @param {string} photoId */
export function getImageUrl(photoId, isLarge = false) {
  return `/api/photos/${photoId}/image${isLarge ? "?large=true" : ""}`;
}

/**
 * @param {"labels" | "labels/keep" | "undo" | "save" | `classes/${"add" | "rename" | "remove"}`} route
 * @param {object} body
 */
export function postJson(route, body = {}) {
  const headers = { "Content-Type": "application/json" };
  return fetchJson(`/api/${route}`, { method: "POST", headers, body: JSON.stringify(body) });
}
