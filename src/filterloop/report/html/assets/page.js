// What the charts, the rollouts and the samples share.
"use strict";

async function embedded(id) {
  const text = document.getElementById(id).textContent;
  if (text.startsWith("{")) return JSON.parse(text);
  const packed = atob(text);
  const bytes = new Uint8Array(packed.length);
  for (let place = 0; place < packed.length; place++) bytes[place] = packed.charCodeAt(place);
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
}

// Strings become text nodes, so nothing that a user wrote is ever parsed as HTML.
function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.filter(Boolean));
  return made;
}

// Show the data, if the page has it. A failure is told in the element `statusId`.
function showEmbedded(dataId, show, statusId, what) {
  if (!document.getElementById(dataId)) return;
  embedded(dataId).then(show).catch((error) => {
    document.getElementById(statusId).textContent = `This browser cannot show the ${what}: ${error}`;
    throw error;
  });
}

const countText = (count) => count.toLocaleString("en");

// Words, and phrases in double quotes.
function searchTerms(query) {
  return [...query.matchAll(/"([^"]+)"|\S+/g)].map((match) => match[1] ?? match[0]);
}

function quoted([label, text]) {
  return element("div", { className: "quoted" }, element("span", {}, label), element("pre", {}, text));
}

function turnsOf(entries) {
  const turns = entries.flatMap(([turn, kind, name, text], place) => {
    const shown = quoted([name, text]);
    shown.classList.add(kind);
    return turn && turn !== entries[place - 1]?.[0] ? [element("h4", {}, `turn ${turn}`), shown] : [shown];
  });
  return element("div", { className: "turns" }, ...turns);
}
