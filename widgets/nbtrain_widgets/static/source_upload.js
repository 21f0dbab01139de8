// The sample panel's uploader, for one picture.

function start(root, kernel) {
  root.className = "nbtrain-view";
  root.append(uploader(kernel, { label: "Upload a source", hint: "or drop it here", multiple: false }), kernel.note);
}
