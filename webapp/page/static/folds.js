// Runs inside each gr.HTML that the server redraws, where Gradio supplies `element`.
// A redraw closes every fold, so those that the reader opened are opened again. Their headings tell them apart.
const opened = new Map();
element.addEventListener("click", (click) => {
  const heading = click.target.closest("summary");
  if (heading) opened.set(heading.textContent, !heading.parentElement.open);
});
new MutationObserver(() => {
  for (const heading of element.querySelectorAll("details:not([open]) > summary"))
    if (opened.get(heading.textContent)) heading.parentElement.open = true;
}).observe(element, { childList: true, characterData: true, attributeFilter: ["open"], subtree: true });
