// Follows each script, and makes an anywidget module of its `render`.
export default {
  render: async ({ model, el }) => render(await model.widget_manager.get_model(model.get("owner")), el),
};
