// Makes and updates elements. A string only ever becomes text, never markup.

/** @typedef {Node | string | false | null | undefined} Child */
/** @typedef {Record<string, string | number>} Attributes A name with `--` first is a CSS variable. */

/**
 * @param {string} tag A name, and then classes: `p.quiet.small`.
 * @param {Attributes} [attributes]
 * @param {...Child} children
 */
export function html(tag, attributes = {}, ...children) {
  return make("http://www.w3.org/1999/xhtml", tag, attributes, children);
}

/**
 * @param {string} tag
 * @param {Attributes} [attributes]
 * @param {...Child} children
 */
export function svg(tag, attributes = {}, ...children) {
  return make("http://www.w3.org/2000/svg", tag, attributes, children);
}

/**
 * @param {string} namespace
 * @param {string} tag
 * @param {Attributes} attributes
 * @param {Child[]} children
 */
function make(namespace, tag, attributes, children) {
  const [name = "", ...classes] = tag.split(".");
  const element = /** @type {HTMLElement} */ (document.createElementNS(namespace, name));
  element.classList.add(...classes);
  for (const [key, value] of Object.entries(attributes)) {
    if (key.startsWith("--")) element.style.setProperty(key, String(value));
    else element.setAttribute(key, String(value));
  }
  element.append(...children.flatMap((child) => child || []));
  return element;
}

/**
 * Finds the element of the page that has this id.
 * @template {Element} T
 * @param {string} id
 * @param {new () => T} type
 */
export function find(id, type) {
  const element = document.getElementById(id);
  if (!(element instanceof type)) throw new Error(`the page has no ${type.name} #${id}`);
  return element;
}

/**
 * Gives `parent` these children by changing only what differs, so that focus, selected text and
 * transitions survive each update.
 * @param {Element} parent
 * @param {...Child} children
 */
export function show(parent, ...children) {
  const wanted = children.flatMap((child) => child || []);
  while (parent.childNodes.length > wanted.length) parent.lastChild?.remove();
  for (const [index, child] of wanted.entries()) {
    const next = typeof child === "string" ? new Text(child) : child;
    const old = parent.childNodes[index];
    if (!old) parent.append(next);
    else if (old.isEqualNode(next)) continue;
    else if (old instanceof Element && next instanceof Element && old.tagName === next.tagName) {
      patch(/** @type {HTMLElement} */ (old), next);
    } else old.replaceWith(next);
  }
}

/**
 * @param {HTMLElement} old
 * @param {Element} next
 */
function patch(old, next) {
  for (const name of old.getAttributeNames()) {
    if (!next.hasAttribute(name)) old.removeAttribute(name);
  }
  for (const { name, value } of next.attributes) {
    if (old.getAttribute(name) === value) continue;
    // The page's security policy refuses a style attribute, but not the same through its object.
    if (name === "style") old.style.cssText = value;
    else old.setAttribute(name, value);
  }
  show(old, ...next.childNodes);
}

/**
 * Reads a form's fields that are filled in. Those of type `number` become numbers.
 * @param {HTMLFormElement} form
 * @returns {Record<string, string | number>}
 */
export function formValues(form) {
  const texts = [...new FormData(form)].map(([name, value]) => [name, String(value).trim()]);
  const entries = texts.flatMap(([name, text]) => {
    const isNumber = form.querySelector(`[name=${name}][type=number]`);
    return text ? [[name, isNumber ? Number(text) : text]] : [];
  });
  return Object.fromEntries(entries);
}
