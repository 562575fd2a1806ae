// Offers plotly.js to the plots. It is not loaded here: anywidget gives a model only two seconds to start.
export default {
  initialize({ model }) {
    let loading;
    globalThis.gemmWorkbenchLoadPlotly ??= () => {
      const parts = ["const module = { exports: {} };\n", model.get("source"), "\nexport default module.exports;"];
      loading ??= import(URL.createObjectURL(new Blob(parts, { type: "text/javascript" })));
      return loading.then((module) => module.default);
    };
  },
  render() {},
};
