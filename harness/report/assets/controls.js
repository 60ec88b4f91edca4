// What every page has: the theme, saving a figure, and cues where there is more to scroll to.

const prefersDark = matchMedia("(prefers-color-scheme: dark)");

function setTheme(dark) {
  document.documentElement.dataset.theme = dark ? "dark" : "light";
  $("theme").textContent = dark ? "Light theme" : "Dark theme";
}

setTheme(prefersDark.matches);
prefersDark.addEventListener("change", ({ matches }) => setTheme(matches));
$("theme").addEventListener("click", () => setTheme(document.documentElement.dataset.theme !== "dark"));

for (const button of all("figure button")) {
  button.addEventListener("click", () => {
    const drawing = new XMLSerializer().serializeToString(button.closest("figure").querySelector("svg"));
    const file = URL.createObjectURL(new Blob([drawing], { type: "image/svg+xml" }));
    Object.assign(link(file), { download: button.dataset.file }).click();
  });
}

const SCROLLERS = "nav, pre, .table > div, .spark, .asked, #rows";

function markMore(nodes) {
  // All are measured before any is marked, so that the page is laid out once.
  const sides = nodes.map((node) => [
    node.scrollWidth - node.clientWidth - node.scrollLeft > 2 && "right",
    node.scrollHeight - node.clientHeight - node.scrollTop > 2 && "down",
  ].filter(Boolean).join(" "));
  nodes.forEach((node, index) => (node.dataset.more = sides[index]));
}

const cueScrolling = () => markMore(all(SCROLLERS).filter((node) => node.checkVisibility()));
addEventListener("scroll", ({ target }) => target.matches?.(SCROLLERS) && markMore([target]), true);
addEventListener("toggle", cueScrolling, true);
addEventListener("resize", cueScrolling);
