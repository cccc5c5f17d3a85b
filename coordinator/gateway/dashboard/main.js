// Asks the node for the cluster's status each second while the tab is visible, and has each panel
// draw it. The panels that are about one model follow the one that is chosen at the top.

import "./loading.js";
import "./theme.js";
import { askForKey } from "./access.js";
import { ApiError, get } from "./api.js";
import { chatWith } from "./chat.js";
import { find, html, show } from "./dom.js";
import { drawExperts } from "./experts.js";
import { sentence } from "./format.js";
import { drawLinks } from "./links.js";
import { drawModels } from "./models.js";
import { drawNodes } from "./nodes.js";
import { drawPicture } from "./picture.js";
import { record } from "./speed.js";
import { drawTiles } from "./tiles.js";

const POLL_MS = 1000;

const chooser = find("model", HTMLSelectElement);
const outage = find("outage", HTMLElement);

/** @type {Status} */
let status = { coordinator: "", term: 0, nodes: [], links: [], models: [] };
let hasAskedForKey = false;

function draw() {
  const model = status.models.find(({ name }) => name === chooser.value) ?? status.models[0];
  show(chooser, ...status.models.map(({ name }) => html("option", { value: name }, name)));
  chooser.value = model?.name ?? "";
  chooser.hidden = status.models.length < 2;
  drawNodes(status);
  drawPicture(status, model);
  drawTiles(status, model);
  drawModels(status.models);
  drawExperts(model);
  drawLinks(status);
  chatWith(model);
}

async function refresh() {
  try {
    status = await get("cluster/status");
    hasAskedForKey = false;
  } catch (error) {
    const needsKey = error instanceof ApiError && error.status === 401;
    show(outage, needsKey ? "Sign in to see this cluster." : sentence(error));
    if (needsKey && !hasAskedForKey) {
      hasAskedForKey = true;
      await askForKey();
    }
    return;
  }
  show(outage);
  record(status.models, performance.now());
  draw();
}

chooser.addEventListener("change", draw);
for (;;) {
  if (!document.hidden) await refresh();
  await new Promise((resolve) => setTimeout(resolve, POLL_MS));
}
