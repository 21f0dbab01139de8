// Sends files in small pieces, each acknowledged. Jupyter drops a message of 10 MB, and Colab one of 1 MB.

const PIECE_BYTES = 384 * 1024;
const PIECES_IN_FLIGHT = 4;
const SYSTEM_FILE = /^\.(_|DS_Store$|git|ipynb_checkpoints$|thumbnails$|cache$)/;

function asBase64(blob) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result.slice(reader.result.lastIndexOf(",") + 1));
    reader.onerror = () => reject(new Error("A file could not be read, so nothing was added. Choose it again."));
    reader.readAsDataURL(blob);
  });
}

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

function uploader(kernel) {
  const input = element("input", { type: "file", multiple: true, hidden: true });
  const folder = element("code");
  const progress = element("progress", { ariaLabel: "Upload" });
  const count = element("span");
  const problem = element("div", { className: "error", role: "alert" });
  let cancel = () => {};
  let queue = Promise.resolve();
  const running = element("div", { className: "line", hidden: true }, progress, count, button("Cancel", () => cancel()));

  async function send(files) {
    const batch = Math.random().toString(36).slice(2);
    const total = files.reduce((sum, [, file]) => sum + file.size, 0);
    const cancelled = new Promise((_, reject) => {
      cancel = () => reject(new Error("The upload was cancelled, and nothing was added."));
    });
    const ask = (kind, content) => Promise.race([kernel.ask(kind, { batch, ...content }), cancelled]);
    const advance = (bytes) => {
      progress.value += bytes;
      count.textContent = `${(progress.value / 1e6).toFixed(1)} of ${(total / 1e6).toFixed(1)} MB`;
    };
    Object.assign(progress, { max: total || 1, value: 0 });
    advance(0);
    running.hidden = false;
    problem.textContent = "";
    try {
      await ask("begin", { files: files.map(([name, file]) => [name, file.size]) });
      const flying = [];
      for (const [index, [, file]] of files.entries()) {
        for (let offset = 0; offset < file.size; offset += PIECE_BYTES) {
          const piece = file.slice(offset, offset + PIECE_BYTES);
          const sent = ask("piece", { index, offset, data: await asBase64(piece) }).then(() => advance(piece.size));
          sent.catch(() => {}); // it is raised where it is awaited
          if (flying.push(sent) === PIECES_IN_FLIGHT) await flying.shift();
        }
      }
      await Promise.all(flying);
      cancel = () => {};
      await ask("end");
    } catch (error) {
      problem.textContent = error.message;
      kernel.ask("cancel", { batch }).catch(() => {});
    } finally {
      running.hidden = true;
    }
  }

  const upload = (files) => {
    if (files.length) queue = queue.then(() => send(files));
  };
  const named = (files) => [...files].map((file) => [file.name, file]);
  input.onchange = () => {
    upload(named(input.files));
    input.value = "";
  };
  const choose = Object.assign(button("Upload", () => input.click()), { className: "primary" });
  const zone = element(
    "div",
    { className: "zone" },
    element("div", { className: "line" }, choose, "or drop photos, captions, folders or zips here"),
    element("div", { className: "quiet" }, "Files can also go straight into ", folder),
    running,
    problem,
    input,
  );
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
      problem.textContent = "What was dropped could not be read. Use the Upload button.";
    }
  };
  return { zone, folder };
}
