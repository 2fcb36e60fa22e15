// Each section's chart, and the buttons that switch between its views.

// The buttons are listed, since plotly's own set has links to its site.
const CHART_OPTIONS = { responsive: true, displaylogo: false, modeBarButtons: [["resetScale2d", "toImage"]] };
const DARK_THEME = matchMedia("screen and (prefers-color-scheme: dark)");
// Plotly takes no CSS variables. These are the colours of charts.py that a dark page needs others for.
const DARK_COLOURS = new Map([
  ["white", "#1a2029"],
  ["#1c2430", "#e4e8ef"],
  ["rgba(28, 36, 48, 0.55)", "rgba(228, 232, 239, 0.55)"],
  ["#566173", "#a3adbd"],
  ["#edf0f4", "#272f3b"],
  ["#cfd5de", "#4a5565"],
  ["#2563c9", "#5b96f2"],
  ["rgba(37, 99, 201, 0.55)", "rgba(91, 150, 242, 0.55)"],
]);

// Plotly changes what it is given, so this returns a copy in either theme.
function themed(figure) {
  const recolour = (key, value) => (DARK_THEME.matches && key.endsWith("color") && DARK_COLOURS.get(value)) || value;
  return JSON.parse(JSON.stringify(figure), recolour);
}

function showChart(section, views) {
  const buttons = [...section.querySelectorAll(".views button")];
  let shown;
  const show = async (chosen) => {
    shown = chosen;
    buttons.forEach((button, place) => button.setAttribute("aria-pressed", place === chosen));
    const { data, layout } = themed(views[chosen]);
    const chart = await Plotly.newPlot(section.querySelector(".chart"), data, layout, CHART_OPTIONS);
    chart.on("plotly_click", ({ points }) =>
      section.closest("#training")?.dispatchEvent(new CustomEvent("step-chosen", { detail: points[0].x })),
    );
  };
  buttons.forEach((button, place) => button.addEventListener("click", () => show(place)));
  DARK_THEME.addEventListener("change", () => show(shown));
  return show(0);
}

embedded("figure-data").then(async (figures) => {
  for (const [id, views] of Object.entries(figures)) {
    const section = document.getElementById(id);
    if (section && views.length) await showChart(section, views);
  }
  document.body.classList.add("charts-drawn");
});
