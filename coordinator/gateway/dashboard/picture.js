// The nodes on a ring, each as a gauge of its memory, with the way that a token takes between them.

import { find, html, show, svg } from "./dom.js";
import { percent, tint } from "./format.js";
import { describeParts } from "./nodes.js";

/** The picture's size in its own units. `panels.css` gives it the same proportions. */
const WIDTH = 400;
const HEIGHT = 290;

/** Beyond this many nodes the gauges are small, and have only their names. */
const ROOMY_NODES = 6;

const picture = find("picture", HTMLElement);

/** @typedef {{ x: number, y: number }} Point */

/**
 * @param {Status} status
 * @param {Model | undefined} model
 */
export function drawPicture({ nodes, links, coordinator }, model) {
  const isRoomy = nodes.length <= ROOMY_NODES;
  const radius = isRoomy ? 27 : Math.min(18, 240 / nodes.length);
  const places = new Map(nodes.map(({ name }, index) => [name, place(index, nodes.length)]));
  /**
   * @param {string} kind
   * @param {string | undefined} from
   * @param {string | undefined} to
   */
  const join = (kind, from = "", to = "") => {
    const start = places.get(from);
    const end = places.get(to);
    return start && end && from !== to && connector(kind, start, end, radius + 7);
  };
  const stages = model?.stages ?? [];
  const callers = stages.filter((stage) => stage.experts);
  const lines = [
    ...links.filter(({ from, to }) => from < to).map(({ from, to }) => join("link", from, to)),
    ...callers.flatMap(({ node }) =>
      model?.expert_workers.map((worker) => join("call", node, worker.node)),
    ),
    ...stages.flatMap(({ ranks }) =>
      ranks.flatMap(({ node }, index) =>
        ranks.slice(0, index).map((earlier) => join("gather", earlier.node, node)),
      ),
    ),
    ...stages.slice(1).map(({ node }, index) => join("hop", stages[index]?.node, node)),
  ];
  const gauges = nodes.map((node, index) => {
    const { x, y } = place(index, nodes.length);
    const held = isRoomy && model ? describeParts(node.name, model).join(", ") : "";
    return html(
      node.name === coordinator ? "div.node.coordinator" : "div.node",
      {
        ...tint(node.name),
        "data-state": node.state,
        "data-label": y < HEIGHT / 2 - 1 ? "above" : "below",
        "--x": x / WIDTH,
        "--y": y / HEIGHT,
        "--size": (2 * radius) / WIDTH,
      },
      gauge(node),
      html("p", {}, html("b", {}, node.name), node.state === "ready" ? held : node.state),
    );
  });
  const viewBox = `0 0 ${WIDTH} ${HEIGHT}`;
  show(
    picture,
    svg(model?.activity?.running ? "svg.busy" : "svg", { viewBox }, ...lines),
    ...gauges,
  );
}

/**
 * Places a node on the ring. A ring of an even number is rotated, so that none is at the very top.
 * @param {number} index
 * @param {number} count
 * @returns {Point}
 */
function place(index, count) {
  if (count === 1) return { x: WIDTH / 2, y: HEIGHT / 2 };
  const angle = (2 * Math.PI * (index - (count % 2 ? 0 : 0.5))) / count;
  const [reachX, reachY, lift] = count === 3 ? [140, 94, 23] : [count === 2 ? 110 : 145, 76, 0];
  return {
    x: WIDTH / 2 + reachX * Math.sin(angle),
    y: HEIGHT / 2 + lift - reachY * Math.cos(angle),
  };
}

/**
 * Draws a line that keeps `gap` away from both ends. A hop has an arrowhead.
 * @param {string} kind
 * @param {Point} start
 * @param {Point} end
 * @param {number} gap
 */
function connector(kind, start, end, gap) {
  const dx = end.x - start.x;
  const dy = end.y - start.y;
  const tip = Math.max(Math.hypot(dx, dy) - gap, gap);
  const transform = `translate(${start.x} ${start.y}) rotate(${(Math.atan2(dy, dx) * 180) / Math.PI})`;
  return svg(
    `g.${kind}`,
    { transform },
    svg("line", { x1: gap, x2: kind === "hop" ? tip - 8 : tip }),
    kind === "hop" && svg("path", { d: `M${tip + 1} 0l-10 -5v10z` }),
  );
}

/** @param {ClusterNode} node */
function gauge({ planned_bytes, memory_bytes }) {
  const share = Math.min(planned_bytes / (memory_bytes || 1), 1);
  return svg(
    "svg",
    { viewBox: "-20 -20 40 40" },
    svg("circle.track", { r: 17.5 }),
    svg("circle.used", { r: 17.5, pathLength: 1, "stroke-dasharray": `${share} 1` }),
    svg("text", {}, percent(share)),
  );
}
