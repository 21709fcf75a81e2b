"use strict";
// The address says what is shown: #pass/STAGE/BLOCK/BOX, #name/NAME, #node/ORIGIN, #kernels/STEP.
// Text from the model only ever becomes a text node, through `element`.

const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const boxes = data.boxes.map(([title, kind, name, origins, text]) => ({ title, kind, name, origins, text }));
const [BOX_WIDTH, BOX_HEIGHT] = data.size;
const SVG_TAGS = new Set(["svg", "path", "rect", "text", "title", "svg:a"]);
const MOST_MATCHES = 40;
const MOST_LINKS = 12;
const SMALLEST_SCALE = 0.75;

function element(tag, attributes, ...children) {
  const made = SVG_TAGS.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag.replace("svg:", ""))
    : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  for (const child of children.flat()) made.append(child);
  return made;
}

const fill = (target, ...children) => target.replaceChildren(...element("div", {}, ...children).childNodes);
const head = (text, most) => (text.length > most ? `${text.slice(0, most - 1)}…` : text);
const tail = (text, most) => (text.length > most ? `…${text.slice(1 - most)}` : text);
const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
const atMost = (links) =>
  links.length > MOST_LINKS ? [...links.slice(0, MOST_LINKS), `and ${links.length - MOST_LINKS} more`] : links;

const operators = (origins) => [...new Set(origins.map((number) => data.origins[number][0]))].join("+") || "a copy";

function originLinks(origins) {
  return origins.map((number) => element("a", { href: `#node/${number}` }, data.origins[number].join(" ")));
}

// Passes

const inside = (drawing) => drawing.boxes.filter(([, state]) => state !== "outside");
const isChanged = (block) => block.diff.some(([sign]) => sign !== " ");

function boxAddress(stage, box) {
  const holds = (drawing) => inside(drawing).some(([number]) => number === box);
  const block = data.stages[stage].blocks.findIndex((each) => holds(each.before) || holds(each.after));
  return block < 0 ? null : `#pass/${stage}/${block}/${box}`;
}

function showPass(stageNumber, blockNumber, selected) {
  const stage = data.stages[stageNumber];
  const changes = stage.blocks.filter(isChanged).length;
  blockNumber ??= Math.max(stage.blocks.findIndex(isChanged), 0);
  const block = stage.blocks[blockNumber];
  const purpose = document.querySelectorAll("#passes small")[stageNumber].textContent;
  const extent = changes ? `It changed ${changes} of ${counted(stage.blocks.length, "block")}.` : "It changed nothing.";
  fill(byId("pass-name"), stage.name);
  fill(byId("pass-purpose"), purpose, stageNumber ? ` ${extent}` : "");

  const go = (number) => (location.hash = `#pass/${stageNumber}/${number}`);
  fill(byId("block"), stage.blocks.map((each, number) => element("option", {}, blockTitle(each, number, stageNumber))));
  byId("block").selectedIndex = blockNumber;
  byId("block").onchange = (event) => go(event.target.selectedIndex);
  const stops = [...stage.blocks.keys()].filter((number) => !changes || isChanged(stage.blocks[number]));
  const neighbours = { previous: stops.findLast((n) => n < blockNumber), next: stops.find((n) => n > blockNumber) };
  for (const [id, number] of Object.entries(neighbours)) {
    byId(id).disabled = number === undefined;
    byId(id).onclick = () => go(number);
  }

  byId("before").hidden = stageNumber === 0;
  for (const side of ["before", "after"]) {
    const pane = byId(side).lastElementChild;
    fill(pane, draw(block[side], stageNumber, selected));
    const least = pane.querySelector("svg")?.style.minWidth ?? "0px";
    byId(side).style.setProperty("--least", `calc(${least} + 16px)`);
  }
  showSelection(boxes[selected]);
  byId("whole").onchange = () => showDiff(byId("whole").checked ? stage.blocks : [block]);
  byId("whole").onchange();
  showRefusals(stage.refusals);
}

function blockTitle(block, number, stageNumber) {
  const [before, after] = [inside(block.before), inside(block.after)];
  const last = after.at(-1) ?? before.at(-1);
  const counts = isChanged(block) ? `${before.length} → ${after.length} nodes` : stageNumber ? "unchanged" : counted(after.length, "node");
  return `Block ${number + 1}, ${counts}${last ? `, up to ${tail(boxes[last[0]].name, 48)}` : ""}`;
}

function draw(drawing, stageNumber, selected) {
  if (!drawing.boxes.length) return "No nodes.";
  const points = [...drawing.boxes.map((box) => box.slice(2)), ...drawing.paths.flat()];
  const span = (axis, margin) => {
    const values = points.map((point) => point[axis]);
    return [Math.min(...values) - margin, Math.max(...values) - Math.min(...values) + 2 * margin];
  };
  const [left, width] = span(0, BOX_WIDTH / 2 + 3);
  const [top, height] = span(1, BOX_HEIGHT / 2 + 3);
  const style = `max-width: ${width}px; min-width: ${width * SMALLEST_SCALE}px`;
  return element(
    "svg",
    { viewBox: `${left} ${top} ${width} ${height}`, style },
    drawing.paths.map((path) => element("path", { d: curve(path) })),
    drawing.boxes.map(([number, state, x, y]) => drawBox(number, state + (number === selected ? " selected" : ""), x, y, stageNumber)),
  );
}

// An edge runs straight through each layer, and bends in the gaps between them.
function curve([[x, y], ...rest]) {
  const half = BOX_HEIGHT / 2;
  let path = `M${x},${y}`;
  for (const [nextX, nextY] of rest) {
    const middle = (y + nextY) / 2;
    path += `V${y + half}C${x},${middle} ${nextX},${middle} ${nextX},${nextY - half}`;
    [x, y] = [nextX, nextY];
  }
  return `${path}m-3,-5l3,5l3,-5`;
}

function drawBox(number, state, x, y, stageNumber) {
  const { title, kind, name } = boxes[number];
  const address = boxAddress(stageNumber, number);
  const caption = [kind, tail(name, 26 - kind.length)].filter(Boolean).join(" · ");
  return element(
    "svg:a",
    { class: state, ...(address && { href: address }) },
    element("title", {}, `${title}\n${name}`),
    element("rect", { x: x - BOX_WIDTH / 2, y: y - BOX_HEIGHT / 2, width: BOX_WIDTH, height: BOX_HEIGHT, rx: 6 }),
    element("text", { x, y: y - 3 }, head(title.replaceAll("Normalization", "Norm"), 20)),
    element("text", { x, y: y + 12 }, caption),
  );
}

function showSelection(box) {
  byId("selection").hidden = !box;
  if (!box) return;
  fill(byId("selection"), element("p", { class: "chips" }, originLinks(box.origins)), element("pre", {}, box.text));
  byId("selection").scrollIntoView({ block: "nearest" });
}

function showDiff(blocks) {
  const styles = { "-": "removed", "+": "added", " ": "" };
  const lines = ([sign, number]) =>
    boxes[number].text.split("\n").map((line) => element("div", { class: styles[sign] }, `${sign} ${line}`));
  fill(byId("diff"), blocks.flatMap((block) => block.diff.flatMap(lines)));
}

function showRefusals(refusals) {
  const row = ([, producer, consumer]) =>
    element("p", { class: "chips" }, originLinks(producer.slice(-1)), "into ", originLinks(consumer.slice(-1)));
  const groups = [...new Set(refusals.map(([reason]) => reason))].map((reason) => {
    const own = refusals.filter(([other]) => other === reason);
    const summary = element("summary", {}, `${counted(own.length, "time")}: ${reason}`);
    return element("details", own.length <= 3 ? { open: "" } : {}, summary, own.map(row));
  });
  fill(byId("refusals"), groups.length ? [element("h3", {}, "Fusions that were refused"), ...groups] : []);
}

// Following a name

function refusalText([reason, ...sides]) {
  const [from, into] = sides.map(operators);
  const isOneNode = sides[0].join() === sides[1].join();
  return `${isOneNode ? `Two parts of ${from} were not fused` : `${from} was not fused into ${into}`}: ${reason}.`;
}

function showTrail(name, kind, origins) {
  const touches = (others) => others.some((origin) => origins.includes(origin));
  const row = (title, links, absence, ...notes) =>
    element("tr", {}, element("td", {}, title), element("td", { class: links.length ? "chips" : "muted" }, links.length ? atMost(links) : absence, ...notes));
  let earlier = null;
  const rows = data.stages.map((stage, number) => {
    const found = stage.boxes.filter((box) => touches(boxes[box].origins));
    const label = ({ title, kind }) => (kind ? `${kind}: ${title}` : title);
    const links = found.map((box) => element("a", { href: boxAddress(number, box) }, label(boxes[box])));
    const absence = earlier === "" ? "" : "Folded or removed here.";
    const isIdle = earlier === found.join();
    earlier = found.join();
    const refused = stage.refusals.filter(([, producer, consumer]) => touches([producer.at(-1), consumer.at(-1)]));
    const notes = [...new Set(refused.map(refusalText))].slice(0, MOST_LINKS).map((text) => element("small", {}, text));
    const made = row(stage.name, links, absence, notes);
    made.classList.toggle("idle", isIdle && !notes.length);
    return made;
  });
  const steps = [...data.kernels.keys()].filter((step) => touches(data.kernels[step]));
  const links = steps.map((step) => element("a", { href: `#kernels/${step}` }, kernelTitle(step)));
  fill(byId("trail-name"), name);
  fill(byId("trail-kind"), kind === "tensor" ? "A tensor, followed by the node that makes it or those that read it." : `An ONNX ${kind} node.`);
  fill(byId("trail"), rows, row("kernels", links, "It needs no kernel."));
}

function search() {
  const query = byId("search").value.trim().toLowerCase();
  const text = (number) => data.names[number][0].toLowerCase();
  const found = query ? [...data.names.keys()].filter((number) => text(number).includes(query)) : [];
  found.sort((a, b) => (text(b) === query) - (text(a) === query));
  const links = found.slice(0, MOST_MATCHES).map((number) => {
    const [name, kind] = data.names[number];
    return element("a", { href: `#name/${number}` }, element("span", {}, name), element("small", {}, kind));
  });
  const rest = found.length - links.length;
  const note = rest ? `and ${rest} more` : query && !found.length ? "No node or tensor has that in its name." : "";
  fill(byId("matches"), links, note ? element("p", { class: "muted" }, note) : []);
}

// Kernels

const kernelRow = (step) => document.querySelector(step === undefined ? "[data-kernel]" : `[data-kernel="${step}"]`);

function kernelTitle(step) {
  const [name, time] = kernelRow(step).cells;
  return `Kernel ${name.firstElementChild.textContent}${time ? `, ${time.textContent}` : ""}`;
}

function showKernel(step) {
  const chosen = kernelRow(step);
  if (!chosen) return;
  for (const row of document.querySelectorAll("[data-kernel]")) row.classList.toggle("current", row === chosen);
  for (const source of document.querySelectorAll(".source")) source.hidden = source.id !== chosen.dataset.source;
  chosen.scrollIntoView({ block: "nearest" });
  fill(byId("kernel-name"), kernelTitle(chosen.dataset.kernel));
  fill(byId("kernel-nodes"), originLinks(data.kernels[chosen.dataset.kernel]));
}

// Navigation

const VIEWS = {
  overview: ["overview", () => {}],
  pass: ["pass", showPass],
  name: ["name", (number) => showTrail(...data.names[number])],
  node: ["name", (number) => showTrail(data.origins[number][1], data.origins[number][0], [number])],
  kernels: ["kernels", showKernel],
  memory: ["memory", () => {}],
};

function route() {
  const [view, ...numbers] = location.hash.slice(1).split("/");
  const [id, show] = Object.hasOwn(VIEWS, view) ? VIEWS[view] : VIEWS.overview;
  const home = id === "pass" ? `#pass/${numbers[0]}` : `#${id}`;
  if (document.querySelector("nav .current")?.hash !== home) scrollTo(0, 0);
  for (const section of document.querySelectorAll("section")) section.hidden = section.id !== id;
  for (const link of document.querySelectorAll("nav a")) link.classList.toggle("current", link.hash === home);
  show(...numbers.map(Number));
}

data.stages.forEach((stage, number) => {
  if (number === 0 || stage.blocks.some(isChanged)) return;
  for (const list of ["nav li", "#passes tbody tr"]) document.querySelectorAll(list)[number].classList.add("idle");
});
addEventListener("hashchange", route);
addEventListener("click", (event) => (event.target === byId("search") ? search() : fill(byId("matches"))));
byId("search").addEventListener("input", search);
byId("search").addEventListener("keydown", (event) => {
  if (event.key === "Enter") byId("matches").querySelector("a")?.click();
});
byId("memory").addEventListener("mouseover", (event) => {
  if (event.target.tagName === "rect") fill(byId("buffer"), event.target.textContent.trim());
});
route();
