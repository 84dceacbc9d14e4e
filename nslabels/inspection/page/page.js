// A page in one file: its data, the picker of groups, links and the bar of marks.
// One group is drawn at a time, so that a thousand classes open as fast as ten.
"use strict";
const data = JSON.parse($("data").textContent);
const marks = browserMarks(data);
const showStrips = createGallery(data.tiles, data.classes.map(({ name }) => name), marks);
const groupPicker = $("group");
const PREFIX = "#images=";
let shown = null;

function showGroup(key) {
  const index = Math.max(0, data.groups.findIndex((group) => group.key === key));
  groupPicker.selectedIndex = index;
  if (index !== shown) showStrips(data.groups[index]?.strips ?? []);
  shown = index;
}

// The address names the group, so that Back and a reload return to it.
function remember(method, hash) {
  try {
    history[method](null, "", hash);
  } catch {} // a notebook's frame has no address
}

function pick(index) {
  const { key } = data.groups.at(index % data.groups.length);
  remember("replaceState", PREFIX + key);
  showGroup(key);
}

const sections = new Map([["", groupPicker]]);
for (const { title, section } of data.groups) {
  if (!sections.has(section)) {
    sections.set(section, groupPicker.appendChild(Object.assign(element("optgroup", ""), { label: section })));
  }
  sections.get(section).append(new Option(title));
}
$("groups").hidden = data.groups.length < 2;
groupPicker.onchange = () => pick(groupPicker.selectedIndex);
$("previous").onclick = () => pick(shown - 1);
$("next").onclick = () => pick(shown + 1);

const restore = () => showGroup(location.hash.slice(PREFIX.length));
addEventListener("popstate", restore);
addEventListener("pageshow", restore);
restore();

// Followed by hand, since in a notebook's frame these would load the notebook itself.
addEventListener("click", (event) => {
  const hash = event.target.closest("a[href^='#']")?.getAttribute("href");
  if (!hash) return;
  event.preventDefault();
  const isGroup = hash.startsWith(PREFIX);
  if (isGroup) {
    remember("pushState", hash);
    showGroup(hash.slice(PREFIX.length));
  }
  $(isGroup ? "images" : hash.slice(1)).scrollIntoView();
  if (isGroup) document.querySelector(".tile")?.focus({ preventScroll: true });
});

function paintBar() {
  const all = marks.all();
  const unsaved = all.filter(({ saved }) => !saved).length;
  $("marks").hidden &&= !all.length; // once shown it stays, so that a discard can be undone
  $("marks-count").textContent = `${all.length} marked`;
  $("marks-state").textContent = unsaved ? `${unsaved} not saved` : all.length ? "all saved" : "";
  $("marks-state").className = unsaved ? "wrong" : "corrected";
  $("marks-kept").textContent = marks.isKept() ? "This browser keeps them until then." : "Leaving the page loses them.";
  $("save").disabled = $("discard").disabled = !all.length;
}

marks.onChange(paintBar);
$("save").onclick = marks.save;
$("undo").onclick = marks.undo;
$("discard").onclick = marks.discard;
paintBar();
