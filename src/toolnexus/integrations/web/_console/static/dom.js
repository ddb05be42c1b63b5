// Putting the server's fragments into the page. This is the only code that parses HTML, and the server has escaped it.

const policy = window.trustedTypes?.createPolicy("fragments", { createHTML: (html) => html });
const regions = new WeakMap(); // element → Map(key → {html, element})

export const $ = (selector, within = document) => within.querySelector(selector);

/** An element with these properties and children. A string is text. */
export function make(name, properties = {}, ...children) {
  const element = Object.assign(document.createElement(name), properties);
  element.append(...children);
  return element;
}

/** Apply a change to a region: `html` has the new and changed fragments, and `order` all keys if those have changed. */
export function patch(region, { html, order }) {
  if (!regions.has(region)) regions.set(region, new Map());
  const parts = regions.get(region);
  for (const [key, text] of Object.entries(html)) {
    const part = parts.get(key);
    if (part?.html === text) continue; // as after a reconnect. What was typed into it stays
    const fresh = parse(text);
    parts.set(key, { html: text, element: part ? morph(part.element, fresh) : fresh });
  }
  if (!order) return;
  const wanted = new Set(order);
  for (const [key, part] of parts) {
    if (!wanted.has(key)) {
      part.element.remove();
      parts.delete(key);
    }
  }
  const elements = order.map((key) => parts.get(key).element);
  if (region.dataset.groupsOf) arrangeInGroups(region, elements, Number(region.dataset.groupsOf));
  else arrange(region, elements);
}

/** Move only what is out of place, since a move takes the focus away. */
function arrange(parent, elements) {
  let next = parent.firstChild;
  for (const element of elements) {
    if (element === next) next = next.nextSibling;
    else parent.insertBefore(element, next);
  }
}

/** The browser skips a group that is out of sight as a whole, so a frame costs little however many rows there are. */
function arrangeInGroups(region, elements, size) {
  const count = Math.ceil(elements.length / size);
  for (let at = 0; at < count; at++) {
    const group = region.children[at] ?? region.appendChild(make("div", { role: "none" }));
    arrange(group, elements.slice(at * size, (at + 1) * size));
  }
  while (region.children.length > count) region.lastChild.remove();
}

export function clear(region) {
  patch(region, { html: {}, order: [] });
}

export function fragment(region, key) {
  return regions.get(region)?.get(key)?.element;
}

function parse(html) {
  const template = document.createElement("template");
  template.innerHTML = policy?.createHTML(html) ?? html;
  template.content.querySelectorAll("[data-style]").forEach(applyStyle);
  return template.content.firstChild;
}

/** The page's policy forbids the attribute `style`, so CSS variables come as `data-style`. */
function applyStyle(element) {
  element.removeAttribute("style");
  for (const pair of element.dataset.style.split(";")) element.style.setProperty(...pair.split(":"));
}

/** Make `old` look like `fresh` in place, so that focus, selection, scrolling and opened details survive. */
export function morph(old, fresh) {
  if (old.nodeName !== fresh.nodeName) {
    old.replaceWith(fresh);
    return fresh;
  }
  if (old.nodeType !== Node.ELEMENT_NODE) {
    if (old.data !== fresh.data) old.data = fresh.data;
    return old;
  }
  const restyle = fresh.dataset.style && fresh.dataset.style !== old.dataset.style;
  for (const name of old.getAttributeNames()) if (!["open", "inert"].includes(name) && !fresh.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of fresh.attributes) {
    if (name !== "style" && old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
  if (restyle) applyStyle(old);
  const children = [...fresh.childNodes];
  while (old.childNodes.length > children.length) old.lastChild.remove();
  children.forEach((child, place) => (old.childNodes[place] ? morph(old.childNodes[place], child) : old.append(child)));
  return old;
}

/** Make a change, and keep the end in view if it was. */
export function keepingEnd(scroller, change) {
  const wasAtEnd = isNearEnd(scroller, 0);
  change();
  if (wasAtEnd) scroller.scrollTop = scroller.scrollHeight;
}

/** The same when an image takes its room, or the scroller shrinks, as it does over a phone's keyboard. */
export function keepEndOnResize(scroller) {
  const lost = (pixels) => isNearEnd(scroller, pixels) && (scroller.scrollTop = scroller.scrollHeight);
  let height = 0;
  scroller.addEventListener("load", (event) => lost(event.target.height), true);
  new ResizeObserver(() => {
    lost(height ? height - scroller.clientHeight : Infinity); // with no height it was hidden
    height = scroller.clientHeight;
  }).observe(scroller);
}

function isNearEnd(scroller, slack) {
  return scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 60 + slack;
}

/** Mark one button of a group as the chosen one. */
export function press(button) {
  for (const each of button.parentNode.children) each.ariaPressed = each === button;
}

/** `crypto.randomUUID` is missing on plain HTTP. */
export function randomId() {
  return Array.from(crypto.getRandomValues(new Uint8Array(8)), (byte) => byte.toString(16).padStart(2, "0")).join("");
}
