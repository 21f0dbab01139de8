// Requests to the kernel. Each is answered, in order, once the kernel has done it.

const PATIENCE_MS = 3000;

function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function button(text, onclick) {
  return element("button", { type: "button", textContent: text, onclick });
}

function connect(model, onLate) {
  const waiting = new Map();
  const prefix = Math.random().toString(36).slice(2); // a widget can be shown twice
  let count = 0;
  let timer;
  const watch = () => {
    clearTimeout(timer);
    onLate(false);
    // A slow request shows its own progress.
    if ([...waiting.values()].some((request) => !request.isSlow)) timer = setTimeout(() => onLate(true), PATIENCE_MS);
  };
  model.on("msg:custom", ({ id, error }) => {
    const request = waiting.get(id);
    if (!request) return;
    waiting.delete(id);
    watch();
    // State that was sent before the answer may still be on its way into the model.
    setTimeout(() => (error ? request.reject(new Error(error)) : request.resolve()));
  });
  return {
    tell: (kind) => model.send({ kind, id: "" }),
    ask: (kind, content = {}, { isSlow = false } = {}) =>
      new Promise((resolve, reject) => {
        const id = `${prefix}-${++count}`;
        waiting.set(id, { resolve, reject, isSlow });
        if ([...waiting.values()].filter((request) => !request.isSlow).length === 1) watch();
        model.send({ kind, id, ...content });
      }),
  };
}
