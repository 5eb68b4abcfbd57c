// Runs inside each gr.HTML, where Gradio supplies `element` and `trigger`.
element.addEventListener("click", (click) => {
  const button = click.target.closest("button[data-event]");
  if (button) trigger(button.dataset.event, { value: button.dataset.value });
});
