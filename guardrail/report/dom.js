// What every page's script needs. Text from a run only ever enters the page as a text node or an attribute.
const SHAPES = new Set(["svg", "g", "path", "line", "rect", "circle", "text", "title"]);
const byId = (id) => document.getElementById(id);

// An attribute that is a function is a handler. Attributes and children that are null or false are left out.
function make(tag, attributes = {}, ...children) {
  const node = SHAPES.has(tag) ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") node[name] = value;
    else if (value != null && value !== false) node.setAttribute(name, value);
  }
  return fill(node, children);
}

function fill(node, ...children) {
  node.replaceChildren();
  for (const child of children.flat(Infinity)) {
    if (child != null && child !== false) node.append(child instanceof Node ? child : visible(String(child)));
  }
  return node;
}

// Spell out what would hide or reorder the text around it.
const visible = (text) => text.replace(/\r\n/g, "\n").replace(
  /[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]/g,
  (character) => "\\u" + character.charCodeAt(0).toString(16).padStart(4, "0"),
);

// Draw `node` again only if `data` has changed. An element with a `data-key` keeps its focus, its scroll
// and whether it is open. If the focused one is gone, `node` takes the focus.
const drawnFrom = new WeakMap();
function redraw(node, data, draw) {
  const text = JSON.stringify(data);
  if (drawnFrom.get(node) === text) return;
  drawnFrom.set(node, text);
  const keyed = () => [...node.querySelectorAll("[data-key]")];
  const before = keyed().map((each) => ({ key: each.dataset.key, open: each.open, top: each.localName === "pre" && each.scrollTop, focused: each === document.activeElement }));
  const hadFocus = node.contains(document.activeElement) && node !== document.activeElement;
  const { scrollLeft, scrollTop } = node;
  fill(node, draw());
  node.scrollTo(scrollLeft, scrollTop);
  const after = new Map();
  for (const each of keyed()) after.set(each.dataset.key, [...(after.get(each.dataset.key) ?? []), each]);
  for (const { key, open, top, focused } of before) {
    const same = after.get(key)?.shift();
    if (!same) continue;
    if (open !== undefined) same.open = open;
    if (top) same.scrollTop = top;
    if (focused) same.focus({ preventScroll: true });
  }
  if (hadFocus && !node.contains(document.activeElement)) focusOn(node, true);
}

function focusOn(node, preventScroll = false) {
  if (!node.hasAttribute("tabindex")) node.tabIndex = -1;
  node.focus({ preventScroll });
}

const tone = (ok) => (ok == null ? "plain" : ok ? "good" : "bad");
const badge = (text, ok) => make("span", { class: `badge ${tone(ok)}` }, text);
const labelBadge = (ok) => badge(ok == null ? "? none" : ok ? "✓ pass" : "✗ fail", ok);
const figure = (number) => number.toLocaleString("en");
const count = (number, noun) => `${figure(number)} ${noun}${number === 1 ? "" : "s"}`;
const dollars = (amount) => "$" + amount.toLocaleString("en", amount && amount < 0.095 ? { maximumSignificantDigits: 2 } : { minimumFractionDigits: 2, maximumFractionDigits: 2 });

// What the page shows is kept after the # of its URL, so that Back, a reload and a link all work.
const address = {
  read: () => Object.fromEntries(new URLSearchParams(location.hash.slice(1))),
  link: (parts) => "#" + new URLSearchParams(Object.entries(parts).filter(([, value]) => value)),
  go(parts, replace = false) {
    if (address.link(parts) === location.hash) return;
    history[replace ? "replaceState" : "pushState"](null, "", address.link(parts));
    dispatchEvent(new Event("popstate"));
  },
};

// A group of steps is one stop for the Tab key, and the arrow keys move within it.
function markCurrent(group, chosen) {
  for (const node of group.querySelectorAll("[aria-current]")) node.removeAttribute("aria-current");
  if (!chosen) return;
  group.querySelector('[tabindex="0"]')?.setAttribute("tabindex", -1);
  chosen.setAttribute("aria-current", "true");
  chosen.setAttribute("tabindex", 0);
}

// Scroll `pane`, and never the page, until `node` can be seen. `covered` pixels at its left are hidden.
function reveal(pane, node, covered = 0) {
  if (!node) return;
  const [box, outer] = [node.getBoundingClientRect(), pane.getBoundingClientRect()];
  if (box.left < outer.left + covered || box.right > outer.right) pane.scrollLeft += box.left - (outer.left + covered + outer.right) / 2;
  if (box.top < outer.top || box.bottom > outer.bottom) pane.scrollTop += box.top - (outer.top + outer.bottom) / 2;
}
