// Text coloured by each token's projection on a direction.

const FULL_COLOUR = 3; // deviations from the mean

function colouredToken(text, value, at, { mean, deviation }) {
  const token = el("span", "", text.replaceAll("\n", "↵\n"));
  token.dataset.token = at;
  if (value === null) return token;
  const z = deviation ? (value - mean) / deviation : 0;
  token.title = `token ${at}: projection ${value}, ${Math.abs(z).toFixed(1)} deviations ${z < 0 ? "below" : "above"} the mean`;
  token.className = z < 0 ? "low" : "high";
  token.style.setProperty("--strength", `${Math.round(100 * Math.min(Math.abs(z) / FULL_COLOUR, 1))}%`);
  return token;
}

// Gives what the address names and the page lacks.
function showColoured(card, asked) {
  const data = JSON.parse(card.querySelector("script").textContent);
  const trace = asked.trace ? data.traces.find(({ id }) => id === asked.trace) : data.traces[0];
  if (!trace) return `coloured text of the trace ${asked.trace}`;
  const [select, text, readout] = ["select", ".passages", ".readout"].map((part) => card.querySelector(part));
  select.replaceChildren(...data.traces.map(({ id, question }) => new Option(question || id, id, false, id === trace.id)));
  select.oninput = () => (location.hash = address("explain", { name: asked.name, trace: select.value }));
  fill(text, soft(trace.address ? link(trace.address, trace.id) : trace.id), trace.passages.map(({ at, reply, tokens, values }, place) => {
    const before = trace.passages[place - 1];
    const gap = at - (before ? before.at + before.tokens.length : 0);
    return [
      gap && soft(`… ${counted(gap, "token")} left out …`),
      textBlock(reply ? "call" : "", reply ? "reply" : "prompt", tokens.map((token, n) => colouredToken(token, values[n], at + n, data))),
    ];
  }));
  const pick = (token) => {
    text.querySelector(".picked")?.classList.remove("picked");
    token?.classList.add("picked");
    readout.textContent = token?.title || "Click a token for its projection.";
  };
  text.onclick = ({ target }) => {
    if (!target.dataset.token) return;
    pick(target);
    history.replaceState(null, "", address("explain", { name: asked.name, trace: trace.id, token: target.dataset.token }));
  };
  pick(all("[data-token]", text).find((token) => token.dataset.token === asked.token));
}
