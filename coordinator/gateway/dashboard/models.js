// Each model's layers, where its time goes, and its work in progress.

import { find, html, show } from "./dom.js";
import {
  bytes,
  figure,
  joinFacts,
  layers,
  percent,
  place,
  plural,
  sentence,
  tint,
} from "./format.js";
import { expertHolders } from "./nodes.js";
import { stepTimes } from "./speed.js";

const list = find("models", HTMLElement);

/** @param {Model[]} models */
export function drawModels(models) {
  show(list, ...models.map(card), !models.length && html("p.quiet", {}, "No model is loaded."));
}

/** @param {Model} model */
function card(model) {
  const { name, state, stages } = model;
  const facts = joinFacts(
    `Context ${model.context.toLocaleString("en")}`,
    `KV ${model.kv_type}`,
    `predicted ${figure(model.predicted_tokens_per_second)} tokens a second`,
  );
  const remarks = [
    ...(model.detail ? [sentence(model.detail)] : []),
    ...model.notes,
    ...model.unused.map(({ node, reason }) => `${node} is unused: ${reason}`),
  ];
  // The badge is hidden and not removed, or the button after it would be rebuilt and lose focus.
  /** @type {Record<string, string>} */
  const protection = model.protected ? { title: "Any one node may be lost" } : { hidden: "" };
  const unload = { type: "button", "data-unload": name, "aria-label": `Unload ${name}` };
  return html(
    "article",
    { "aria-label": name },
    html(
      "div.heading",
      {},
      html("h3", {}, name),
      html("span.badge", { "data-state": state }, state),
      html("span.badge", protection, "protected"),
      html("button", unload, "Unload"),
    ),
    stages.length > 0 && html("p.quiet", {}, facts),
    stages.length > 0 && html("ol.stages", { "aria-label": "Stages" }, ...stages.map(stage)),
    experts(model),
    stepTime(model),
    ...model.progress.map(progress),
    ...remarks.map((remark) => html("p.quiet", {}, remark)),
  );
}

/** @param {Stage} stage */
function stage(stage) {
  const [first, end] = stage.layers;
  const names = stage.ranks.map(({ node, share }) =>
    stage.ranks.length > 1 ? `${node}\u00a0${percent(share)}` : node,
  );
  return html(
    "li",
    { ...tint(stage.node), "--share": end - first },
    html("b", {}, names.join(" + ")),
    html("span", {}, joinFacts(layers(stage), stage.device, bytes(stage.weight_bytes))),
  );
}

/** @param {Model} model */
function experts(model) {
  const entries = expertHolders(model).map((holder) => {
    const { node, experts, hit_rates } = holder;
    const misses = hit_rates?.disk ? `, ${percent(hit_rates.disk)} from disk` : "";
    const count = html("b", {}, plural(experts, "expert") + misses);
    return html("li", tint(node), `${place(holder)} `, count);
  });
  return entries.length > 0 && html("ul.legend", { "aria-label": "Experts" }, ...entries);
}

/** @param {Model} model */
function stepTime(model) {
  const times = stepTimes(model);
  if (!times) return null;
  const parts = [
    ...model.stages.map((stage, index) => {
      const label = stage.ranks.map(place).join(" + ");
      return { label, ms: times.compute[index] ?? 0, colour: tint(stage.node) };
    }),
    { label: "all-gathers", ms: times.gather, colour: { "--tint": "var(--grey-2)" } },
    { label: "in transit", ms: times.transfer, colour: { "--tint": "var(--grey-1)" } },
    { label: "expert calls", ms: times.expertTransfer, colour: { "--tint": "var(--grey-2)" } },
    { label: "queued", ms: times.queue, colour: { "--tint": "var(--grey-3)" } },
  ].filter(({ ms }) => ms >= 0.005);
  const total = parts.reduce((sum, { ms }) => sum + ms, 0);
  const bars = parts.map(({ ms, colour }) => html("span", { ...colour, "--share": ms / total }));
  const entries = parts.map(({ label, ms, colour }) => {
    return html("li", colour, `${label} `, html("b", {}, `${figure(ms)}\u00a0ms`));
  });
  return html(
    "div.time",
    {},
    html("h4", {}, `Where a token’s ${figure(total)} ms round trip goes`),
    html("div.stack", {}, ...bars),
    html("ul.legend", {}, ...entries),
  );
}

/** @param {Progress} progress */
function progress({ node, activity, done_bytes, total_bytes }) {
  const amount = total_bytes > 0 && `${bytes(done_bytes)} of ${bytes(total_bytes)}`;
  return html(
    "label.progress",
    tint(node),
    joinFacts(`${node}: ${activity}`, amount),
    html("progress", amount ? { value: done_bytes, max: total_bytes } : {}),
  );
}
