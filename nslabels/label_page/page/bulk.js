// A grid in which many images are selected and decided at once.
const percent = (share) => `${Math.round(100 * share)}%`;
const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

// A model's suggestion never replaces a label, unless the audit doubts that label.
const suggestionOf = ({ tile, guesses, isDoubted }) => (tile.label === null || isDoubted ? guesses[0] : undefined);

function createBulk(container, { onChange, onOpen, isUnsaved }) {
  const grid = createGrid(container, { paint, onClick });
  let anchor = null;

  function paint(card) {
    const { tile } = card;
    const suggestion = suggestionOf(card);
    const place = ["val", "test"].includes(tile.split) ? tile.split : "";
    const state = isUnsaved(tile) ? "not saved" : place;
    const look = JSON.stringify([tile.label, suggestion, state, card.isSelected]);
    if (look === card.look) return;
    card.look = look;
    const lines = [];
    if (tile.label === REJECTED) lines.push(captionLine("wrong", "rejected", state));
    else if (tile.label !== null) lines.push(captionLine(card.isDoubted ? "wrong" : "corrected", card.isDoubted ? tile.label : `✓ ${tile.label}`, state));
    if (suggestion) lines.push(captionLine("", `${suggestion[0]}?`, percent(suggestion[1])));
    card.button.lastChild.replaceChildren(...(lines.length ? lines : [captionLine("muted", "no label")]));
    card.button.setAttribute("aria-pressed", Boolean(card.isSelected));
  }

  function select(isSelected, cards = grid.cards) {
    for (const card of cards) card.isSelected = isSelected;
    onChange();
  }

  function onClick(card, event) {
    card.button.focus(); // Safari does not
    if (event.shiftKey && anchor) {
      const [first, last] = [anchor.index, card.index].sort((a, b) => a - b);
      select(anchor.isSelected, grid.cards.slice(first, last + 1));
    } else {
      anchor = card;
      select(!card.isSelected, [card]);
    }
    if (event.detail === 2 && !event.shiftKey) onOpen(card); // its two clicks have left the selection as it was
  }

  return {
    grid,
    select,
    selected: () => grid.cards.filter((card) => card.isSelected),
    repaint: () => grid.cards.forEach(paint),

    show(cards) {
      anchor = null;
      grid.show([{ cards }]);
      container.scrollTop = 0;
    },

    // Where some images have no label, only those are selected, so that earlier decisions are left alone.
    selectAll() {
      const open = grid.cards.filter(({ tile, isDoubted }) => tile.label === null || isDoubted);
      select(true, open.length ? open : grid.cards);
    },
  };
}
