// The marks that a person makes on a page that has no server: kept in the browser, and saved as a table for `correct`.
"use strict";

function browserMarks(data) {
  const storageKey = `nslabels ${data.store}`;
  const classCells = new Map(data.classes.map(({ name, cell }) => [name, cell]));
  const listeners = [];
  const undone = [];
  // By content, so that copies share a mark. Every page of one store sees the same marks.
  let marks = new Map();
  let isKept = true;

  // A newer page that shows another correction than there was has seen the mark applied, or overruled.
  const isPending = ([content, mark]) =>
    mark.version >= data.version || (data.corrections[content] ?? null) === mark.correction;

  function load() {
    try {
      marks = new Map(JSON.parse(localStorage.getItem(storageKey) ?? "[]").filter(isPending));
    } catch {
      isKept = false; // as in a sandboxed frame
    }
  }

  function changed() {
    try {
      localStorage.setItem(storageKey, JSON.stringify([...marks]));
    } catch {
      isKept = false;
    }
    for (const listener of listeners) listener();
  }

  // Replaces some marks, undefined removing one, and returns those that there were.
  function replace(entries) {
    const before = entries.map(([content]) => [content, marks.get(content)]);
    for (const [content, mark] of entries) mark ? marks.set(content, mark) : marks.delete(content);
    changed();
    return before;
  }

  load();
  changed();
  addEventListener("storage", (event) => {
    if (event.key !== storageKey) return;
    load();
    for (const listener of listeners) listener();
  });
  // A page can't tell whether a download was accepted, so saving is no reason to let marks go.
  addEventListener("beforeunload", (event) => {
    if (marks.size && !isKept) event.preventDefault();
  });

  return {
    onChange: (listener) => listeners.push(listener),
    get: (tile) => marks.get(tile.content),
    all: () => [...marks.values()],
    isKept: () => isKept,

    // `says` undefined takes the mark off, as does saying what the store already has.
    set(tile, says) {
      const stored = tile.correction ?? (["labeled", "val", "test"].includes(tile.split) ? tile.true_label : null);
      const isNews = says !== undefined && says !== stored && !(says === WITHDRAWN && tile.correction === null);
      if (isNews ? says === marks.get(tile.content)?.says : !marks.has(tile.content)) return;
      const cells = [tile.cell, says ? classCells.get(says) : "", says ? "" : String(says === REJECTED)];
      const mark = { says, cells, correction: tile.correction, version: data.version, saved: false };
      undone.push(replace([[tile.content, isNews ? mark : undefined]]));
    },

    // Returns the content whose mark went back, if there was one.
    undo() {
      const entries = undone.pop();
      if (entries) replace(entries);
      return entries?.[0][0];
    },

    discard: () => undone.push(replace([...marks.keys()].map((content) => [content, undefined]))),

    save() {
      const quoted = (text) => (text ? `"${text.replaceAll('"', '""')}"` : "");
      const rows = [...marks.values()].map(({ cells }) => `${cells.map(quoted).join(",")}\n`);
      const href = URL.createObjectURL(new Blob(["\ufeffpath,label,reject\n", ...rows], { type: "text/csv" }));
      Object.assign(document.createElement("a"), { href, download: "corrections.csv" }).click();
      replace([...marks].map(([content, mark]) => [content, { ...mark, saved: true }]));
    },
  };
}
