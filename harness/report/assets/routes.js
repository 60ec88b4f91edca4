// An address is #PAGE?name=NAME, or #traces? with the browser's controls and the id of a trace.

function route() {
  const [page, query] = (location.hash.slice(1) || "overview").split(/\?(.*)/);
  const asked = Object.fromEntries(new URLSearchParams(query));
  const sections = all("main > section");
  const section = sections.find(({ dataset }) => dataset.page === page && dataset.name === asked.name);
  const coloured = section?.querySelector(".coloured");
  let lacking = !section && `page ${page} ${asked.name ?? ""}`.trim();
  if (section?.id === "traces") lacking = showTraces(asked);
  if (coloured) lacking = showColoured(coloured, asked);
  const shown = lacking ? $("overview") : section;
  $("lacking").textContent = lacking ? `This report has no ${lacking}.` : "";
  $("lacking").hidden = !lacking;
  const isNew = shown.hidden;
  if (isNew) scrollTo(0, 0);
  for (const each of sections) each.hidden = each !== shown;
  all("nav a").forEach((item, index) => (item.ariaCurrent = sections[index] === shown));
  if (isNew) document.querySelector('nav [aria-current="true"]').scrollIntoView({ block: "nearest", inline: "center" });
  shown.querySelector(".picked")?.scrollIntoView({ block: "center" });
  // In one column the trace is under the list, where a tap on a row would seem to do nothing.
  if (shown.id === "traces" && asked.trace && $("trace").offsetLeft === $("trace").parentElement.offsetLeft) $("trace").scrollIntoView();
  cueScrolling();
}

addEventListener("hashchange", route);
route();
