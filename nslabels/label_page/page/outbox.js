// Requests to the server, and the decisions that it has not yet confirmed.

// An error has `isRefusal` if the server is there and said no, so that trying again may not help.
async function request(route, body = {}) {
  let response;
  try {
    const headers = { "Content-Type": "application/json" };
    response = await fetch(route, { method: "POST", headers, body: JSON.stringify(body) });
  } catch {
    throw new Error("The server does not answer.");
  }
  if (response.ok) return response.json();
  if (response.status === 403) throw new Error("The server was started again, and has a new address.");
  throw Object.assign(new Error(await response.text()), { isRefusal: true });
}

// A decision waits in the browser's storage until the server has committed it, so a reload or a killed server loses
// none. The tabs of one store share the outbox, and send it in order, one tab at a time.
function createOutbox(store, onChange) {
  const RETRY_MILLISECONDS = 2000;
  const prefix = `nslabels label ${store} `;
  const tab = crypto.randomUUID();
  const discards = new BroadcastChannel(prefix);
  const outbox = { failure: null, isKept: true };
  const waiting = [];
  let storage = {};
  let lastTime = 0;
  let isSending = false;
  let isReloading = false;
  let retry = null;
  try {
    storage = localStorage;
  } catch {
    outbox.isKept = false; // the browser blocks site data
  }

  const keys = () => Object.keys(storage).filter((key) => key.startsWith(prefix)).sort();

  function changed() {
    if (!keys().length) {
      outbox.failure = null;
      for (const resolve of waiting.splice(0)) resolve();
    }
    onChange();
  }

  async function sendAll() {
    for (let key; (key = keys()[0]); ) {
      const decision = JSON.parse(storage[key]);
      storage[key] = JSON.stringify({ ...decision, is_retry: true });
      await request("decide", decision);
      delete storage[key];
      outbox.failure = null;
      changed();
    }
  }

  async function send() {
    if (isSending) return;
    isSending = true;
    clearTimeout(retry);
    await navigator.locks.request(prefix, sendAll).catch((error) => (outbox.failure = error));
    isSending = false;
    changed();
    if (keys().length) retry = setTimeout(send, outbox.failure ? RETRY_MILLISECONDS : 0);
  }

  // What a page shows was built on the discarded decision, so each starts again from the store.
  function reload() {
    isReloading = true;
    location.reload();
  }

  discards.onmessage = reload;
  // What another tab fails to send, or leaves behind when it is closed, is tried here too.
  addEventListener("storage", () => {
    clearTimeout(retry);
    retry = setTimeout(send, RETRY_MILLISECONDS);
    changed();
  });
  addEventListener("beforeunload", (event) => keys().length && !isReloading && event.preventDefault());

  return Object.assign(outbox, {
    count: () => keys().length,
    has: (key) => key in storage,
    emptied: () => new Promise((resolve) => (waiting.push(resolve), send())),

    add(decision) {
      lastTime = Math.max(lastTime + 1, Date.now());
      const key = `${prefix}${lastTime} ${tab}`;
      storage[key] = JSON.stringify(decision);
      send();
      return key;
    },

    discardFirst() {
      delete storage[keys()[0]];
      discards.postMessage(null);
      reload();
    },
  });
}
