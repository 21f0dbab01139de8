// A stand-in for Colab's custom widget manager. Like that one, it shows every model with ipywidgets 8's controls,
// whichever version the model names, and builds a model only when it is first shown. It has no third-party widgets.
import * as base from "@jupyter-widgets/base";
import { ManagerBase } from "@jupyter-widgets/base-manager";
import * as controls from "@jupyter-widgets/controls";
import "@jupyter-widgets/controls/css/widgets-base.css";
import "@jupyter-widgets/controls/css/labvariables.css";
import { Widget } from "@lumino/widgets";

// As on Colab, an Output shows its `outputs` and captures nothing.
class OutputView extends base.DOMWidgetView {
  render() {
    this.listenTo(this.model, "change:outputs", this.showOutputs);
    this.showOutputs();
  }

  showOutputs() {
    this.el.replaceChildren();
    for (const output of this.model.get("outputs")) {
      const place = this.el.appendChild(document.createElement("div"));
      this.model.widget_manager.host.renderOutput(output, place);
    }
  }
}

const MODULES = {
  "@jupyter-widgets/base": base,
  "@jupyter-widgets/controls": controls,
  "@jupyter-widgets/output": { OutputModel: base.DOMWidgetModel, OutputView },
};

// Give the host's channel the shape that a model expects.
function asComm(id, channel) {
  return {
    comm_id: id,
    send(data, callbacks, _metadata, buffers) {
      const reportIdle = () => callbacks?.iopub?.status?.({ content: { execution_state: "idle" } });
      channel.send(JSON.parse(JSON.stringify(data)), { buffers }).then(reportIdle);
      return "";
    },
    async on_msg(handle) {
      for await (const { data, buffers } of channel.messages) {
        handle({ content: { comm_id: id, data }, buffers: buffers.map((buffer) => new Uint8Array(buffer)) });
      }
    },
    async on_close(handle) {
      for await (const _ of channel.messages);
      handle();
    },
    close: () => channel.close(),
  };
}

class Manager extends ManagerBase {
  constructor(host) {
    super();
    this.host = host;
    this.built = new Map();
  }

  async loadClass(name, module) {
    if (!(module in MODULES)) {
      throw new Error(`The stand-in for Colab's widget manager does not have ${module}.`);
    }
    return MODULES[module][name];
  }

  get_model(id) {
    if (!this.built.has(id)) {
      this.built.set(id, this.build(id));
    }
    return this.built.get(id);
  }

  async build(id) {
    const found = await this.host.getModelState(id);
    const options = {
      model_id: id,
      model_name: found.modelName,
      model_module: found.modelModule,
      model_module_version: found.modelModuleVersion,
      comm: asComm(id, found.comm),
    };
    return this.new_model(options, found.state);
  }

  async render(id, container) {
    const view = await this.create_view(await this.get_model(id));
    view.luminoWidget.processMessage(Widget.Msg.BeforeAttach);
    container.append(view.el);
    view.luminoWidget.processMessage(Widget.Msg.AfterAttach);
  }
}

export function createWidgetManager(host) {
  return new Manager(host);
}
