// Each node's state, devices and memory, and what it holds.

import { find, html, show } from "./dom.js";
import { bytes, counted, dotted, layers, tint } from "./format.js";

const list = find("nodes", HTMLElement);

/** @param {Status} status */
export function drawNodes(status) {
  show(list, ...status.nodes.map((node) => entry(node, status)));
}

/**
 * A node's parts of a model, in words.
 * @param {string} node
 * @param {Model} model
 */
export function holdings(node, model) {
  const stages = model.stages.filter((stage) => stage.node === node);
  const holders = [...stages.map((stage) => stage.experts), ...model.expert_workers];
  const experts = holders.find((holder) => holder?.node === node)?.experts;
  return [...stages.map(layers), ...(experts ? [counted(experts, "expert")] : [])];
}

/**
 * @param {Member} node
 * @param {Status} status
 */
function entry(node, { coordinator, models }) {
  const { name, state, memory_bytes, planned_bytes } = node;
  const held = models.flatMap((model) => {
    const parts = holdings(name, model);
    return parts.length ? [html("p", {}, `${model.name}: ${parts.join(", ")}`)] : [];
  });
  const facts = dotted(
    node.threads > 0 && `${node.cpu}, ${counted(node.threads, "thread")}`,
    memory_bytes > 0 && `${bytes(planned_bytes)} of ${bytes(memory_bytes)}`,
    `v${node.version}`,
  );
  return html(
    "li",
    { ...tint(name), "data-state": state },
    html(
      "div.heading",
      {},
      html("h3", {}, name),
      name === coordinator && html("span.badge.accent", {}, "coordinator"),
      html("span.badge", { "data-state": state }, state),
    ),
    html("p.quiet", {}, facts),
    ...held,
    node.detail && html("p.quiet", {}, node.detail),
  );
}
