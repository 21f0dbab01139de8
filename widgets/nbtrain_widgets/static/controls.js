// Mends three things about the ipywidgets controls in the box around this view.

// The kernel takes messages in order, so it answers a ping once it has done a button's work.
function markBusyButtons(box, kernel) {
  box.addEventListener("click", (event) => {
    const clicked = event.target.closest("button.widget-button");
    if (!clicked) return;
    clicked.setAttribute("aria-busy", "true");
    // After the button's own message.
    setTimeout(() => kernel.do("ping", {}, { isSlow: true }).then(() => clicked.removeAttribute("aria-busy")), 50);
  });
}

// An ipywidgets 8 front end shows a missing tooltip as "null", and Colab's kernel sends none.
function removeNullTooltips(box) {
  const remove = () => box.querySelectorAll('[title="null"]').forEach((one) => one.removeAttribute("title"));
  new MutationObserver(remove).observe(box, { subtree: true, childList: true, attributeFilter: ["title"] });
  remove();
}

// Enter in a marked text box clicks the panel's main button.
function submitOnEnter(box) {
  function onKey(event) {
    const isPlainEnter = event.key === "Enter" && !event.shiftKey && !event.ctrlKey && !event.isComposing;
    if (!isPlainEnter || !event.target.closest(".nbtrain-submits")) return;
    // After the box's own message, which has its text.
    setTimeout(() => box.querySelector("button.mod-primary").click(), 100);
  }
  box.addEventListener("keydown", onKey, { capture: true }); // the text box lets no key bubble up
}

function start(root, kernel) {
  markBusyButtons(kernel.box.parentElement, kernel);
  removeNullTooltips(kernel.box.parentElement);
  submitOnEnter(kernel.box.parentElement);
}
