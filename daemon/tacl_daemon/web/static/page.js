// Keeps the page current. It is fetched again and only what differs is changed, so focus, selection and tips stay.
const PAUSE_MS = 1000;
const PATIENCE_MS = 10000;
const root = document.documentElement;

// What makes a node the same one in the next page. A row has a key, and a link is known by where it leads.
function identity(node) {
  if (node.nodeType !== Node.ELEMENT_NODE) return node.nodeName;
  const key = node.dataset.key ?? node.getAttribute("href") ?? node.getAttribute("class")?.split(" ")[0];
  return `${node.nodeName} ${key ?? ""}`;
}

// Only the characters that differ are replaced, so that a selection in the rest stays.
function mendText(shown, text) {
  const old = shown.data;
  const most = Math.min(old.length, text.length);
  let [head, tail] = [0, 0];
  while (head < most && old[head] === text[head]) head++;
  while (head + tail < most && old.at(-1 - tail) === text.at(-1 - tail)) tail++;
  shown.replaceData(head, old.length - head - tail, text.slice(head, text.length - tail));
}

// `hands` are the nodes that the reader has hold of. Moving a node would drop its focus or selection.
function mend(shown, fresh, hands) {
  if (shown.isEqualNode(fresh)) return;
  if (shown.nodeType !== Node.ELEMENT_NODE) return mendText(shown, fresh.data);
  for (const { name } of [...shown.attributes]) if (!fresh.hasAttribute(name)) shown.removeAttribute(name);
  for (const { name, value } of fresh.attributes) if (shown.getAttribute(name) !== value) shown.setAttribute(name, value);

  const before = [...shown.childNodes];
  const unmatched = new Map();
  for (const node of before) unmatched.get(identity(node))?.push(node) ?? unmatched.set(identity(node), [node]);
  let after = [...fresh.childNodes].map((node) => {
    const same = unmatched.get(identity(node))?.shift();
    if (same) mend(same, node, hands);
    return same ?? node;
  });
  if (shown === hands.row?.parentNode) {
    // Under the pointer a list keeps its order, and a row that has left it stays, struck out.
    const [kept, known] = [new Set(after), new Set(before)];
    hands.row.classList.toggle("gone", !kept.has(hands.row));
    after = [...before.filter((node) => kept.has(node) || node === hands.row), ...after.filter((node) => !known.has(node))];
  }
  const kept = new Set(after);
  for (const node of before) if (!kept.has(node)) node.remove();
  // The others move around the first node that is held.
  const pivot = after.findIndex((node) => node.parentNode === shown && hands.held.some((own) => node.contains(own)));
  for (let n = pivot - 1; n >= 0; n--) if (after[n].nextSibling !== after[n + 1]) shown.insertBefore(after[n], after[n + 1]);
  for (let n = pivot + 1; n < after.length; n++) {
    const place = n ? after[n - 1].nextSibling : shown.firstChild;
    if (place !== after[n]) shown.insertBefore(after[n], place);
  }
}

// The row under a mouse or a pen. A finger points at nothing between its taps.
let pointer = null;
addEventListener("pointermove", (event) => (pointer = event.pointerType === "touch" ? null : event));
root.addEventListener("pointerleave", () => (pointer = null));

function show(page) {
  const row = pointer && document.elementFromPoint(pointer.clientX, pointer.clientY)?.closest("tr[data-key]");
  const selection = getSelection();
  const held = [document.activeElement, selection.isCollapsed ? null : selection.anchorNode].filter(Boolean);
  const top = row?.getBoundingClientRect().top;
  document.title = page.title;
  mend(document.body, page.body, { row, held });
  // Whatever has grown or shrunk above that row, it stays under the pointer: by scrolling if there is room.
  const moved = () => row.getBoundingClientRect().top - top;
  root.style.marginTop = "";
  if (row?.isConnected && moved()) {
    scrollBy(0, moved());
    root.style.marginTop = `${-moved()}px`;
  }
}

let asked = 0;
async function refresh() {
  const number = ++asked;
  let page = null;
  try {
    const reply = await fetch(location.href, { signal: AbortSignal.timeout(PATIENCE_MS) });
    if (reply.status === 401) return location.reload(); // The login has ended, so show its form.
    page = new DOMParser().parseFromString(await reply.text(), "text/html");
  } catch {
    // The banner says so, and the next round tries again.
  }
  if (number !== asked) return;
  const answered = Boolean(page?.querySelector("header .brand"));
  root.classList.toggle("is-offline", !answered);
  if (answered) show(page);
  else document.title = "Offline · tacl";
}

async function keepCurrent() {
  try {
    if (!document.hidden) await refresh();
  } finally {
    setTimeout(keepCurrent, PAUSE_MS);
  }
}

let typing;
addEventListener("input", ({ target }) => {
  clearTimeout(typing);
  history.replaceState(null, "", `?${new URLSearchParams(new FormData(target.form))}`);
  typing = setTimeout(refresh, 200);
});
addEventListener("visibilitychange", () => document.hidden || refresh());
setTimeout(keepCurrent, PAUSE_MS);
