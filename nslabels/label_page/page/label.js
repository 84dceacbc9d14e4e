// The labelling page: its views, what the keys decide, and keeping up with the server.
const MAX_HISTORY = 200;
const MAX_HISTORY_SHOWN = 24;
const GRIDS = {
  suggested: ["Suggested as", "The surest first. Select all, click those that are wrong, and press Enter."],
  labelled: ["Labelled as", "Select those that are wrong, and give them their class."],
  where: ["Images where", "Type a SQL condition on the columns of the relation images, and press Enter."],
  audit: ["Labels to check", "Those that the other labels contradict most come first. Enter takes the suggestion, and k keeps the label."],
  neighbours: ["Similar images", "The nearest first."],
  batch: ["One decision's images", ""],
};

const outbox = createOutbox(document.body.dataset.store, onOutbox);
const stage = createStage($("stage"), paintCommands);
const queue = createQueue();
const bulk = createBulk($("grid"), { onChange: paint, onOpen: open, isUnsaved: (tile) => outbox.has(tile.outboxKey) });
const panel = createPanel({ onChoose: giveLabel, onAdd: addClass });
const tiles = new Map(); // one object for each image, whichever views show it
const decided = []; // what can be undone, the newest last
let state = null;
let view = { kind: "queue", value: "" };
let opened = null; // the grid's card that is shown at full size
let edits = 0; // made in this tab
let savedEdits = 0;
let lostServer = null;
let isFinished = false;
let poll = null;
let isPolling = false;

// Keeping up with the server

// The server's word on a label counts only if it had all of this tab's edits to that image when it was asked.
function merge(fresh, editsKnown) {
  const tile = tiles.get(fresh.id) ?? tiles.set(fresh.id, { edit: 0 }).get(fresh.id);
  const label = tile.edit > editsKnown ? tile.label : fresh.label;
  return Object.assign(tile, fresh, { label });
}

function refreshIn(milliseconds) {
  clearTimeout(poll);
  poll = setTimeout(refresh, milliseconds);
}

async function refresh() {
  if (isFinished || isPolling) return;
  isPolling = true;
  const editsKnown = savedEdits;
  const shown = [queue.current?.tile, ...queue.upcoming(), ...bulk.grid.cards.map(({ tile }) => tile)].filter(Boolean);
  try {
    state = await request("state", { ids: shown.map(({ id }) => id) });
    for (const list of ["tiles", "queue", "held_out"]) state[list] = state[list].map((tile) => merge(tile, editsKnown));
    lostServer = null;
    panel.update(state, editsKnown === edits && !state.is_busy);
    queue.update(state);
    // A suggestion that is on show stays, so that Enter means what a person saw. With many classes, so do the digits.
    const { current } = queue;
    if (current && !current.holdOut && !current.guesses.length && panel.names().length <= DIGITS.length) {
      current.guesses = current.tile.guesses;
    }
  } catch (error) {
    lostServer = error;
  }
  isPolling = false;
  if (isFinished) return;
  paint();
  const isBusy = !lostServer && (state.is_busy || editsKnown !== savedEdits);
  if (!document.hidden) refreshIn(!isBusy ? 2000 : state.is_loading && editsKnown === savedEdits ? 600 : 200);
}

function onOutbox() {
  if (!outbox.count()) savedEdits = edits;
  paintSaving();
  if (state && !outbox.failure) refreshIn(0);
}

// Deciding

const onStage = () => (view.kind === "queue" ? queue.current : opened);
// Nothing is decided about an image that has not appeared yet.
const targets = () => (onStage() ? (stage.isVisible() ? [onStage()] : []) : view.kind === "queue" ? [] : bulk.selected());

function setLabels(step, labels, outboxKey) {
  edits += 1;
  step.tiles.forEach((tile, index) => Object.assign(tile, { label: labels[index], edit: edits, outboxKey }));
}

function remember(step) {
  decided.push(step);
  decided.splice(0, decided.length - MAX_HISTORY);
}

// `labels` has a class for each item, or is null to reject them.
function decide(items, labels, newClass = null) {
  if (!items.length) return;
  const ids = items.map(({ tile }) => tile.id);
  const decision = { action: labels ? "label" : "reject", ids, labels: labels ?? [], hold_out: Boolean(labels && items[0].holdOut) };
  const step = {
    decision,
    newClass,
    holdOut: items[0].holdOut,
    tiles: items.map(({ tile }) => tile),
    before: items.map(({ tile }) => tile.label),
    doubted: items.filter(({ isDoubted }) => isDoubted),
    outboxKey: outbox.add(decision),
  };
  setLabels(step, labels ?? ids.map(() => REJECTED), step.outboxKey);
  for (const item of items) Object.assign(item, { isDoubted: false, isSelected: false });
  remember(step);
  moveOn();
}

function moveOn() {
  if (view.kind === "queue") queue.advance();
  else if (opened) opened = bulk.grid.cards[opened.index + 1] ?? null;
  paint();
}

function addClass(name) {
  edits += 1;
  panel.add(name);
  outbox.add({ action: "add-class", labels: [name] });
  paint();
}

function giveLabel(name, isNewClass = false) {
  if (isNewClass) addClass(name);
  decide(targets(), targets().map(() => name), isNewClass ? name : null);
}

function accept() {
  const items = targets().filter(suggestionOf);
  if (items.length) decide(items, items.map((item) => suggestionOf(item)[0]));
  else if (onStage() && onStage().tile.label !== null) moveOn();
}

function keep() {
  const items = targets().filter(({ isDoubted }) => isDoubted);
  decide(items, items.map(({ tile }) => tile.label));
}

const reject = () => decide(onStage() && stage.isBroken() ? [onStage()] : targets(), null);

function skip() {
  const item = onStage();
  if (!item) return;
  if (view.kind === "queue" && item.tile.label === null) {
    queue.setSkipped(item.tile, true).then(() => refreshIn(0));
    remember({ decision: null, holdOut: item.holdOut, tiles: [item.tile] });
  }
  moveOn();
}

// Undoing brings the images back, so that a person sees what was undone.
function undo() {
  const step = decided.pop();
  if (!step) return;
  if (step.decision) {
    setLabels(step, step.before, outbox.add({ ...step.decision, undo: true }));
    if (step.newClass) outbox.add({ action: "add-class", labels: [step.newClass], undo: true });
    for (const card of step.doubted) card.isDoubted = true;
  } else {
    queue.setSkipped(step.tiles[0], false);
  }
  revisit(step);
}

function revisit(step) {
  const cardsOf = () => bulk.grid.cards.filter(({ tile }) => step.tiles.includes(tile));
  if (view.kind !== "queue" && cardsOf().length === step.tiles.length) {
    opened &&= step.tiles.length === 1 ? cardsOf()[0] : null;
  } else if (step.tiles.length === 1) {
    go("queue");
    queue.showNow(step.tiles[0], Boolean(step.holdOut));
  } else {
    go("batch");
    bulk.show(step.tiles.map((tile) => ({ tile, guesses: tile.guesses })));
  }
  bulk.select(false);
  bulk.select(true, opened ? [] : cardsOf());
}

// Views

// The address names the view, so that Back and a reload return to it.
function go(kind, value = "") {
  const hash = `#${kind}${value === "" ? "" : `=${encodeURIComponent(value)}`}`;
  if (hash !== location.hash) history.pushState(null, "", hash);
  enter(kind, String(value));
}

function followAddress() {
  const [[kind, value] = ["queue", ""]] = new URLSearchParams(location.hash.slice(1));
  enter(Object.hasOwn(GRIDS, kind) && kind !== "batch" ? kind : "queue", value);
}

function enter(kind, value) {
  const isByClass = kind === "suggested" || kind === "labelled";
  view = { kind, value: isByClass ? value || (panel.names()[0] ?? "") : value, isByClass, seen: [], text: GRIDS[kind]?.[1] };
  opened = null;
  bulk.show([]);
  if (isByClass) $("many-class").replaceChildren(...panel.names().map((name) => new Option(name, name, false, name === view.value)));
  if (kind === "where") $("where").value = value;
  if (kind === "queue" && queue.current?.tile.label !== null) queue.advance();
  if (isByClass && !view.value) view.text = "There are no classes yet. Start in the queue.";
  else if (view.value || kind === "audit") loadGrid();
  paint();
  if (kind === "where" && !value) $("where").focus();
}

async function loadGrid() {
  const asked = Object.assign(view, { text: "Looking…", hasMore: false, isWrong: false });
  const editsKnown = savedEdits;
  paint();
  try {
    const found = await request("grid", { kind: view.kind, value: view.value, seen: view.seen });
    if (asked !== view) return;
    const cards = found.tiles.map(({ doubt, ...fresh }) => ({
      tile: merge(fresh, editsKnown),
      guesses: doubt ? [doubt] : fresh.guesses,
      isDoubted: Boolean(doubt),
    }));
    const range = `${view.seen.length + 1} to ${view.seen.length + cards.length} of ${found.matches?.toLocaleString("en")}. `;
    const hint = view.kind === "where" ? "" : GRIDS[view.kind][1];
    const none = view.kind === "audit" ? "No label looks wrong. " : "There are none. ";
    const reserved = found.reserved ? `Not shown: ${counted(found.reserved, "random image")} that the queue will hold out.` : "";
    view.text = (cards.length ? (found.matches === null ? "" : range) + hint : none) + reserved;
    view.hasMore = found.has_more;
    view.seen.push(...cards.map(({ tile }) => tile.id));
    bulk.show(cards);
  } catch (error) {
    Object.assign(asked, { text: error.message, isWrong: true });
  }
  paint();
}

function open(card) {
  opened = card;
  paint();
}

function closeImage() {
  const card = opened;
  open(null);
  card.button.focus();
}

// The neighbours of an image that is to be held out would give its suggestion away.
function showNeighbours() {
  const item = onStage() ?? bulk.grid.current;
  if (item && !item.holdOut) go("neighbours", item.tile.id);
}

async function finish() {
  await outbox.emptied();
  isFinished = true;
  await request("finish").catch(() => {});
  const next = element("p", "muted", "Next, run ", element("code", "", "nslabels train --frozen"), " or ", element("code", "", "nslabels run"), ".");
  document.body.replaceChildren(element("section", "finished", element("h2", "", "Every decision is saved, and the server has stopped."), next));
}

// Painting

function paint() {
  if (isFinished) return;
  paintSaving();
  if (!state) return;
  const item = onStage();
  const isQueue = view.kind === "queue";
  for (const link of document.querySelectorAll("nav a")) link.ariaCurrent = link.hash === `#${view.kind}` ? "page" : null;
  $("single").hidden = !item;
  $("empty").hidden = !isQueue || Boolean(item);
  $("many").hidden = isQueue || Boolean(item);
  if (item) paintImage(item);
  else if (isQueue) paintEmpty();
  else paintGrid();

  const { progress, problem, is_loading } = state;
  const done = progress?.total ? ` (${progress.done.toLocaleString("en")} of ${progress.total.toLocaleString("en")})` : "";
  $("notice").hidden = !problem && !is_loading;
  $("notice-text").textContent = problem ?? `Computing features${done}. Until then, images come in random order.`;
  $("progress").hidden = Boolean(problem);
  if (progress?.total) $("progress").value = progress.done / progress.total;
  panel.showGuesses(item && suggestionOf(item) && !item.isDoubted ? item.guesses : []);
  paintCommands();
}

function paintImage({ tile, holdOut, index }) {
  const next = opened ? bulk.grid.cards.slice(index + 1, index + 3).map((card) => card.tile) : queue.upcoming();
  stage.show(tile.id, next.map(({ id }) => id));
  const given = tile.label === REJECTED ? "Rejected" : tile.label && `Labelled ${tile.label}`;
  $("badge").textContent = given ?? (holdOut ? "Drawn at random, to measure accuracy" : "");
  Object.assign($("path"), { textContent: tile.path.split("/").slice(-2).join("/"), title: tile.path });
  $("back").hidden = !opened;
  $("neighbours").disabled = Boolean(holdOut);
}

function paintEmpty() {
  const isWaiting = state.is_busy || outbox.count() || lostServer;
  $("empty-title").textContent = isWaiting ? "Waiting for the next images…" : "The queue is empty";
  const left = state.undecided - state.skipped;
  $("empty-text").textContent = isWaiting || left <= 0 ? "" : `${counted(left, "image")} without a label can still be found under Suggested or SQL.`;
  $("unskip").hidden = !state.skipped;
}

function paintGrid() {
  $("many-title").textContent = GRIDS[view.kind][0];
  Object.assign($("many-text"), { textContent: view.text, className: view.isWrong ? "wrong" : "muted" });
  $("many-class").hidden = !view.isByClass || !view.value;
  $("where").hidden = view.kind !== "where";
  $("more").hidden = !view.hasMore;
  $("select-all").disabled = !bulk.grid.cards.length;
}

function paintCommands() {
  if (isFinished) return;
  const item = onStage();
  const items = item ? [item] : targets();
  const names = new Set(items.filter(suggestionOf).map((each) => suggestionOf(each)[0]));
  const count = items.filter(suggestionOf).length;
  const isLabelled = item && item.tile.label !== null;
  let text = isLabelled ? "Leave it as it is" : items.length || view.kind === "queue" ? "No suggestion" : "Select some images";
  if (count) text = item ? `Accept ${[...names]}` : names.size === 1 ? `Accept ${count} as ${[...names]}` : `Accept ${count} suggestions`;
  else if (!item && items.length) text = `Give ${counted(items.length, "image")} a class`;
  $("accept-text").textContent = text;
  $("accept").disabled = !count && !isLabelled;
  $("reject").disabled = !items.length;
  $("keep").hidden = view.kind !== "audit";
  $("keep").disabled = !items.some(({ isDoubted }) => isDoubted);
  $("skip").hidden = view.kind === "audit";
  $("skip").disabled = !item;
  $("undo").disabled = !decided.length;
}

function paintSaving() {
  if (isFinished) return;
  const waiting = outbox.count();
  const failure = outbox.failure ?? lostServer;
  $("saved").className = failure ? "failed" : waiting ? "saving" : "";
  $("saved").textContent = waiting ? (failure ? `${waiting} not saved` : "Saving…") : failure ? "No server" : "All saved";
  $("alert").hidden = !failure;
  $("discard").hidden = !outbox.failure?.isRefusal;
  if (failure) {
    const keeping = outbox.isKept ? "This browser keeps your decisions until then." : "What is not saved will be lost.";
    const command = element("code", "", `nslabels label --port ${location.port}`);
    const restart = ["Open the address that ", command, ` prints. ${waiting ? keeping : "Nothing is lost."}`];
    $("alert-title").textContent = waiting ? `${counted(waiting, "decision")} not saved.` : "";
    $("alert-text").replaceChildren(`${failure.message} `, ...(failure.isRefusal ? ["The page keeps trying."] : restart));
  }
  bulk.repaint();
  paintHistory(failure);
}

function paintHistory(failure) {
  const steps = decided.slice(-MAX_HISTORY_SHOWN).reverse();
  for (const step of steps) {
    step.node ??= historyNode(step);
    step.node.className = !step.decision ? "skipped" : !outbox.has(step.outboxKey) ? "saved" : failure ? "failed" : "saving";
  }
  const list = $("history");
  if (list.firstChild !== (steps[0]?.node ?? null)) list.replaceChildren(...steps.map(({ node }) => node));
}

function historyNode(step) {
  const names = new Set(step.decision?.labels);
  const said = !step.decision ? "skipped" : !names.size ? "rejected" : names.size === 1 ? [...names][0] : "mixed";
  const count = step.tiles.length > 1 ? element("b", "", step.tiles.length) : null;
  const button = element("button", "", element("div", "picture", tilePicture(step.tiles[0])), count, element("span", "", said));
  return element("li", "", Object.assign(button, { title: said, onclick: () => revisit(step) }));
}

// Keys and clicks

const keys = {
  Enter: accept,
  x: reject,
  s: skip,
  k: keep,
  z: undo,
  n: showNeighbours,
  "/": panel.find,
  "?": () => $("help").showModal(),
  ...Object.fromEntries([...DIGITS].map((digit) => [digit, () => panel.nameOfDigit(digit) && giveLabel(panel.nameOfDigit(digit))])),
};
const imageKeys = { "+": () => stage.zoomBy(1.6), "=": () => stage.zoomBy(1.6), "-": () => stage.zoomBy(1 / 1.6) };
const openedKeys = {
  Escape: closeImage,
  v: closeImage,
  ArrowLeft: () => open(bulk.grid.cards[opened.index - 1] ?? opened),
  ArrowRight: () => open(bulk.grid.cards[opened.index + 1] ?? opened),
};
const gridKeys = {
  ...bulk.grid.arrowKeys((card) => card.button.focus()),
  a: bulk.selectAll,
  m: () => view.hasMore && loadGrid(),
  v: () => open(bulk.grid.current ?? bulk.grid.cards[0] ?? null),
  Escape: () => bulk.select(false),
};

function onKey(event) {
  const isOwnKey = event.key === "Enter" && event.target.matches("a, button:not(.tile)");
  if (isFinished || isOwnKey || $("help").open || event.target.matches("input, select")) return;
  const ofView = view.kind === "queue" ? imageKeys : opened ? { ...imageKeys, ...openedKeys } : gridKeys;
  pressKey({ ...keys, ...ofView }, event);
}

function listen() {
  const clicks = {
    accept, reject, skip, keep, undo, finish,
    neighbours: showNeighbours,
    back: closeImage,
    more: gridKeys.m,
    unskip: () => queue.forgetSkipped().then(refresh),
    "select-all": bulk.selectAll,
    "zoom-in": imageKeys["+"],
    "zoom-out": imageKeys["-"],
    "help-open": keys["?"],
    "help-close": () => $("help").close(),
  };
  for (const [id, action] of Object.entries(clicks)) $(id).onclick = () => action();
  // A click leaves no button with the focus, so that Enter still accepts.
  addEventListener("click", (event) => event.detail && event.target.closest("a, button:not(.tile)")?.blur());
  addEventListener("keydown", onKey);
  addEventListener("popstate", followAddress);
  document.addEventListener("visibilitychange", refresh);
  $("many-class").onchange = (event) => (event.target.blur(), go(view.kind, event.target.value));
  $("where").onkeydown = (event) => {
    if (event.key === "Enter" || event.key === "Escape") event.target.blur();
    if (event.key === "Enter") go("where", event.target.value.trim());
  };
}

async function start() {
  $("discard").onclick = outbox.discardFirst;
  await outbox.emptied(); // what an earlier page left unsaved
  for (const { decision, tiles: shown } of await request("history").catch(() => [])) {
    const tiles = shown.map((tile) => merge(tile, 0));
    remember({ decision, tiles, holdOut: decision.hold_out, before: tiles.map(() => null), doubted: [] });
  }
  await refresh();
  listen();
  followAddress();
  if (!panel.names().length) panel.find();
}

start();
