// The gallery of a page in one file: captions, the enlarged view and the keys. Its markup is in gallery.html.
"use strict";

// `classes` is a list of names, and `marks` is as in marks.js. Returns a function that shows some strips.
function createGallery(tiles, classes, marks) {
  const known = new Set(classes);
  const grid = createGrid($("gallery"), { paint, onClick: enlarge });
  const dialog = $("detail");
  const picker = $("detail-label");
  let isArmed = false;

  // A pool folder's name is a true label only if it is a class.
  const truth = (tile) => (known.has(tile.true_label) ? tile.true_label : null);
  // What the digit keys stand for: every class if there are few, and else the model's guesses.
  const choices = (tile) =>
    classes.length <= DIGITS.length ? classes : tile.guesses.map(([name]) => name).filter((name) => known.has(name));

  // The best word on an image's class: a mark's, a correction's, its given label's, or else the model's.
  function bestLabel({ tile, label }) {
    const given = tile.split === "unlabeled" ? null : truth(tile);
    return marks.get(tile)?.says || tile.correction || given || label || truth(tile);
  }

  function describe(says) {
    return says === WITHDRAWN ? "correction withdrawn" : says === REJECTED ? "rejected" : `→ ${says}`;
  }

  function history({ tile, label }) {
    const others = new Set(tile.history.map((stint) => stint[2]).filter((name) => name !== label));
    const flips = tile.history.length - 1;
    const word = tile.history.at(-1)?.[2] === label ? "was" : "also";
    if (others.size) return captionLine("muted", `${word} ${[...others].join(", ")}`, flips > 1 ? `${flips} flips` : "");
    return captionLine("muted", tile.history.length ? "never flipped" : tile.split);
  }

  function caption(card) {
    const { tile, label, conf, badge } = card;
    const mark = marks.get(tile);
    const lines = [];
    if (tile.correction !== null) {
      lines.push(captionLine("corrected", tile.correction || "rejected", "corrected"));
      if (label) lines.push(captionLine("muted", `model: ${label}`, conf.toFixed(2)));
    } else {
      lines.push(captionLine("", label ?? tile.true_label, conf?.toFixed(2)));
      lines.push(label && truth(tile) && truth(tile) !== label ? captionLine("wrong", `✗ truly ${truth(tile)}`) : history(card));
    }
    if (badge) lines.push(captionLine("muted", badge));
    if (mark) lines.push(captionLine("mark", describe(mark.says), mark.saved ? "saved" : ""));
    return lines;
  }

  function paint(card) {
    card.mark = marks.get(card.tile);
    card.button.classList.toggle("marked", Boolean(card.mark));
    card.button.classList.toggle("saved", Boolean(card.mark?.saved));
    card.button.lastChild.replaceChildren(...caption(card));
  }

  function moveTo(card) {
    if (!card) return;
    if (dialog.open) enlarge(card);
    else card.button.focus();
  }

  function enlarge(card) {
    grid.select(card);
    const { tile } = card;
    const facts = [
      ["Image", `${tile.id}, in ${tile.split === "unlabeled" ? "the pool" : tile.split}`],
      [truth(tile) ? "Given label" : "Folder", tile.true_label],
      ["Corrected", tile.correction === REJECTED ? "rejected" : tile.correction],
      ...tile.history.map(([first, last, label, conf]) => [
        first === last ? `Iteration ${first}` : `Iterations ${first}–${last}`,
        `${label} (${conf.toFixed(2)})`,
      ]),
    ].filter(([, value]) => value);
    $("detail-facts").replaceChildren(...facts.flatMap(([name, value]) => [element("dt", "", name), element("dd", "", value)]));
    $("detail-picture").replaceChildren(tilePicture(tile));
    $("detail-path").textContent = tile.path;
    Object.assign($("detail-original"), { href: tile.url ?? "", hidden: !tile.url });
    $("detail-place").textContent = `${card.index + 1} of ${grid.cards.length}`;
    const probabilities = new Map(tile.guesses);
    $("detail-choices").replaceChildren(
      ...choices(tile).map((name, index) => {
        const probability = element("span", "muted", probabilities.get(name)?.toFixed(2));
        const button = element("button", "", element("kbd", "", digitsFor(choices(tile))[index]), element("span", "", name), probability);
        return Object.assign(button, { value: name, onclick: () => decide(name) });
      }),
    );
    if (!picker.length) for (const name of classes) picker.add(new Option(name, name));
    paintDialog();
    if (!dialog.open) {
      isArmed = false;
      dialog.showModal();
    }
    dialog.focus();
  }

  function paintDialog() {
    const mark = marks.get(grid.current.tile);
    const label = bestLabel(grid.current);
    picker.selectedIndex = classes.indexOf(label);
    for (const button of $("detail-choices").children) button.classList.toggle("chosen", button.value === label);
    $("detail-mark").textContent = mark ? `Marked: ${describe(mark.says)}` : "";
    $("detail-clear").hidden = !mark;
    $("detail-withdraw").hidden = grid.current.tile.correction === null;
  }

  function decide(says) {
    marks.set(grid.current.tile, says);
    moveTo(grid.cards[grid.current.index + 1]);
  }

  function close() {
    const { button } = grid.current; // closing gives the focus back to the tile that was opened first
    dialog.close();
    button.focus();
  }

  function decideAndClose(says) {
    marks.set(grid.current.tile, says);
    close();
  }

  function undo() {
    const content = marks.undo();
    moveTo(grid.cards.find(({ tile }) => tile.content === content));
  }

  const keys = {
    ...grid.arrowKeys(moveTo),
    y: () => known.has(bestLabel(grid.current)) && decide(bestLabel(grid.current)),
    x: () => decide(REJECTED),
    w: () => decide(WITHDRAWN),
    z: undo,
    Backspace: () => marks.set(grid.current.tile, undefined),
    "/": () => (enlarge(grid.current), picker.focus()),
  };
  for (const digit of DIGITS) {
    keys[digit] = () => {
      const names = choices(grid.current.tile);
      const name = names[digitsFor(names).indexOf(digit)];
      if (name !== undefined) decide(name);
    };
  }

  // In the list of classes, letters find a name, and Enter takes it.
  const pickerKeys = { Enter: () => picker.value && decide(picker.value) };
  $("gallery").onkeydown = dialog.onkeydown = (event) => pressKey(event.target === picker ? pickerKeys : keys, event);
  picker.onchange = () => marks.set(grid.current.tile, picker.value);
  $("detail-set").onclick = () => (picker.value ? decideAndClose(picker.value) : picker.focus());
  $("detail-reject").onclick = () => decideAndClose(REJECTED);
  $("detail-withdraw").onclick = () => decideAndClose(WITHDRAWN);
  $("detail-clear").onclick = () => decideAndClose(undefined);
  $("detail-previous").onclick = keys.ArrowLeft;
  $("detail-next").onclick = keys.ArrowRight;
  $("detail-close").onclick = close;
  dialog.oncancel = (event) => (event.preventDefault(), close());

  // The second click of a double click on a tile lands in the dialog, and must do nothing there.
  for (const type of ["mousedown", "click"]) {
    const guard = (event) => {
      isArmed ||= event.detail <= 1;
      if (isArmed) return;
      event.preventDefault();
      event.stopPropagation();
    };
    dialog.addEventListener(type, guard, true);
  }

  marks.onChange(() => {
    for (const card of grid.cards) if (card.mark !== marks.get(card.tile)) paint(card);
    if (dialog.open) paintDialog();
  });

  $("keys-classes").replaceChildren(
    ...(classes.length <= DIGITS.length
      ? classes.map((name, index) => element("span", "", element("kbd", "", digitsFor(classes)[index]), ` ${name}`))
      : [element("span", "", element("kbd", "", "1"), "–", element("kbd", "", "9"), " the model's guesses")]),
  );

  return function show(strips) {
    if (dialog.open) dialog.close();
    const makeCard = (tile, badge, [label, conf] = [tile.label, tile.conf]) => ({ tile, label, conf, badge });
    grid.show(
      strips.map(({ title, ids, badges, predictions }) => ({
        title,
        cards: ids.map((id, index) => makeCard(tiles[id], badges?.[index], predictions?.[index])),
      })),
    );
  };
}
