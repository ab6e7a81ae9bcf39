// Runs before Streamlit's own code. See access.py.
(() => {
  // Move the token out of the address, which people copy.
  const address = new URL(location);
  if (address.searchParams.has("token")) {
    localStorage.setItem("etl-token", address.searchParams.get("token"));
    address.searchParams.delete("token");
    history.replaceState(null, "", address);
  }

  window.WebSocket = class extends WebSocket {
    constructor(url, protocols) {
      const target = new URL(url);
      if (target.host === location.host) {
        target.searchParams.set("token", localStorage.getItem("etl-token"));
      }
      super(target, protocols);
    }
  };

  // Streamlit adds a step to the history whenever a page writes to its address, even a default.
  // Back should undo one click or key.
  const push = history.pushState.bind(history);
  let hasActed = false;
  for (const event of ["pointerdown", "click", "keydown", "input"]) {
    addEventListener(event, () => (hasActed = true), true);
  }
  history.pushState = (...step) => {
    hasActed ? push(...step) : history.replaceState(...step);
    hasActed = false;
  };

  // See `layout.code`.
  addEventListener("click", async ({ target }) => {
    if (!target.matches("button.copy")) return;
    const code = target.closest('[data-testid="stVerticalBlock"]').querySelector("code");
    await navigator.clipboard.writeText(code.textContent);
    target.textContent = "Copied";
    setTimeout(() => (target.textContent = "Copy"), 2000);
  });
})();
