// Sends files end to end, in pieces that the kernel acknowledges.

const PIECE_BYTES = 0.6 * LARGEST_MESSAGE; // base64 makes it a third larger
const SYSTEM_FILE = /^\.(_|DS_Store$|git|ipynb_checkpoints$|thumbnails$|cache$)/;

function asBase64(blob) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result.slice(reader.result.lastIndexOf(",") + 1));
    reader.onerror = () => reject(new Error("A file could not be read, so nothing was added. Choose it again."));
    reader.readAsDataURL(blob);
  });
}

// Return [name, file] for each file in something that was dropped.
async function filesIn(entry) {
  if (SYSTEM_FILE.test(entry.name)) return [];
  // Of what is hidden only the name is sent, so that the kernel can say that it was left out.
  if (entry.name.startsWith(".")) return [[`.${entry.fullPath}`, new Blob()]];
  if (entry.isFile) return [[entry.fullPath.slice(1), await new Promise((...done) => entry.file(...done))]];
  const reader = entry.createReader();
  const found = [];
  for (;;) {
    const entries = await new Promise((...done) => reader.readEntries(...done));
    if (!entries.length) return found;
    for (const inner of entries) found.push(...(await filesIn(inner)));
  }
}

// Return a drop zone with a button. `hint` stands beside the button, and `below` under it.
function uploader(kernel, { label, hint, multiple, below = "" }) {
  const input = element("input", { type: "file", multiple, hidden: true });
  const progress = element("progress", { ariaLabel: "Upload" });
  const count = element("span");
  const problem = element("div", { className: "error", role: "alert" });
  let cancel = () => {};
  let queue = Promise.resolve();
  const running = line(progress, count, button("Cancel", () => cancel()));
  running.hidden = true;

  async function send(files) {
    const batch = Math.random().toString(36).slice(2);
    const bytes = new Blob(files.map(([, file]) => file));
    const cancelled = new Promise((_, reject) => {
      cancel = () => reject(new Error("The upload was cancelled, and nothing was added."));
    });
    const ask = (kind, content) => Promise.race([kernel.ask(kind, { batch, ...content }), cancelled]);
    const show = (sent) => {
      Object.assign(progress, { max: bytes.size || 1, value: sent });
      count.textContent = `${(sent / 1e6).toFixed(1)} of ${(bytes.size / 1e6).toFixed(1)} MB`;
    };
    show(0);
    running.hidden = false;
    problem.textContent = "";
    try {
      await ask("begin", { files: files.map(([name, file]) => [name, file.size]) });
      for (let offset = 0; offset < bytes.size; offset += PIECE_BYTES) {
        const piece = bytes.slice(offset, offset + PIECE_BYTES);
        await ask("piece", { offset, data: await asBase64(piece) });
        show(offset + piece.size);
      }
      cancel = () => {};
      count.textContent = "Storing...";
      await kernel.ask("end", { batch }, { isSlow: true });
    } catch (error) {
      problem.textContent = error.message;
      kernel.do("cancel", { batch });
    } finally {
      running.hidden = true;
    }
  }

  function upload(files) {
    if (files.length) queue = queue.then(() => send(files));
  }

  const named = (files) => [...files].map((file) => [file.name, file]);
  input.onchange = () => {
    upload(named(input.files));
    input.value = "";
  };
  const choose = Object.assign(button(label, () => input.click()), { className: "primary" });
  const zone = element("div", { className: "zone" }, line(choose, hint), below, running, problem, input);
  zone.ondragover = (event) => {
    event.preventDefault();
    event.stopPropagation();
    zone.classList.add("over");
  };
  zone.ondragleave = () => zone.classList.remove("over");
  zone.ondrop = async (event) => {
    event.preventDefault();
    event.stopPropagation();
    zone.classList.remove("over");
    const entries = [...event.dataTransfer.items].map((item) => item.webkitGetAsEntry?.()).filter(Boolean);
    const files = named(event.dataTransfer.files);
    try {
      upload(entries.length ? (await Promise.all(entries.map(filesIn))).flat() : files);
    } catch {
      problem.textContent = `What was dropped could not be read. Use the ${label} button.`;
    }
  };
  return zone;
}
