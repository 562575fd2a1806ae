// Plotly measures its box before Jupyter has attached it, and then listens only to the window's size.
export default {
  render({ el }) {
    const timer = setInterval(() => {
      const box = el.closest(".gw-plot");
      const drawn = box?.querySelector(".main-svg");
      if (drawn && box.clientWidth && Math.abs(drawn.getBoundingClientRect().width - box.clientWidth) > 8) {
        window.dispatchEvent(new Event("resize"));
      }
    }, 400);
    return () => clearInterval(timer);
  },
};
