// Makes elements, and brings the page in line with them. Strings only ever become text nodes, so nothing in a name or
// a reason is read as HTML.

function filled(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children.filter(Boolean));
  return node;
}

export const html = (tag, attributes, ...children) => filled(document.createElement(tag), attributes, children);
export const svg = (tag, attributes, ...children) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

// Gives `parent` these children. A node that it has is changed in place, and so keeps its scrolling, its focus and
// whether it is open.
export function update(parent, children) {
  const focused = document.activeElement;
  updateChildren(parent, children.filter(Boolean));
  if (focused !== document.activeElement) focused.focus({ preventScroll: true }); // moving a node blurs it
}

function updateChildren(parent, children) {
  const present = byIdentity(parent.childNodes);
  const wanted = byIdentity(children);
  for (const [identity, node] of present) if (!wanted.has(identity)) node.remove();
  let next = parent.firstChild;
  for (const [identity, model] of wanted) {
    const node = present.get(identity) ?? model;
    if (node !== model) updateNode(node, model);
    if (node === next) next = node.nextSibling;
    else parent.insertBefore(node, next);
  }
}

// A node is known by its name and its `data-key`, and then by its place among those that share both.
function byIdentity(nodes) {
  const seen = new Map();
  const found = new Map();
  for (const node of nodes) {
    const kind = `${node.nodeName} ${node.dataset?.key ?? ""}`;
    seen.set(kind, (seen.get(kind) ?? 0) + 1);
    found.set(`${seen.get(kind)} ${kind}`, node);
  }
  return found;
}

function updateNode(node, model) {
  if (node instanceof Text) {
    if (node.data !== model.data) node.data = model.data;
    return;
  }
  for (const name of node.getAttributeNames()) {
    if (name !== "open" && !model.hasAttribute(name)) node.removeAttribute(name);
  }
  for (const { name, value } of model.attributes) {
    if (node.getAttribute(name) !== value) node.setAttribute(name, value);
  }
  updateChildren(node, [...model.childNodes]);
}
