// A page of photos. Each tile stays with its photo, and what is being typed is never overwritten.

const PAUSE_MS = 700;

// The second half of a double click would do it twice, or to the photo that has moved up.
const once = (action) => (event) => {
  if (event.detail < 2) action();
};

function tile(file, kernel, redraw) {
  const picture = element("img", { alt: "" });
  const caption = element("textarea", { rows: 4, ariaLabel: `Caption of ${file}`, placeholder: "Caption" });
  const errors = element("div", { className: "error" });
  const warnings = element("div", { className: "warning" });
  const note = element("div", { className: "quiet" });
  let removed = false;
  let unsent = false;
  let typing = false;
  let unanswered = 0;
  let timer;
  const remove = button("", once(() => kernel.ask(removed ? "restore" : "remove", { file })));

  async function save() {
    clearTimeout(timer);
    if (!unsent) return;
    unsent = false;
    unanswered++;
    await kernel.ask("edit", { file, caption: caption.value }).finally(() => unanswered--);
    redraw();
  }
  caption.oninput = () => {
    unsent = typing = true;
    clearTimeout(timer);
    timer = setTimeout(save, PAUSE_MS);
  };
  caption.onblur = () => {
    typing = false;
    if (unsent) save();
    else setTimeout(redraw);
  };
  // Shift+Enter runs the next cell without leaving the box.
  caption.onkeydown = (event) => {
    if (event.key === "Enter") save();
  };

  const name = element("span", { className: "name", textContent: file, title: file });
  const head = element("div", { className: "head" }, name, remove);
  const node = element("div", { className: "tile" }, picture, head, caption, note, errors, warnings);
  function show(state, url) {
    removed = state.removed;
    if (url && picture.getAttribute("src") !== url) picture.src = url;
    if (!url) picture.removeAttribute("src");
    if (!typing && !unsent && !unanswered && caption.value !== state.caption) caption.value = state.caption;
    note.textContent = state.note;
    errors.textContent = state.errors.join("; ");
    warnings.textContent = state.warnings.join("; ");
    remove.textContent = removed ? "Put back" : "Remove";
    remove.ariaLabel = `${remove.textContent} ${file}`;
    node.classList.toggle("faulty", state.errors.length > 0);
  }
  return { node, show, save };
}

function render({ model, el }) {
  const late = element("div", { className: "warning", role: "status", hidden: true });
  late.textContent =
    "Waiting for the kernel. What you change here is saved once the running cell ends." +
    " If the kernel was restarted, nothing arrives: run this cell again.";
  const kernel = connect(model, (isLate) => (late.hidden = !isLate));
  const { zone, folder } = uploader(kernel);
  const box = (text, type = "text") => element("input", { type, placeholder: text, ariaLabel: text });
  const [search, old, replacement] = [box("Search", "search"), box("Find in captions"), box("Replace with")];
  const options = Object.entries(model.get("filters")).map(([value, text]) => element("option", { value, text }));
  const filter = element("select", { ariaLabel: "Show" }, ...options);
  const replace = button("Replace all", once(() => kernel.ask("replace", { old: old.value, new: replacement.value })));
  const message = element("span", { role: "status" });
  const undo = button("Undo", once(() => kernel.ask("undo")));
  const heading = element("div", { className: "heading" });
  const others = element("div", { className: "warning" });
  const grid = element("div", { className: "grid" });
  const nothing = element("div", { className: "quiet", textContent: "No photo matches." });
  const number = element("input", { type: "number", min: 1, ariaLabel: "Page" });
  const last = element("span");
  const tiles = new Map();
  let turning = 0;
  let timer;

  async function turn(to) {
    number.value = Math.min(Math.max(1, Math.round(to) || 1), model.get("page").last);
    turning++;
    await kernel.ask("show", { number: number.valueAsNumber }).finally(() => turning--);
    redraw();
  }
  const previous = button("Previous", () => turn(number.valueAsNumber - 1));
  const next = button("Next", () => turn(number.valueAsNumber + 1));
  number.onchange = () => turn(number.valueAsNumber);
  filter.onchange = () => kernel.ask("show", { filter: filter.value });
  search.oninput = () => {
    clearTimeout(timer);
    timer = setTimeout(() => kernel.ask("show", { search: search.value }), PAUSE_MS / 2);
  };
  const line = (...children) => element("div", { className: "line" }, ...children);
  const tools = line(search, filter, element("span", { className: "gap" }), line(old, replacement, replace));
  const pager = line(previous, "Page", number, last, next);
  const said = line(message, undo);
  const offers = new Map(["caption", "mask", "crop"].map((action) => [action, button("", once(() => offer(action)))]));

  async function offer(action) {
    offers.forEach((one) => (one.disabled = true));
    await kernel.ask(action, {}, { isSlow: true }).finally(() => offers.forEach((one) => (one.disabled = false)));
  }

  function redraw() {
    const page = model.get("page");
    const keys = page.tiles.map((state) => state.key);
    for (const [key, gone] of tiles) {
      if (keys.includes(key)) continue;
      gone.save();
      gone.node.remove();
      tiles.delete(key);
    }
    page.tiles.forEach((state, index) => {
      if (!tiles.has(state.key)) tiles.set(state.key, tile(state.file, kernel, redraw));
      const { node, show } = tiles.get(state.key);
      show(state, model.get("pictures")[state.key]);
      if (grid.children[index] !== node) grid.insertBefore(node, grid.children[index] ?? null);
    });
    folder.textContent = page.folder;
    heading.textContent = page.heading;
    others.textContent = page.others.join("\n");
    Object.assign(message, { textContent: page.message, className: page.is_error ? "error" : "done" });
    last.textContent = `of ${page.last}`;
    if (!turning && !number.matches(":focus")) number.value = page.number;
    offers.forEach((one, action) => Object.assign(one, { textContent: page.offers[action], hidden: !page.offers[action] }));
    undo.hidden = !page.can_undo;
    tools.hidden = !page.heading;
    nothing.hidden = !page.heading || keys.length > 0;
    pager.hidden = page.last < 2;
  }

  function reveal() {
    // After the notebook's own scroll, to the cell that ended Run All.
    setTimeout(() => (el.closest(".nbtrain-form") ?? el).scrollIntoView({ block: "start" }), 700);
  }
  const look = () => el.isConnected && kernel.tell("look"); // files may have changed in another window

  search.value = model.get("page").search;
  filter.value = model.get("page").filter;
  el.classList.add("nbtrain-photos");
  el.dataset.lmSuppressShortcuts = "true"; // or a key on a button would delete the notebook's cell
  el.append(zone, late, heading, others, line(...offers.values()), tools, said, grid, nothing, pager);
  model.on("change:page", redraw);
  model.on("change:pictures", redraw);
  model.on("change:calls", reveal);
  window.addEventListener("focus", look);
  redraw();
  if (model.get("calls")) reveal();
  kernel.tell("hello");
  return () => window.removeEventListener("focus", look);
}

export default { render };
