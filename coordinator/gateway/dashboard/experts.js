// The heat map of a model's experts, and the share of selections that each memory budget serves.

import { get } from "./api.js";
import { find, html, show, svg } from "./dom.js";
import { bytes, percent, plural } from "./format.js";

/** Every node is asked for its counts, so they are fetched seldom, and only after new tokens. */
const PAUSE_MS = 10_000;

/** The plot, in the units of its `viewBox`. */
const PLOT = { left: 44, top: 8, width: 344, height: 170 };

const panel = find("experts", HTMLElement);
const heat = find("heat", HTMLCanvasElement);

let fetched = { name: "", tokens: -1, atMs: 0 };

/** @param {Model | undefined} model */
export async function drawExperts(model) {
  const name = model?.stages.some((stage) => stage.experts) ? model.name : "";
  if (name !== fetched.name) {
    panel.hidden = true;
    fetched = { name, tokens: -1, atMs: -PAUSE_MS };
  }
  const tokens = model?.work?.output_tokens;
  const atMs = performance.now();
  if (!name || tokens === undefined || tokens === fetched.tokens) return;
  if (atMs < fetched.atMs + PAUSE_MS) return;
  fetched = { name, tokens, atMs };
  /** @type {ExpertUsage | null} */
  const usage = await get(`cluster/experts/${encodeURIComponent(name)}`).catch(() => null);
  if (name !== fetched.name) return;
  if (!usage) fetched.tokens = -1;
  if (!usage?.coverage) return;
  panel.hidden = false;
  drawHeat(usage.selections.filter((layer) => layer.length));
  drawCoverage(usage.coverage);
}

/**
 * Draws a pixel for each expert. Only its opacity varies, over the theme's background.
 * @param {number[][]} layers
 */
function drawHeat(layers) {
  heat.width = Math.max(...layers.map((layer) => layer.length));
  heat.height = layers.length;
  const maxCount = Math.max(...layers.map((layer) => Math.max(...layer)), 1);
  const image = new ImageData(heat.width, heat.height);
  for (const [row, layer] of layers.entries()) {
    for (const [column, count] of layer.entries()) {
      image.data.set(
        [234, 98, 20, 255 * (count / maxCount) ** 0.7],
        4 * (row * heat.width + column),
      );
    }
  }
  heat.getContext("2d")?.putImageData(image, 0, 0);
  show(
    find("heat-caption", HTMLElement),
    `${plural(heat.height, "layer")} down, ${plural(heat.width, "expert")} across. `,
    `The hottest was selected ${plural(maxCount, "time")}.`,
  );
}

/** @param {NonNullable<ExpertUsage["coverage"]>} coverage */
function drawCoverage({ bytes: total, curve, budgets }) {
  const x = (/** @type {number} */ size) => PLOT.left + (PLOT.width * size) / total;
  const y = (/** @type {number} */ share) => PLOT.top + PLOT.height * (1 - share);
  /** @param {"coverage" | "held_out"} measure */
  const points = (measure) =>
    curve.map((point) => `${x(point.bytes)},${y(point[measure] ?? 0)}`).join(" ");
  const grid = [0, 0.5, 1].flatMap((share) => [
    svg("line.grid", { x1: x(0), x2: x(total), y1: y(share), y2: y(share) }),
    svg("text", { x: x(0) - 6, y: y(share) + 4, "text-anchor": "end" }, percent(share)),
  ]);
  const sizes = ["start", "middle", "end"].map((anchor, index) => {
    const size = (total * index) / 2;
    return svg("text", { x: x(size), y: y(0) + 17, "text-anchor": anchor }, bytes(size));
  });
  const budget = budgets[80];
  const hasHeldOut = budget.held_out !== null;
  const plot = svg(
    "svg",
    { viewBox: "0 0 392 200", role: "img", "aria-label": "Coverage by memory" },
    ...grid,
    ...sizes,
    svg("polygon.area", { points: `${points("coverage")} ${x(total)},${y(0)}` }),
    svg("polyline.line", { points: points("coverage") }),
    hasHeldOut && svg("polyline.line.dashed", { points: points("held_out") }),
    svg("circle.mark", { cx: x(budget.bytes), cy: y(budget.coverage), r: 4 }),
  );
  const caption = html(
    "figcaption",
    {},
    `${percent(budget.coverage)} of selections go to ${plural(budget.experts, "expert")}, `,
    `which take ${bytes(budget.bytes)}.`,
    hasHeldOut && " Dashed: ranked by half of the requests, and scored on the rest.",
  );
  show(find("coverage", HTMLElement), plot, caption);
}
