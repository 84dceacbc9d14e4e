// The side panel: the classes with their keys and counts, the type-ahead, and the accuracy.
function createPanel({ onChoose, onAdd }) {
  const MAX_ROWS = 100;
  const MIN_FOR_ONE_FIGURE = 30; // held-out images: with fewer, the interval is the headline
  const input = $("find");
  const list = $("classes");
  const rows = new Map();
  const adding = element("button", "class new");
  let classes = new Map(); // by name, in the order in which they were first seen, so that each keeps its digit
  let guesses = new Map();
  let listed = [];
  let highlighted = 0;

  const plain = (text) => text.normalize("NFKD").replace(/\p{M}/gu, "").toLowerCase();
  const typed = () => input.value.normalize("NFC").replace(/\s+/g, " ").trim();
  const isNew = () => typed() && ![...classes.keys()].some((name) => name.toLowerCase() === typed().toLowerCase());

  function matches() {
    const wanted = plain(typed());
    const names = [...classes.keys()];
    if (!wanted) {
      const likely = names.length > DIGITS.length ? [...guesses.keys()].filter((name) => classes.has(name)) : [];
      return [...new Set([...likely, ...names])];
    }
    const rank = (name) => (name === typed() ? 0 : plain(name) === wanted ? 1 : plain(name).startsWith(wanted) ? 2 : 3);
    return names.filter((name) => plain(name).includes(wanted)).sort((a, b) => rank(a) - rank(b));
  }

  // Rows are kept and changed in place, so that a refresh between press and release loses no click.
  function rowOf(name, index) {
    if (!rows.has(name)) {
      const parts = [element("kbd", ""), element("span", "name", name), element("span", "share"), element("span", "count muted")];
      rows.set(name, Object.assign(element("button", "class", ...parts), { value: name, onclick: () => choose(name) }));
    }
    const row = rows.get(name);
    const [key, , share, count] = row.children;
    const { labeled, val } = classes.get(name);
    const probability = guesses.get(name) ?? 0;
    key.textContent = typed() ? "" : (digitsFor(listed)[index] ?? "");
    share.textContent = probability >= 0.05 ? percent(probability) : "";
    count.textContent = labeled.toLocaleString("en") + (val ? ` + ${val.toLocaleString("en")}` : "");
    count.classList.toggle("wrong", Boolean(val && !labeled));
    row.title = `${name}: ${counted(labeled, "label")} to learn from, and ${val} held out`;
    row.style.setProperty("--share", probability);
    return row;
  }

  function paint() {
    listed = matches().slice(0, MAX_ROWS);
    const nodes = listed.map(rowOf);
    if (isNew()) {
      adding.replaceChildren(element("kbd", "", "+"), element("span", "name", `New class “${typed()}”`));
      nodes.push(adding);
    }
    highlighted = Math.max(0, Math.min(highlighted, nodes.length - 1));
    nodes.forEach((node, index) => node.classList.toggle("highlighted", Boolean(typed()) && index === highlighted));
    if (nodes.length !== list.children.length || nodes.some((node, index) => node !== list.children[index])) {
      list.replaceChildren(...nodes);
    }
    $("first-steps").hidden = Boolean(nodes.length || classes.size);
    $("counts-title").hidden = !listed.length;
    input.placeholder = classes.size ? "Find or add a class" : "Type this image's class";
  }

  function leave() {
    input.value = "";
    input.blur();
    paint();
  }

  function choose(name, isNewClass = false) {
    leave();
    onChoose(name, isNewClass);
  }

  function move(step) {
    highlighted += step;
    paint();
    list.children[highlighted]?.scrollIntoView({ block: "nearest" });
  }

  adding.onclick = () => choose(typed(), true);
  input.oninput = () => ((highlighted = 0), paint());
  input.onkeydown = (event) => {
    if (event.isComposing) return;
    if (event.key === "Enter" && event.shiftKey && isNew()) {
      onAdd(typed());
      input.value = "";
      paint();
    } else if (event.key === "Enter" && typed()) list.children[highlighted].click();
    else if (event.key === "Escape") leave();
    else if (event.key === "ArrowDown" || event.key === "ArrowUp") move(event.key === "ArrowDown" ? 1 : -1);
    else return;
    event.preventDefault();
  };

  function paintScore({ accuracy, val_fraction, why_no_val, undecided }) {
    const total = (key) => [...classes.values()].reduce((sum, each) => sum + each[key], 0);
    $("counts-title").textContent = total("val") ? "labelled + held out" : "labelled";
    $("accuracy").textContent = !accuracy ? "" : accuracy.images < MIN_FOR_ONE_FIGURE ? `${Math.round(100 * accuracy.low)}–${percent(accuracy.high)}` : percent(accuracy.value);
    $("accuracy-of").textContent = accuracy ? "accuracy" : "No accuracy yet";
    $("interval").hidden = !accuracy;
    for (const end of ["low", "value", "high"]) $("interval").style.setProperty(`--${end}`, accuracy?.[end] ?? 0);
    $("accuracy-text").textContent = accuracy
      ? `Right on ${Math.round(accuracy.value * accuracy.images).toLocaleString("en")} of ${counted(accuracy.images, "held-out image")}.\n` +
        `The 95% interval is ${percent(accuracy.low)} to ${percent(accuracy.high)}.`
      : (why_no_val ?? `It is measured on random images that are held out${val_fraction ? "" : ", after the first labels"}.`);
    const figures = [[total("labeled"), "labelled"], [total("val"), "held out"], [undecided, "unlabelled"]];
    $("totals").replaceChildren(
      ...figures.map(([count, what]) => element("span", "muted", element("strong", "", count.toLocaleString("en")), what)),
    );
  }

  return {
    names: () => [...classes.keys()],
    nameOfDigit: (digit) => listed[digitsFor(listed).indexOf(digit)],
    find: () => input.focus(),
    add: (name) => classes.set(name, { labeled: 0, val: 0 }),

    showGuesses(pairs) {
      guesses = new Map(pairs);
      paint();
    },

    // Unless the state `isCurrent`, it may lack a class that was added a moment ago.
    update(state, isCurrent) {
      const stored = new Set(state.classes.map(({ name }) => name));
      if (isCurrent) classes = new Map([...classes].filter(([name]) => stored.has(name)));
      for (const each of state.classes) classes.set(each.name, each);
      paintScore(state);
    },
  };
}
