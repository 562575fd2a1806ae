// Draws the model's figure, and reports the `customdata` of a heatmap's cell that is clicked.
const CONFIG = { displaylogo: false, showSendToCloud: false, modeBarButtonsToRemove: ["select2d", "lasso2d"] };

function library() {
  return new Promise((resolve) => {
    const look = () => (globalThis.gemmWorkbenchLoadPlotly ? resolve(gemmWorkbenchLoadPlotly()) : setTimeout(look, 50));
    look();
  });
}

function render(model, el) {
  const box = el.appendChild(document.createElement("div"));
  let drawing = Promise.resolve();
  let listening = false;

  function clicked({ points: [point] }) {
    const [row, column] = Array.isArray(point.pointIndex) ? point.pointIndex : [];
    const value = point.data.customdata?.[row]?.[column];
    if (value !== undefined && value !== null) model.send({ clicked: value });
  }

  async function draw() {
    const Plotly = await library();
    const text = model.get("figure_json");
    box.style.display = text ? "" : "none";
    if (!text || !el.clientWidth) return; // A hidden tab has no width yet.
    const { data, layout } = JSON.parse(text);
    await Plotly.react(box, data, { ...layout, width: el.clientWidth }, CONFIG);
    if (!listening) box.on("plotly_click", clicked);
    listening = true;
  }

  const redraw = () => (drawing = drawing.then(draw).catch(console.error));
  let width = 0;
  const observer = new ResizeObserver(() => {
    if (el.clientWidth !== width) redraw();
    width = el.clientWidth;
  });
  observer.observe(el);
  model.on("change:figure_json", redraw);
  return () => {
    observer.disconnect();
    model.off("change:figure_json", redraw);
    drawing.then(library).then((Plotly) => Plotly.purge(box));
  };
}
