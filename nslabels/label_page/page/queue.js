// The order of the images: those that the head most wants labelled, and among them the random ones to hold out.
// An item is a `tile`, whether it is to be held out, and the `guesses` that it was shown with.
function createQueue() {
  const skipped = new Set();
  let picked = [];
  let random = [];
  let returned = []; // items that were on show when another took their place
  let fraction = 0;
  let owed = 0; // random images that are due
  const queue = { current: null };

  const isOpen = (tile) => tile.label === null && !skipped.has(tile.id) && tile.content !== queue.current?.tile.content;
  const isRandomDue = () => owed + fraction > 0.999 || !picked.some(isOpen);

  function takeNext() {
    returned = returned.filter(({ tile }) => isOpen(tile));
    if (returned.length) return returned.pop();
    const drawn = isRandomDue() && random.find(isOpen);
    const tile = drawn || picked.find(isOpen);
    if (!tile) return null;
    owed = Math.min(Math.max(owed + fraction - (drawn ? 1 : 0), 0), 1);
    return { tile, holdOut: Boolean(drawn), guesses: drawn ? [] : tile.guesses };
  }

  return Object.assign(queue, {
    advance: () => (queue.current = takeNext()),

    // The tiles to load ahead. The first is next unless a random one is due.
    upcoming: () =>
      [...returned.slice(-1).map(({ tile }) => tile), ...picked.filter(isOpen).slice(0, 3), ...random.filter(isOpen).slice(0, 1)],

    // The image that is loaded to be next keeps its turn, so that a refit never makes a person wait.
    update(state) {
      const next = picked.find(isOpen);
      const isStillFree = next && !state.held_out.includes(next);
      picked = isStillFree ? [next, ...state.queue.filter((tile) => tile !== next)] : state.queue;
      random = state.held_out;
      fraction = state.val_fraction;
      queue.current ??= takeNext();
    },

    showNow(tile, holdOut) {
      if (queue.current && queue.current.tile !== tile) returned.push(queue.current);
      queue.current = { tile, holdOut, guesses: holdOut ? [] : tile.guesses };
    },

    setSkipped(tile, isSkipped) {
      skipped[isSkipped ? "add" : "delete"](tile.id);
      return request("skip", { [isSkipped ? "add" : "remove"]: [tile.id] }).catch(() => {}); // the next poll reports it
    },

    forgetSkipped() {
      skipped.clear();
      return request("skip", { reset: true }).catch(() => {});
    },
  });
}
