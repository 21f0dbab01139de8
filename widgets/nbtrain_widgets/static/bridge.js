// The browser's half of bridge.py: requests go into hidden text boxes, and values come back in hidden HTML.
// bridge.py defines LARGEST_MESSAGE, in bytes.

const PATIENCE_MS = 3000;

function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function line(...children) {
  return element("div", { className: "line" }, ...children);
}

// A button that is busy until its action has ended. The second half of a double click does nothing.
function button(text, action) {
  const made = element("button", { type: "button", textContent: text });
  made.onclick = async (event) => {
    if (event.detail > 1 || made.hasAttribute("aria-busy")) return;
    made.setAttribute("aria-busy", "true");
    try {
      await action();
    } finally {
      made.removeAttribute("aria-busy");
    }
  };
  return made;
}

class Kernel {
  constructor(box) {
    this.box = box;
    this.wires = box.lastElementChild; // the box is emptied when its view closes
    this.view = Math.random().toString(36).slice(2); // a widget can be shown twice
    this.waiting = [];
    this.count = 0;
    this.lastSent = 0;
    this.messages = 0;
    this.texts = {};
    this.values = {};
    this.listeners = [];
    // Says why nothing happens, or what went wrong. The view gives it a place.
    this.note = element("div", { className: "warning", role: "status" });
    this.readChannels();
    new MutationObserver(() => this.readChannels()).observe(this.wires, { childList: true, subtree: true });
  }

  onChange(listener) {
    this.listeners.push(listener);
  }

  // Resolves once the kernel has done it. A slow request shows its own progress.
  ask(kind, content = {}, { isSlow = false } = {}) {
    return new Promise((resolve, reject) => {
      const request = { number: this.count + 1, kind, content };
      const size = new Blob([JSON.stringify(JSON.stringify(request))]).size;
      if (size > LARGEST_MESSAGE) {
        reject(new Error("That is too much to send at once, so nothing was changed. Try it in smaller parts."));
        return;
      }
      this.count++;
      this.waiting.push({ request, size, resolve, reject, isSlow });
      this.send();
      if (this.waiting.filter((one) => !one.isSlow).length === 1) this.watch();
    });
  }

  // Like ask, but an error is shown, and not raised.
  async do(kind, content, options) {
    try {
      await this.ask(kind, content, options);
    } catch (error) {
      this.note.textContent = error.message;
    }
  }

  send() {
    const requests = [];
    let room = LARGEST_MESSAGE;
    for (const { request, size } of this.waiting) {
      room -= size;
      if (room < 0) break;
      requests.push(request);
    }
    if (!requests.length || requests.at(-1).number <= this.lastSent) return;
    this.lastSent = requests.at(-1).number;
    const inboxes = this.wires.querySelectorAll("textarea");
    const inbox = inboxes[this.messages++ % inboxes.length];
    inbox.value = JSON.stringify({ view: this.view, requests });
    inbox.dispatchEvent(new Event("input", { bubbles: true }));
  }

  readChannels() {
    const changed = [];
    for (const { dataset } of this.wires.querySelectorAll("[data-channel]")) {
      if (this.texts[dataset.channel] === dataset.json) continue;
      this.texts[dataset.channel] = dataset.json;
      this.values[dataset.channel] = JSON.parse(dataset.json);
      changed.push(dataset.channel);
    }
    if (changed.some((name) => name !== "replies")) this.listeners.forEach((listener) => listener());
    if (changed.includes("replies")) this.settle();
  }

  settle() {
    const replies = this.values.replies;
    const done = replies?.done[this.view] ?? 0;
    const answered = this.waiting.filter(({ request }) => request.number <= done);
    if (!answered.length) return;
    this.waiting = this.waiting.slice(answered.length);
    this.watch();
    for (const { request, resolve, reject } of answered) {
      const error = replies.errors[`${this.view}-${request.number}`];
      if (error) reject(new Error(error));
      else resolve();
    }
    this.send();
  }

  watch() {
    clearTimeout(this.timer);
    this.note.textContent = "";
    if (this.waiting.every((one) => one.isSlow)) return;
    this.timer = setTimeout(() => {
      this.note.textContent =
        "Waiting for the kernel. What you do here is done once the running cell or task ends." +
        " If the kernel was restarted, nothing arrives: run this cell again.";
    }, PATIENCE_MS);
  }
}

// Start the view once the hidden widgets are on the page, however late that is.
function boot(starter, wires, start, pause = 20) {
  const box = starter.closest(".nbtrain-bridge");
  if (!box?.isConnected || box.lastElementChild.querySelectorAll("textarea, [data-channel]").length < wires) {
    setTimeout(() => boot(starter, wires, start, Math.min(1.2 * pause, 500)), pause);
    return;
  }
  const root = starter.parentElement;
  root.replaceChildren();
  root.dataset.lmSuppressShortcuts = "true"; // or a key on a button would delete the notebook's cell
  // The notebook takes Enter for itself. It may keep the ones that run a cell.
  root.addEventListener("keydown", (event) => {
    if (event.key === "Enter" && !event.shiftKey && !event.ctrlKey && !event.metaKey) event.stopPropagation();
  });
  start(root, new Kernel(box));
}
