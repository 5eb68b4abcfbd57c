// Runs inside a gr.HTML, where Gradio supplies `element` and `trigger`.
element.addEventListener("click", ({ target }) => {
  if (!target.dataset.choose) return;
  for (const button of element.querySelectorAll("[data-choose]")) button.ariaCurrent = String(button === target);
  trigger("select", { index: 0, value: target.dataset.choose });
  element.scrollIntoView({ block: "start" }); // the outcome is drawn below the list
});
