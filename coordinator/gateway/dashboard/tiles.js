// The summary tiles at the top of the page.

import { find, html, show, svg } from "./dom.js";
import { bytes, figure, percent } from "./format.js";
import { SAMPLES, speeds } from "./speed.js";

const tiles = find("tiles", HTMLElement);

/**
 * @param {Status} status
 * @param {Model | undefined} model
 */
export function drawTiles({ nodes, coordinator }, model) {
  const ready = nodes.filter(({ state }) => state === "ready");
  const memory = ready.reduce((sum, node) => sum + node.memory_bytes, 0);
  const planned = ready.reduce((sum, node) => sum + node.planned_bytes, 0);
  const history = model ? speeds(model) : [];
  const { running = 0, queued = 0, free_pages = 0, total_pages = 0 } = model?.activity ?? {};
  const kv = total_pages ? `, KV ${percent(1 - free_pages / total_pages)}` : "";
  show(
    tiles,
    tile("Tokens a second", figure(history.at(-1) ?? 0), sparkline(history)),
    tile("Sequences", String(running), `${queued} queued${kv}`),
    tile("Nodes ready", `${ready.length} of ${nodes.length}`, `${coordinator} coordinates`),
    tile("Memory planned", bytes(planned), `of ${bytes(memory)}`),
  );
}

/**
 * @param {string} title
 * @param {string} value
 * @param {Node | string} detail
 */
function tile(title, value, detail) {
  const parts = [html("dt", {}, title), html("dd.value", {}, value), html("dd.quiet", {}, detail)];
  return html("dl.panel", {}, ...parts);
}

/** @param {number[]} values */
function sparkline(values) {
  const top = Math.max(...values, 1);
  const padded = [...Array(SAMPLES - values.length).fill(0), ...values];
  const points = padded.map((value, x) => `${x},${(1 - value / top).toFixed(3)}`).join(" ");
  const viewBox = `0 -0.05 ${SAMPLES - 1} 1.1`;
  return svg(
    "svg.spark",
    { viewBox, preserveAspectRatio: "none", "aria-hidden": "true" },
    svg("polygon.area", { points: `0,1 ${points} ${SAMPLES - 1},1` }),
    svg("polyline.line", { points }),
  );
}
