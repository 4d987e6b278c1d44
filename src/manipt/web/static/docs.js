/** Renders the server's OpenAPI schema as a reference page. */

import { createElement, fetchJson, getElement } from "./common.js";

/**
 * @typedef {object} Schema
 * @property {string} [$ref]
 * @property {string} [type]
 * @property {string} [description]
 * @property {unknown} [default]
 * @property {Schema} [items]
 * @property {Record<string, Schema>} [properties]
 *
 * @typedef {{description: string, content: Record<string, {schema: Schema}>}} Body
 *
 * @typedef {object} Operation
 * @property {string} description
 * @property {{name: string, description: string, schema: Schema}[]} [parameters]
 * @property {Body} [requestBody]
 * @property {Record<string, Body>} responses
 */

/**
 * @param {Schema} schema
 * @returns {string}
 */
function formatType(schema) {
  if (schema.items) return `${formatType(schema.items)}[]`;
  const name = schema.$ref?.split("/").at(-1) ?? schema.type ?? "";
  return "default" in schema ? `${name} = ${JSON.stringify(schema.default)}` : name;
}

/**
 * Return a section with a table, whose `rows` each have a name, a type and a description.
 * @param {string} title
 * @param {string} description
 * @param {string[][]} rows
 */
function createSection(title, description, rows) {
  const tableRows = rows.map((cells) =>
    createElement("tr", {}, ...cells.map((cell) => createElement("td", {}, cell))),
  );
  return createElement(
    "section",
    { className: "panel" },
    createElement("h2", {}, title),
    createElement("p", {}, description),
    createElement("table", {}, ...tableRows),
  );
}

/** @param {Operation} operation */
function listOperationRows({ parameters = [], requestBody, responses }) {
  const mediaTypes = Object.keys(requestBody?.content ?? {}).join("\n");
  return [
    ...parameters.map((p) => [`?${p.name}`, formatType(p.schema), p.description]),
    ...(requestBody ? [["body", mediaTypes, requestBody.description]] : []),
    ...Object.entries(responses).map(([statusCode, { content, description }]) => [
      statusCode,
      formatType(content["application/json"].schema),
      description,
    ]),
  ];
}

/**
 * @type {{
 *   paths: Record<string, Record<string, Operation>>,
 *   components: {schemas: Record<string, Schema>},
 * }}
 */
const { paths, components } = await fetchJson("/openapi.json");
const reference = getElement("reference", HTMLElement);
for (const [path, operations] of Object.entries(paths)) {
  for (const [method, operation] of Object.entries(operations)) {
    const title = `${method.toUpperCase()} ${path}`;
    reference.append(createSection(title, operation.description, listOperationRows(operation)));
  }
}
for (const [name, { description = "", properties = {} }] of Object.entries(components.schemas)) {
  const rows = Object.entries(properties).map(([key, schema]) => [
    key,
    formatType(schema),
    schema.description ?? "",
  ]);
  reference.append(createSection(name, description, rows));
}
