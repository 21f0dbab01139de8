// The form's photos, a page at a time.

function textBox(label, type = "text") {
  return element("input", { type, placeholder: label, ariaLabel: label });
}

function onEnter(box, action) {
  box.addEventListener("keydown", (event) => event.key === "Enter" && action());
}

function searchTools(kernel) {
  const search = textBox("Search", "search");
  const old = textBox("Find in captions");
  const replacement = textBox("Replace with");
  const page = kernel.values.page;
  const options = Object.entries(page.filters).map(([value, text]) => element("option", { value, text }));
  const filter = element("select", { ariaLabel: "Show" }, ...options);
  const matches = element("span", { className: "quiet", role: "status" });
  let timer;
  let shownFilter = page.filter;

  function narrow() {
    clearTimeout(timer);
    timer = null;
    return kernel.do("show", { search: search.value, filter: filter.value });
  }
  const replace = button("Replace all", () => {
    if (timer) narrow(); // it keeps to the search as that is typed
    return kernel.do("replace", { old: old.value, new: replacement.value });
  });
  search.value = page.search;
  filter.value = page.filter;
  search.oninput = () => {
    clearTimeout(timer);
    timer = setTimeout(narrow, PAUSE_MS / 2);
  };
  filter.onchange = narrow;
  onEnter(search, narrow);
  onEnter(replacement, () => replace.click());
  const node = line(search, filter, matches, element("span", { className: "gap" }), line(old, replacement, replace));

  function show(page) {
    // The audit chooses a filter by itself, and clears the search.
    if (page.filter !== shownFilter && page.filter !== filter.value) {
      filter.value = page.filter;
      search.value = page.search;
    }
    shownFilter = page.filter;
    matches.textContent = page.matches;
    node.hidden = !page.heading;
  }
  return { node, show };
}

function pager(kernel) {
  const number = element("input", { type: "number", min: 1, ariaLabel: "Page" });
  const last = element("span");
  let turning = 0;

  async function turn(to) {
    number.value = Math.min(Math.max(1, Math.round(to) || 1), kernel.values.page.last);
    turning++;
    await kernel.do("show", { number: number.valueAsNumber });
    turning--;
    show(kernel.values.page);
  }
  // Quick clicks each turn a page.
  const step = (text, by) =>
    element("button", { type: "button", textContent: text, onclick: () => turn(number.valueAsNumber + by) });
  number.onchange = () => turn(number.valueAsNumber);
  onEnter(number, () => turn(number.valueAsNumber));
  const node = line(step("Previous", -1), "Page", number, last, step("Next", 1));

  function show(page) {
    last.textContent = `of ${page.last}`;
    if (!turning && !number.matches(":focus")) number.value = page.number;
    node.hidden = page.last < 2;
    node.toggleAttribute("aria-busy", turning > 0);
  }
  return { node, show };
}

function tileGrid(kernel, open) {
  const node = element("div", { className: "grid" });
  const tiles = new Map();

  function show(page) {
    const keys = page.tiles.map((state) => state.key);
    for (const [key, gone] of tiles) {
      if (keys.includes(key)) continue;
      tiles.delete(key);
      gone.save();
      gone.node.remove();
    }
    page.tiles.forEach((state, index) => {
      if (!tiles.has(state.key)) tiles.set(state.key, tile(state.file, kernel, open, () => show(kernel.values.page)));
      const one = tiles.get(state.key);
      one.show(state, kernel.values.pictures[state.key]);
      if (node.children[index] !== one.node) node.insertBefore(one.node, node.children[index] ?? null);
    });
  }
  return { node, show };
}

function start(root, kernel) {
  const folder = element("code");
  const below = element("div", { className: "quiet" }, "Files can also go straight into ", folder);
  const hint = "or drop photos, captions, folders or zips here";
  const zone = uploader(kernel, { label: "Upload", hint, multiple: true, below });
  const heading = element("div", { className: "heading" });
  const others = element("div", { className: "warning" });
  const message = element("span", { role: "status" });
  const undo = button("Undo", () => kernel.do("undo"));
  const nothing = element("div", { className: "quiet", textContent: "No photo matches." });
  const offers = new Map();
  for (const action of ["audit", "caption", "mask", "crop"]) {
    offers.set(action, button("", () => kernel.do(action, {}, { isSlow: true })));
  }
  const large = closeUp(kernel);
  const tools = searchTools(kernel);
  const grid = tileGrid(kernel, large.open);
  const pages = pager(kernel);
  let calls = 0;
  let isFilling = false;

  // The kernel reads photos a few at a time, so that it can answer other requests in between.
  async function fill() {
    if (isFilling) return;
    isFilling = true;
    try {
      while (kernel.values.page.pending) await kernel.ask("fill", {}, { isSlow: true });
    } catch (error) {
      kernel.note.textContent = error.message;
    }
    isFilling = false;
  }

  function redraw() {
    const page = kernel.values.page;
    for (const part of [tools, grid, pages]) part.show(page);
    folder.textContent = page.folder;
    heading.textContent = page.heading;
    others.textContent = page.others.join("\n");
    message.textContent = page.message;
    message.className = page.is_error ? "error" : "done";
    for (const [action, offer] of offers) {
      offer.textContent = page.offers[action] ?? "";
      offer.hidden = !page.offers[action];
    }
    undo.hidden = !page.can_undo;
    nothing.hidden = !page.heading || page.tiles.length > 0;
    if (page.calls > calls) {
      // After the notebook's own scroll, to the cell that ended Run All.
      setTimeout(() => root.closest(".nbtrain-form").scrollIntoView({ block: "start" }), 700);
    }
    calls = page.calls;
    fill();
  }

  root.className = "nbtrain-view nbtrain-photos";
  root.append(zone, kernel.note, heading, others, line(...offers.values()), tools.node, line(message, undo));
  root.append(large.node, grid.node, nothing, pages.node);
  kernel.onChange(redraw);
  // Files may have changed in another window.
  window.addEventListener("focus", () => root.isConnected && kernel.do("look", {}, { isSlow: true }));
  redraw();
}
