// Keeps the page current. It is fetched again and only what differs is changed, so focus, scrolling and tips stay.
const PAUSE_MS = 1000;
const PATIENCE_MS = 15000;

function mend(shown, fresh) {
  if (shown.isEqualNode(fresh)) return;
  if (shown.nodeName !== fresh.nodeName) return shown.replaceWith(fresh);
  if (shown.nodeType !== Node.ELEMENT_NODE) return void (shown.nodeValue = fresh.nodeValue);
  for (const { name } of [...shown.attributes]) if (!fresh.hasAttribute(name)) shown.removeAttribute(name);
  for (const { name, value } of fresh.attributes) if (shown.getAttribute(name) !== value) shown.setAttribute(name, value);
  const [before, after] = [[...shown.childNodes], [...fresh.childNodes]];
  after.forEach((node, n) => (n < before.length ? mend(before[n], node) : shown.append(node)));
  before.slice(after.length).forEach((node) => node.remove());
}

async function refresh() {
  const address = location.href;
  let page = null;
  try {
    const reply = await fetch(address, { signal: AbortSignal.timeout(PATIENCE_MS) });
    page = new DOMParser().parseFromString(await reply.text(), "text/html");
  } catch {
    // The banner says so, and the next round tries again.
  }
  const answered = Boolean(page?.querySelector("header .brand"));
  document.documentElement.classList.toggle("is-offline", !answered);
  if (answered && address === location.href) {
    document.title = page.title;
    mend(document.body, page.body);
  }
}

async function keepCurrent() {
  if (!document.hidden && getSelection().type !== "Range") await refresh();
  setTimeout(keepCurrent, PAUSE_MS);
}

let typing;
addEventListener("input", ({ target }) => {
  clearTimeout(typing);
  history.replaceState(null, "", `?${new URLSearchParams(new FormData(target.form))}`);
  typing = setTimeout(refresh, 200);
});
setTimeout(keepCurrent, PAUSE_MS);
