// Plays Colab's part in JupyterLab: keeps the models' states, and offers them to a custom widget manager through
// the interface that Colab gives one. JupyterLab's own widget manager must be disabled.
import { createWidgetManager } from "./manager.js";

const VIEW = "application/vnd.jupyter.widget-view+json";

function buffersOf(message) {
  return (message.buffers ?? []).map((buffer) => {
    if (ArrayBuffer.isView(buffer)) {
      return buffer.buffer.slice(buffer.byteOffset, buffer.byteOffset + buffer.byteLength);
    }
    return buffer;
  });
}

// Return the message's state, with its binary values in their places.
function stateOf(message) {
  const { state, buffer_paths: paths } = structuredClone(message.content.data);
  buffersOf(message).forEach((buffer, index) => {
    const path = paths[index];
    const parent = path.slice(0, -1).reduce((value, key) => value[key], state);
    parent[path.at(-1)] = new DataView(buffer);
  });
  return state;
}

// One widget of the kernel. Custom messages that come before its model is built are lost.
class KernelWidget {
  constructor(comm, opening) {
    this.comm = comm;
    this.state = stateOf(opening);
    this.readers = [];
    comm.onMsg = (message) => this.receive(message);
    comm.onClose = () => this.readers.forEach((reader) => reader.close());
  }

  receive(message) {
    if (message.content.data.method === "update") {
      Object.assign(this.state, stateOf(message));
    }
    for (const reader of this.readers) {
      reader.enqueue({ data: structuredClone(message.content.data), buffers: buffersOf(message) });
    }
  }

  // Return the present state, and a channel with every message from now on.
  modelState() {
    let unread = new ReadableStream({ start: (reader) => this.readers.push(reader) });
    const iterate = () => {
      const [own, rest] = unread.tee();
      unread = rest;
      return own.values();
    };
    return {
      modelName: this.state._model_name,
      modelModule: this.state._model_module,
      modelModuleVersion: this.state._model_module_version,
      state: structuredClone(this.state),
      comm: {
        send: (data, options) => this.comm.send(data, {}, options?.buffers ?? []).done,
        close: () => this.comm.isDisposed || this.comm.close(),
        messages: { [Symbol.asyncIterator]: iterate },
      },
    };
  }
}

// JupyterLab shows only instances of its own Widget class, and does not export that.
function widgetClassOf(widget) {
  let prototype = Object.getPrototypeOf(widget);
  while (Object.getPrototypeOf(prototype) !== Object.prototype) {
    prototype = Object.getPrototypeOf(prototype);
  }
  return prototype.constructor;
}

const panel = window.jupyterapp.shell.currentWidget;
const kernel = panel.sessionContext.session.kernel;
const rendermime = panel.content.rendermime;
const Widget = widgetClassOf(panel);
const widgets = new Map();

kernel.registerCommTarget("jupyter.widget", (comm, opening) => {
  widgets.set(comm.commId, new KernelWidget(comm, opening));
});

const manager = createWidgetManager({
  getModelState: async (id) => widgets.get(id).modelState(),
  async renderOutput({ data, metadata }, place) {
    const renderer = rendermime.createRenderer(rendermime.preferredMimeType(data, "any"));
    place.append(renderer.node);
    await renderer.renderModel(rendermime.createModel({ data, metadata, trusted: true }));
  },
});

class Renderer extends Widget {
  async renderModel(output) {
    this.node.replaceChildren();
    await manager.render(output.data[VIEW].model_id, this.node);
  }
}

rendermime.addFactory({ safe: false, mimeTypes: [VIEW], createRenderer: () => new Renderer() }, -10);
