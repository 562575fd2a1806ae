// Fetches plotly.js from the kernel, once a page, when the first plot wants it.
function render(model) {
  let loading;
  // The newest panel answers, since an earlier one's kernel may be gone.
  globalThis.gemmWorkbenchLoadPlotly = () => globalThis.gemmWorkbenchPlotly ?? (loading ??= load());

  async function load() {
    const source = new Promise((resolve) => model.once("msg:custom", (_, buffers) => resolve(buffers[0])));
    model.send({});
    const parts = ["const module = { exports: {} };\n", await source, "\nexport default module.exports;"];
    const module = await import(URL.createObjectURL(new Blob(parts, { type: "text/javascript" })));
    return (globalThis.gemmWorkbenchPlotly = module.default);
  }
}
