// Not a module, so that it runs before the page is first painted.
document.documentElement.dataset.theme = localStorage.getItem("theme") ?? "";

document.addEventListener("click", ({ target }) => {
  if (!(target instanceof Element && target.closest("[data-theme-switch]"))) return;
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  const other = system === "dark" ? "light" : "dark";
  const theme = document.documentElement.dataset.theme === other ? "" : other;
  localStorage.setItem("theme", theme);
  document.documentElement.dataset.theme = theme;
});
