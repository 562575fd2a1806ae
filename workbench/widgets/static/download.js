// A button that asks the kernel for a file, and has this browser save it. No path on the server is involved.
function render(model, el) {
  const button = el.appendChild(document.createElement("button"));
  button.className = "jupyter-button widget-button";
  button.textContent = model.get("label");
  const token = Math.random(); // Other views of this widget get the answer too.
  button.onclick = () => {
    button.disabled = true;
    model.send({ token });
  };

  function save(answer, buffers) {
    if (answer.token !== token) return;
    button.disabled = false;
    if (!answer.name) return;
    const link = document.createElement("a");
    link.href = URL.createObjectURL(new Blob(buffers));
    link.download = answer.name;
    link.click();
    setTimeout(() => URL.revokeObjectURL(link.href), 60_000);
  }

  model.on("msg:custom", save);
  return () => model.off("msg:custom", save);
}
