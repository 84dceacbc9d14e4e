// Draws one group of tiles at a time, so that a thousand classes open as fast as ten.
// Users' text only ever goes into text nodes.
"use strict";
const $ = (id) => document.getElementById(id);
const data = JSON.parse($("data").textContent);
const REJECT = -1;
const marks = new Map(); // image id -> class index, or REJECT
let unsaved = false;
let opened = null;

function element(tag, className, ...children) {
  const node = document.createElement(tag);
  node.className = className;
  node.append(...children);
  return node;
}

function picture(tile) {
  if (!tile.thumbnail) return tile.problem;
  return Object.assign(new Image(), { src: tile.thumbnail, alt: tile.label ?? "" });
}

function line(className, left, right = "") {
  return element("span", className, element("span", "", left), element("span", "muted", right));
}

function footnote(tile) {
  const mark = marks.get(tile.id);
  if (mark !== undefined) return line("mark", mark === REJECT ? "rejected" : `→ ${data.classes[mark].name}`);
  if (tile.correction) return line("muted", tile.correction);
  const others = new Set(tile.history.map((spell) => spell[2]).filter((label) => label !== tile.label));
  const flips = tile.history.length - 1;
  const word = tile.history.at(-1)?.[2] === tile.label ? "was" : "also";
  if (others.size) return line("muted", `${word} ${[...others].join(", ")}`, flips > 1 ? `${flips} flips` : "");
  return line("muted", tile.history.length ? "never flipped" : tile.split);
}

function tileButton(id, badge) {
  const tile = data.tiles[id];
  const button = element(
    "button",
    marks.has(id) ? "tile marked" : "tile",
    element("div", "picture", picture(tile)),
    line("", tile.label ?? tile.true_label ?? "", tile.conf?.toFixed(2)),
    footnote(tile),
    ...(badge ? [line("muted", badge)] : []),
  );
  button.title = tile.path;
  button.dataset.id = id;
  button.onclick = () => openDetail(tile);
  return button;
}

function draw() {
  const strips = data.groups[$("group")?.selectedIndex ?? 0]?.strips ?? [];
  $("gallery").replaceChildren(
    ...strips.map(({ title, ids, badges }) => {
      const tiles = ids.map((id, index) => tileButton(id, badges?.[index]));
      return element("div", "", title && element("h3", "", title), element("div", "strip", ...tiles));
    }),
  );
  $("marks").hidden = !marks.size;
  $("marks-count").textContent = `${marks.size} marked`;
}

function openDetail(tile) {
  opened = tile;
  const choice = $("detail-label");
  if (!choice.length) for (const { name } of data.classes) choice.add(new Option(name));
  const mark = marks.get(tile.id) ?? REJECT;
  choice.selectedIndex = mark === REJECT ? data.classes.findIndex(({ name }) => name === (tile.label ?? tile.true_label)) : mark;
  const facts = [
    ["Image", `${tile.id}, ${tile.split}`],
    ["True label", tile.true_label],
    ["Corrected", tile.correction],
    ...tile.history.map(([first, last, label, conf]) => [
      first === last ? `Iteration ${first}` : `Iterations ${first}–${last}`,
      `${label} (${conf.toFixed(2)})`,
    ]),
  ].filter(([, value]) => value);
  $("detail-facts").replaceChildren(...facts.flatMap(([name, value]) => [element("dt", "", name), element("dd", "", value)]));
  $("detail-picture").replaceChildren(picture(tile));
  $("detail-path").textContent = tile.path;
  $("detail-clear").hidden = !marks.has(tile.id);
  $("detail").showModal();
}

// A click rather than the form's submit, which a notebook's sandbox may block.
for (const button of $("detail").querySelectorAll("button")) {
  button.onclick = (event) => {
    event.preventDefault();
    const index = $("detail-label").selectedIndex;
    if (button.value === "label" && index < 0) return $("detail-label").focus();
    if (button.value === "clear") marks.delete(opened.id);
    else if (button.value) marks.set(opened.id, button.value === "reject" ? REJECT : index);
    unsaved ||= Boolean(button.value);
    $("detail").close();
    draw();
    document.querySelector(`.tile[data-id="${opened.id}"]`).focus({ preventScroll: true });
  };
}

$("save").onclick = () => {
  const quoted = (text) => `"${text.replaceAll('"', '""')}"`;
  const rows = [...marks].map(
    ([id, mark]) => `${quoted(data.tiles[id].cell)},${mark === REJECT ? ",true" : `${quoted(data.classes[mark].cell)},`}\n`,
  );
  const href = URL.createObjectURL(new Blob(["\ufeffpath,label,reject\n", ...rows], { type: "text/csv" }));
  Object.assign(document.createElement("a"), { href, download: "corrections.csv" }).click();
  unsaved = false;
};

addEventListener("beforeunload", (event) => {
  if (unsaved && marks.size) event.preventDefault();
});

if ($("group")) {
  const groups = $("group");
  for (const { title } of data.groups) groups.add(new Option(title));
  groups.onchange = draw;
  for (const [id, step] of [["previous", -1], ["next", 1]]) {
    $(id).onclick = () => {
      groups.selectedIndex = (groups.selectedIndex + step + groups.length) % groups.length;
      draw();
    };
  }
}
draw();
