// Who is signed in, and the operator's view of the queue and of usage.
const ACTIVITY_MS = 1000;
const signOuts = new BroadcastChannel(`shardchat-sign-out${options.root}`); // reaches this browser's other tabs

async function drawAccount() {
  const { html, tag } = await post("account", {});
  drawPart("account", html);
  if (visitor === null) keepDraft((visitor = tag));
}

// A browser keeps a password that it asked for itself, until another is accepted in its place.
function forgetPassword() {
  return new Promise((resolve) => {
    const call = Object.assign(new XMLHttpRequest(), { onloadend: resolve, timeout: 3000 });
    call.open("GET", `${options.root}/page/forget`, true, "signed-out", "");
    call.send();
  });
}

async function signOut() {
  hasSignedOut = true;
  await post("sign-out", {}).catch((error) => {
    hasSignedOut = false;
    throw error;
  });
  signOuts.postMessage(null);
  await forgetPassword();
  startAfresh();
}

signOuts.onmessage = () => {
  hasSignedOut = true;
  startAfresh();
};

// A row keeps its element, so that its Cancel button is not replaced in the middle of a click.
function drawRequests(body, requests) {
  const rows = new Map([...body.rows].map((row) => [row.dataset.id, row]));
  for (const [id, row] of rows) if (!requests.some((one) => one.id === id)) row.remove();
  requests.forEach(({ id, cells }, number) => {
    let row = rows.get(id);
    if (!row) {
      const onclick = () => post(`cancel/${id}`, {}).catch(() => {});
      const cancel = make("td", {}, make("button", { onclick }, options.words.cancelRequest));
      row = make("tr", { title: id }, ...cells.map(() => make("td")), cancel);
      row.dataset.id = id;
    }
    cells.forEach((text, column) => (row.cells[column].textContent = text));
    if (body.rows[number] !== row) body.insertBefore(row, body.rows[number] ?? null);
  });
}

async function showActivity() {
  const { words } = options;
  const [requests, usage, note] = [make("tbody"), make("div", { className: "usage" }), make("p")];
  const close = make("button", { onclick: () => dialog.close() }, words.closeActivity);
  const dialog = make(
    "dialog",
    { id: "activity", ariaLabel: words.activity, onclose: () => dialog.remove() },
    make("header", {}, make("h2", {}, words.activity), close),
    make("h3", {}, words.openRequests),
    note,
    make("div", { className: "requests" }, make("table", {}, requests)),
    make("h3", {}, words.usage),
    usage,
  );
  $("#chat").append(dialog);
  dialog.showModal();
  while (dialog.open) {
    try {
      const seen = await post("activity", {});
      drawRequests(requests, seen.requests);
      fill(usage, seen.usage);
      note.textContent = seen.requests.length ? "" : words.idle;
    } catch (error) {
      note.textContent = error.message;
    }
    await new Promise((resolve) => setTimeout(resolve, ACTIVITY_MS));
  }
}

document.addEventListener("click", ({ target }) => {
  const action = { signOut, activity: showActivity }[target.closest("button")?.dataset.people];
  action?.().catch((error) => showProblem(error.message));
});
addEventListener("focus", () => drawAccount().catch(() => {}));
