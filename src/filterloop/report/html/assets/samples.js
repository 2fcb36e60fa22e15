// The table of samples. All of them are searched, and only one page is drawn.

const PAGE_ROWS = 20;
// On a wide screen, page.css hides the chips of the rounds before these.
const ROUNDS_IN_A_ROW = 6;

const scoreText = (percent) => (percent < 0 ? "–" : (percent / 100).toFixed(2));
const shellWord = (word) => (/^[\w@%+=:,./-]+$/.test(word) ? word : `'${word.replaceAll("'", "'\\''")}'`);

const episodesOf = (details) => Object.values(details?.rounds ?? {}).flatMap((told) => told.episodes ?? []);

// Where the environment supplies the whole prompt, an episode's first observation stands for it.
function promptText(samples, row) {
  if (samples.prompts[row]) return samples.prompts[row];
  const firsts = episodesOf(samples.details[row]).flatMap(({ entries }) => entries.slice(0, 1));
  return firsts.find(([turn]) => turn === 0)?.at(-1) ?? "";
}

function searchedText(samples, row) {
  const texts = [samples.ids[row], samples.sources[row], samples.prompts[row], samples.answers[row]];
  const details = samples.details[row];
  if (details) {
    const completions = Object.values(details.rounds).flatMap((told) => told.completions);
    texts.push(...[...details.parts, ...completions].map(([, text]) => text));
    for (const { entries } of episodesOf(details)) texts.push(...entries.map(([, , label, text]) => `${label} ${text}`));
  }
  return texts.join("\n").toLowerCase();
}

// Lower comes first, and a sample without a score last.
function sortKey(samples, order, row) {
  const details = samples.details[row];
  if (order === "data") return details ? (details.thumbnails.length ? 0 : 1) : 2;
  const known = samples.rounds.map((round) => round.percents[row]).filter((percent) => percent >= 0);
  if (!known.length) return 1000;
  const [last, gain] = [known.at(-1), known.at(-1) - known[0]];
  return { hardest: last, easiest: -last, gain: -gain, loss: gain }[order];
}

function chip(samples, round, row, withName) {
  const status = samples.statuses[round.statuses[row]];
  const score = scoreText(round.percents[row]);
  const text = withName ? status.name + (round.percents[row] < 0 ? "" : `, ${score}`) : score;
  const made = element("span", { className: "chip", title: `${round.title}: ${status.name}` }, text);
  made.style.setProperty("--colour", status.colour);
  return made;
}

function picture({ jpeg, caption }) {
  return element("img", { src: `data:image/jpeg;base64,${jpeg}`, alt: caption });
}

function episode({ label, entries, ending }) {
  return element(
    "details",
    { className: "episode", open: true },
    element("summary", {}, label, element("span", {}, ending)),
    turnsOf(entries),
  );
}

// Our own sentences have commands and settings in backticks.
function prose(text) {
  return text.split(/`([^`\n]+)`/).map((part, place) => (place % 2 ? element("code", {}, part) : part));
}

function roundStory(samples, round, row) {
  const told = samples.details[row]?.rounds[round.key];
  const decision = told?.decision || (round.decisions && round.decisionWords[round.decisions[row]]);
  return element(
    "div",
    { className: told?.episodes ? "story with-episodes" : "story" },
    element("h3", {}, round.title, chip(samples, round, row, true)),
    told && element("p", {}, told.evidence),
    ...(told?.completions.map(quoted) ?? []),
    told?.episodes && element("div", { className: "episodes" }, ...told.episodes.map(episode)),
    decision && element("p", { className: "decision" }, ...prose(decision)),
  );
}

function detailsOf(samples, row) {
  const details = samples.details[row];
  const parts = details?.parts ?? [["prompt", samples.prompts[row]], ["answer", samples.answers[row]]];
  const figures = (details?.thumbnails ?? []).map((one) =>
    element("figure", {}, picture(one), element("figcaption", {}, one.caption)),
  );
  const id = samples.ids[row];
  const command = `filterloop why ${id.startsWith("-") ? "-- " : ""}${shellWord(id)} ${samples.run}`;
  return [
    figures.length && element("div", { className: "figures" }, ...figures),
    ...parts.filter(([, text]) => text).map(quoted),
    element("div", { className: "stories" }, ...samples.rounds.map((round) => roundStory(samples, round, row))),
    !details && element("p", { className: "note" }, "Its completions are not in this file: ", element("code", {}, command)),
  ];
}

function columnsOf(samples) {
  const clipped = (texts) => (row) => [element("div", { className: "clipped" }, texts[row])];
  const recent = samples.rounds.slice(-ROUNDS_IN_A_ROW);
  const history = (row) => samples.rounds.map((round) => chip(samples, round, row, false));
  const historyTitle = recent.length < samples.rounds.length ? `last ${recent.length} scores` : "score by round";
  const frames = (row) => samples.details[row]?.thumbnails.slice(0, 4).map(picture) ?? [];
  const status = (row) => [samples.statuses[recent.at(-1).statuses[row]].name];
  return [
    ["id", "id", (row) => [element("button", { type: "button", className: "clipped" }, samples.ids[row])]],
    samples.sources.some(Boolean) && ["source", "source", clipped(samples.sources)],
    Object.values(samples.details).some((one) => one.thumbnails.length) && ["media", "media", frames],
    ["prompt", "prompt", clipped(samples.prompts.map((_, row) => promptText(samples, row)))],
    samples.answers.some(Boolean) && ["answer", "answer", clipped(samples.answers)],
    recent.length && [historyTitle, "history", history],
    recent.length && ["status", "latest", status],
    samples.inPool && ["pool", "latest pool", (row) => [samples.inPool[row] ? "in" : "out"]],
  ].filter(Boolean);
}

function tableRow(samples, columns, row) {
  const cells = columns.map(([, className, content]) => element("td", { className }, ...content(row)));
  const line = element("tr", { className: "sample" }, ...cells);
  const button = line.querySelector("button");
  button.ariaExpanded = "false";
  let opened = null;
  line.addEventListener("click", () => {
    if (opened) {
      opened.remove();
      opened = null;
    } else {
      const cell = element("td", { colSpan: columns.length }, element("div", {}, ...detailsOf(samples, row)));
      line.after((opened = element("tr", { className: "details" }, cell)));
    }
    button.ariaExpanded = String(Boolean(opened));
  });
  return line;
}

function showSamples(samples) {
  const [table, search, status, pool, order, count, previous, next] = [
    "sample-table", "search", "status", "pool", "order", "count", "previous", "next",
  ].map((id) => document.getElementById(id));
  const columns = columnsOf(samples);
  const latest = samples.rounds.at(-1);
  const texts = samples.ids.map((_, row) => searchedText(samples, row));
  let sorted, found, first;

  function draw(from) {
    first = from;
    const rows = found.slice(first, first + PAGE_ROWS);
    table.tBodies[0].replaceChildren(...rows.map((row) => tableRow(samples, columns, row)));
    const all = found.length < texts.length ? ` that match, among ${countText(texts.length)}` : "";
    count.textContent = rows.length
      ? `${countText(first + 1)}–${countText(first + rows.length)} of ${countText(found.length)}${all}`
      : `None of the ${countText(texts.length)} samples matches.`;
    previous.disabled = first === 0;
    next.disabled = first + PAGE_ROWS >= found.length;
  }

  function filter() {
    const terms = searchTerms(search.value.toLowerCase());
    const [wantedStatus, wantedPool, wantedId] = [status.value, pool.value, search.value.trim()];
    found = sorted.filter(
      (row) =>
        (!wantedStatus || latest.statuses[row] === Number(wantedStatus)) &&
        (!wantedPool || samples.inPool[row] === Number(wantedPool)) &&
        (samples.ids[row] === wantedId || terms.every((term) => texts[row].includes(term))),
    );
    // The sample `12` comes before `120`, and before all whose prompts hold a 12.
    const exact = found.findIndex((row) => samples.ids[row] === wantedId);
    if (exact > 0) found.unshift(...found.splice(exact, 1));
    draw(0);
  }

  function sort() {
    const chosen = order.value;
    const keys = texts.map((_, row) => sortKey(samples, chosen, row));
    sorted = [...keys.keys()].sort((one, other) => keys[one] - keys[other]);
    filter();
  }

  table.tHead.append(element("tr", {}, ...columns.map(([title]) => element("th", {}, title))));
  const present = new Set(latest?.statuses);
  samples.statuses.forEach(({ name }, value) => present.has(value) && status.append(element("option", { value }, name)));
  status.hidden = order.hidden = !latest;
  pool.hidden = !samples.inPool;
  for (const control of [search, status, pool]) control.addEventListener("input", filter);
  order.addEventListener("input", sort);
  previous.addEventListener("click", () => draw(first - PAGE_ROWS));
  next.addEventListener("click", () => draw(first + PAGE_ROWS));
  sort();
  document.body.classList.add("samples-shown");
}

showEmbedded("sample-data", showSamples, "count", "samples");
