// A grid of tiles that the arrow keys move through. The report, the contact sheet and the labelling page all use it.
// Users' text only ever goes into text nodes.
"use strict";
const $ = (id) => document.getElementById(id);
const DIGITS = "1234567890";
// A correction is a class name, or one of these.
const REJECTED = "";
const WITHDRAWN = null;

function element(tag, className, ...children) {
  const node = document.createElement(tag);
  node.className = className;
  node.append(...children.filter((child) => child !== null && child !== undefined));
  return node;
}

// The key of each of these classes. Classes that are all named by digits have their own.
const digitsFor = (names) => (names.every((name) => /^\d$/.test(name)) ? names : [...DIGITS].slice(0, names.length));

const captionLine = (className, left, right) =>
  element("span", className, element("span", "", left), element("span", "muted", right));

const tilePicture = (tile) =>
  tile.thumbnail ? Object.assign(new Image(), { src: tile.thumbnail, alt: "", draggable: false }) : tile.problem;

// A card is an object with a `tile`, to which the grid adds `button` and `index`. The page decides what goes in its
// caption (`paint`), and what a click on it does.
function createGrid(container, { paint, onClick }) {
  const grid = { cards: [], current: null };

  // The grid is one stop for the Tab key, which comes back to the same tile.
  grid.select = (card) => {
    (grid.current ?? grid.cards[0]).button.tabIndex = -1;
    card.button.tabIndex = 0;
    grid.current = card;
  };

  function makeButton(card) {
    const picture = element("div", "picture", tilePicture(card.tile));
    const button = element("button", "tile", picture, element("div", "caption"));
    Object.assign(button, { title: card.tile.path, tabIndex: grid.cards.length ? -1 : 0 });
    Object.assign(card, { button, index: grid.cards.length });
    button.dataset.id = card.tile.id;
    button.onclick = (event) => onClick(card, event);
    button.onfocus = () => grid.select(card);
    grid.cards.push(card);
    paint(card);
    return button;
  }

  grid.show = (strips) => {
    Object.assign(grid, { cards: [], current: null });
    container.replaceChildren(
      ...strips.map(({ title, cards }) =>
        element("div", "", title ? element("h3", "", title) : null, element("div", "strip", ...cards.map(makeButton))),
      ),
    );
  };

  // The nearest card in the next row up or down.
  function inNextRow(step) {
    const { current } = grid;
    const from = current.button.getBoundingClientRect();
    const distance = ({ button }) => {
      const to = button.getBoundingClientRect();
      const down = (to.top - from.top) * step;
      return down > 1 ? 1000 * down + Math.abs(to.left - from.left) : Infinity;
    };
    const nearby = grid.cards.slice(Math.max(0, current.index - 40), current.index + 40);
    return nearby.reduce((best, card) => (distance(card) < distance(best) ? card : best), current);
  }

  // For each arrow key, a function that passes the card in that direction, if there is one, to `moveTo`.
  grid.arrowKeys = (moveTo) => {
    const towards = (find) => () => {
      const card = grid.current ? find() : grid.cards[0];
      if (card) moveTo(card);
    };
    return {
      ArrowLeft: towards(() => grid.cards[grid.current.index - 1]),
      ArrowRight: towards(() => grid.cards[grid.current.index + 1]),
      ArrowUp: towards(() => inNextRow(-1)),
      ArrowDown: towards(() => inNextRow(1)),
    };
  };

  return grid;
}

// Runs the action that `keys` has for a key press, and leaves the browser's shortcuts alone, but for Ctrl-Z.
function pressKey(keys, event) {
  const key = event.key.length === 1 ? event.key.toLowerCase() : event.key;
  if (event.altKey || ((event.ctrlKey || event.metaKey) && key !== "z")) return;
  // On a French keyboard, the digits' keys give other characters.
  const action = keys[key] ?? keys[event.code.match(/^Digit(\d)$/)?.[1]];
  if (!action) return;
  event.preventDefault();
  // A key that is held down may move, but must not decide about one image after another.
  if (!event.repeat || key.startsWith("Arrow")) action();
}
