// The round trip and the bandwidth from each node to each other.

import { find, html, show } from "./dom.js";
import { bytes, figure, percent, tint } from "./format.js";

/** Cells are shaded by the logarithm of the round trip, from a cable's to poor Wi-Fi's. */
const FAST_MS = 1;
const SLOW_MS = 30;

const panel = find("links", HTMLElement);

/** @param {Status} status */
export function drawLinks({ nodes, links }) {
  if (nodes.length < 2) {
    const command = html("code", {}, "covey node invite");
    show(panel, html("p.quiet", {}, "To add a machine, run ", command, " on this one."));
    return;
  }
  const names = nodes.map(({ name }) => name);
  /**
   * @param {string} name
   * @param {string} scope
   */
  const title = (name, scope) => html("th", { scope }, html("span.key", tint(name), name));
  const rows = names.map((from) => {
    const cells = names.map((to) =>
      cell(links.find((link) => link.from === from && link.to === to)),
    );
    return html("tr", {}, title(from, "row"), ...cells);
  });
  const titles = names.map((name) => title(name, "col"));
  const head = html("thead", {}, html("tr", {}, html("td", {}, "From"), ...titles));
  const table = { "aria-label": "Round trips", "--columns": names.length };
  show(panel, html("table", table, head, html("tbody", {}, ...rows)));
}

/** @param {Link | undefined} link */
function cell(link) {
  if (!link) return html("td.quiet", {}, "–");
  const slowness = Math.log(link.round_trip_ms / FAST_MS) / Math.log(SLOW_MS / FAST_MS);
  return html(
    "td.link",
    { "--slowness": percent(Math.min(Math.max(slowness, 0), 1)) },
    html("b", {}, `${figure(link.round_trip_ms)}\u00a0ms`),
    link.bytes_per_second !== null && html("small", {}, `${bytes(link.bytes_per_second)}/s`),
  );
}
