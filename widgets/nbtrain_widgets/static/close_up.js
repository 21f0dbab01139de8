// One photo, large, with its crop and its mask. The canvas covers what does not count, and each stroke is saved.

function closeUp(kernel) {
  const title = element("span", { className: "heading" });
  const picture = element("img", { alt: "", draggable: false });
  const canvas = element("canvas", { ariaLabel: "Mask" });
  const crop = element("span", { className: "crop" });
  const brush = element("input", { type: "range", min: 4, max: 160, value: 48, ariaLabel: "Brush size" });
  const problem = element("div", { className: "error", role: "alert" });
  const context = canvas.getContext("2d");
  let file = null;
  let hasMask = false;
  let isErasing = false;
  let lastPoint = null;
  let unanswered = 0;
  let shown = null;

  async function change(kind, content = {}) {
    problem.textContent = "";
    unanswered++;
    await kernel.ask(kind, { file, ...content }).catch((error) => (problem.textContent = error.message));
    unanswered--;
    shown = null; // a stroke that was refused has to go
    redraw();
  }

  function chooseTool(erases) {
    isErasing = erases;
    paint.ariaPressed = String(!erases);
    erase.ariaPressed = String(erases);
  }

  function close() {
    file = null;
    node.hidden = true;
  }

  const paint = button("Paint", () => chooseTool(false));
  const erase = button("Erase", () => chooseTool(true));
  const reset = button("Reset", () => change("reset_mask"));
  const drop = button("Drop the mask", () => change("drop_mask"));
  reset.title = "Go back to the mask that it had before you changed it";
  const gap = () => element("span", { className: "gap" });
  const about =
    "Paint what the model should learn, and erase what it should not. What is darkened counts for less." +
    " Training takes the part inside the dashed frame.";
  const node = element(
    "div",
    { className: "close-up", hidden: true },
    line(title, gap(), button("Close", close)),
    line(paint, erase, "Size", brush, gap(), reset, drop),
    element("div", { className: "quiet", textContent: about }),
    problem,
    element("div", { className: "easel" }, picture, canvas, crop),
  );
  node.onkeydown = (event) => event.key === "Escape" && close();
  chooseTool(false);

  function strokeTo(event) {
    const frame = canvas.getBoundingClientRect();
    const scale = canvas.width / frame.width;
    const point = [(event.clientX - frame.left) * scale, (event.clientY - frame.top) * scale];
    context.globalCompositeOperation = isErasing ? "source-over" : "destination-out";
    Object.assign(context, { lineWidth: brush.valueAsNumber * scale, lineCap: "round", strokeStyle: "black" });
    context.beginPath();
    context.moveTo(...(lastPoint ?? point));
    context.lineTo(point[0] + 0.01, point[1]); // a click is a dot
    context.stroke();
    lastPoint = point;
  }
  canvas.onpointerdown = (event) => {
    if (event.button !== 0) return;
    event.preventDefault();
    canvas.setPointerCapture(event.pointerId);
    // All of a photo without a mask counts, so the first stroke of paint leaves only itself.
    context.globalCompositeOperation = "source-over";
    if (!hasMask && !isErasing) context.fillRect(0, 0, canvas.width, canvas.height);
    hasMask = true;
    strokeTo(event);
  };
  canvas.onpointermove = (event) => lastPoint && strokeTo(event);
  canvas.onlostpointercapture = () => {
    lastPoint = null;
    change("paint", { mask: canvas.toDataURL("image/png") });
  };

  async function redraw() {
    const state = kernel.values.close_up;
    if (!state || state.file !== file || state === shown || lastPoint || unanswered) return;
    shown = state;
    const cover = element("img");
    if (state.cover) await Object.assign(cover, { src: state.cover }).decode();
    if (state !== shown || state.file !== file || lastPoint || unanswered) return;
    [canvas.width, canvas.height] = state.size;
    hasMask = Boolean(state.cover);
    if (hasMask) context.drawImage(cover, 0, 0);
    picture.src = state.picture;
    title.textContent = state.file;
    reset.disabled = !state.is_painted;
    drop.disabled = !hasMask;
    crop.hidden = !state.crop;
    const [left, top, right, bottom] = state.crop ?? [0, 0, 1, 1];
    crop.style.inset = [top, 1 - right, 1 - bottom, left].map((share) => `${100 * share}%`).join(" ");
    node.hidden = false;
  }

  async function open(name) {
    close();
    file = name;
    shown = null;
    problem.textContent = "";
    await kernel.do("open", { file });
    shown = null;
    await redraw();
    await picture.decode().catch(() => {});
    node.scrollIntoView({ block: "nearest" });
    paint.focus({ preventScroll: true });
  }

  kernel.onChange(redraw);
  return { node, open };
}
