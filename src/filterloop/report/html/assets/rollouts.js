// The browser of training rollouts. It shows one step at a time, and searches all steps.

const figureText = (value) => (value === null ? "–" : value.toFixed(2));
const signedText = (value) => (value > 0 ? "+" : "") + figureText(value);
const plural = (count, noun) => `${countText(count)} ${noun}${count === 1 ? "" : "s"}`;
const completionOf = (one) => one.text ?? one.entries.map(([, , label, text]) => `${label} ${text}`).join("\n");

function figureOf(name, value, className = "") {
  return element("span", { className: `figure ${className}` }, element("span", {}, name), ` ${value}`);
}

function partFigures(step, values) {
  return step.parts.length > 1 ? step.parts.map((name, place) => figureOf(name, figureText(values[place]))) : [];
}

// A query between slashes is one regular expression. Any other is a list of words and quoted phrases.
function searchPatterns(query) {
  const expression = query.trim().match(/^\/(.+)\/$/s)?.[1];
  const sources = expression ? [expression] : searchTerms(query).map((term) => term.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&"));
  return sources.map((source) => new RegExp(source, "i"));
}

// The text as nodes, with each match marked.
function marked(text, terms) {
  if (!terms.length) return [text];
  const nodes = [];
  let end = 0;
  for (const match of text.matchAll(new RegExp(terms.map((term) => term.source).join("|"), "gi"))) {
    if (!match[0]) continue;
    nodes.push(text.slice(end, match.index), element("mark", {}, match[0]));
    end = match.index + match[0].length;
  }
  return [...nodes, text.slice(end)];
}

function rolloutRow(step, one, terms) {
  const sign = one.advantage > 0 ? "up" : one.advantage < 0 ? "down" : "";
  const figures = [
    figureOf("reward", figureText(one.reward), "main"),
    one.advantage !== null && figureOf("advantage", signedText(one.advantage), `main ${sign}`),
    figureOf("score", figureText(one.score)),
    ...partFigures(step, one.parts),
    figureOf("tokens", countText(one.tokens) + (one.isCutOff ? ", cut off" : "")),
  ];
  return element(
    "div",
    { className: `rollout ${sign}` },
    element("div", { className: "grades" }, ...figures),
    one.entries ? turnsOf(one.entries) : element("pre", {}, ...marked(one.text || "(empty)", terms)),
    one.error && element("p", { className: "note" }, `Not graded: ${one.error}`),
  );
}

function groupCard(step, group, rollouts, terms) {
  const asked = [["prompt", group.prompt], ["answer", group.answer]].filter(([, text]) => text);
  return element(
    "article",
    { className: "group" },
    element("div", {}, element("h3", {}, group.id), ...asked.map(quoted)),
    element("div", {}, ...rollouts.map((one) => rolloutRow(step, one, terms))),
  );
}

function showRollouts({ run, steps }) {
  const [search, within, slider, earlier, later, title, means, tally, found, list] = [
    "search", "within", "step", "earlier", "later", "title", "means", "tally", "found", "groups",
  ].map((id) => document.getElementById(`rollout-${id}`));
  let terms, matches;

  // For each step, its groups with the rollouts that match.
  function find() {
    try {
      terms = searchPatterns(search.value);
    } catch (error) {
      found.textContent = error.message;
      return;
    }
    const isMatch = (group, one) => {
      const texts = { prompt: `${group.id}\n${group.prompt}`, completion: completionOf(one) };
      const text = texts[within.value] ?? Object.values(texts).join("\n");
      return terms.every((term) => term.test(text));
    };
    matches = steps.map(({ groups }) =>
      groups.map((group) => [group, group.rollouts.filter((one) => isMatch(group, one))]).filter(([, own]) => own.length),
    );
    const counts = matches.map((groups) => groups.flatMap(([, own]) => own).length);
    const sizes = steps.map(({ groups }) => groups.flatMap((group) => group.rollouts).length);
    tally.replaceChildren(...(terms.length ? counts.map((count, place) => bar(place, count, sizes[place])) : []));
    found.textContent = terms.length ? searchSummary(counts, sizes) : "";
    const last = counts.findLastIndex(Boolean);
    show(counts[slider.valueAsNumber] || last < 0 ? slider.valueAsNumber : last);
  }

  function bar(place, count, size) {
    const label = `step ${steps[place].step}: ${count} of ${size} match`;
    const made = element("button", { type: "button", title: label, ariaLabel: label, onclick: () => show(place) });
    made.style.setProperty("--share", `${count && Math.max(6, (100 * count) / size)}%`);
    return made;
  }

  function searchSummary(counts, sizes) {
    const sum = (values) => values.reduce((total, value) => total + value, 0);
    if (!sum(counts)) return `None of the ${countText(sum(sizes))} rollouts in this file matches.`;
    const all = matches.flat().flatMap(([, own]) => own);
    const advantages = all.map((one) => one.advantage).filter((value) => value !== null);
    return (
      `${countText(sum(counts))} of the ${countText(sum(sizes))} rollouts in this file match, ` +
      `the first in step ${steps[counts.findIndex(Boolean)].step}. Each bar is a step's share of matches.` +
      (advantages.length ? ` Their mean advantage is ${signedText(sum(advantages) / advantages.length)}.` : "")
    );
  }

  function show(place) {
    const step = steps[place];
    const listed = step.groups.flatMap((group) => group.rollouts).length;
    slider.value = place;
    slider.ariaValueText = `step ${step.step}`;
    earlier.disabled = place === 0;
    later.disabled = place === steps.length - 1;
    [...tally.children].forEach((one, own) => (one.ariaPressed = String(own === place)));
    title.textContent = `Step ${step.step} (round ${step.round}, step ${step.stepInRound})`;
    means.replaceChildren(
      element("span", {}, `Means of ${plural(step.count, "rollout")}:`),
      figureOf("reward", figureText(step.reward), "main"),
      figureOf("score", figureText(step.score)),
      ...partFigures(step, step.partMeans),
      figureOf("tokens", step.tokens.toFixed(1)),
    );
    const cards = matches[place].map(([group, own]) => groupCard(step, group, own, terms));
    if (!cards.length) cards.push(element("p", { className: "empty" }, "No rollout of this step matches."));
    if (listed < step.count) {
      const command = element("code", {}, `filterloop rollouts ${run} --step ${step.step}`);
      cards.push(element("p", { className: "note" }, `This file has ${listed} of them. For all: `, command));
    }
    list.replaceChildren(...cards);
    list.scrollTop = 0;
  }

  slider.max = steps.length - 1;
  slider.value = slider.max;
  slider.addEventListener("input", () => show(slider.valueAsNumber));
  earlier.addEventListener("click", () => show(slider.valueAsNumber - 1));
  later.addEventListener("click", () => show(slider.valueAsNumber + 1));
  for (const control of [search, within]) control.addEventListener("input", find);
  document.getElementById("training")?.addEventListener("step-chosen", ({ detail }) => {
    const distances = steps.map(({ step }) => Math.abs(step - detail));
    show(distances.indexOf(Math.min(...distances)));
    document.getElementById("rollouts").scrollIntoView();
  });
  find();
  document.body.classList.add("rollouts-shown");
}

showEmbedded("rollout-data", showRollouts, "rollout-title", "rollouts");
