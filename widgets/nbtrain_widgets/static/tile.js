// One photo in the grid. A tile stays with its photo, and what is being typed is never overwritten.

const PAUSE_MS = 700;

function tile(file, kernel, open, redraw) {
  const picture = element("img", { alt: "" });
  const opener = Object.assign(button("", () => open(file)), { className: "picture", ariaLabel: `Open ${file}` });
  opener.title = "See it large, with its crop and its mask";
  opener.append(picture);
  const caption = element("textarea", { rows: 4, ariaLabel: `Caption of ${file}`, placeholder: "Caption" });
  const errors = element("div", { className: "error" });
  const warnings = element("div", { className: "warning" });
  const note = element("div", { className: "quiet" });
  let isRemoved = false;
  let isUnsent = false;
  let isTyping = false;
  let unanswered = 0;
  let timer;
  const remove = button("", () => kernel.do(isRemoved ? "restore" : "remove", { file }));

  async function save() {
    clearTimeout(timer);
    if (!isUnsent) return;
    isUnsent = false;
    unanswered++;
    await kernel.do("edit", { file, caption: caption.value });
    unanswered--;
    redraw();
  }
  caption.oninput = () => {
    isUnsent = true;
    isTyping = true;
    clearTimeout(timer);
    timer = setTimeout(save, PAUSE_MS);
  };
  caption.onblur = () => {
    isTyping = false;
    if (isUnsent) save();
    else setTimeout(redraw);
  };
  // Shift+Enter runs the next cell without leaving the box.
  caption.onkeydown = (event) => {
    if (event.key === "Enter") save();
  };

  const name = element("span", { className: "name", textContent: file, title: file });
  const head = element("div", { className: "head" }, name, remove);
  const node = element("div", { className: "tile" }, opener, head, caption, note, errors, warnings);

  function show(state, url) {
    isRemoved = state.removed;
    if (url && picture.getAttribute("src") !== url) picture.src = url;
    if (!url) picture.removeAttribute("src");
    const isSettled = !isTyping && !isUnsent && !unanswered;
    if (isSettled && caption.value !== state.caption) caption.value = state.caption;
    note.textContent = state.note;
    errors.textContent = state.errors.join("; ");
    warnings.textContent = state.warnings.join("; ");
    remove.textContent = isRemoved ? "Put back" : "Remove";
    remove.ariaLabel = `${remove.textContent} ${file}`;
    node.classList.toggle("faulty", state.errors.length > 0);
  }
  return { node, show, save };
}
