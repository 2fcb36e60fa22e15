// Each section's chart, and the buttons that switch between its views.

// The buttons are listed, since plotly's own set has links to its site.
const CHART_OPTIONS = { responsive: true, displaylogo: false, modeBarButtons: [["resetScale2d", "toImage"]] };

function showChart(section, views) {
  const buttons = [...section.querySelectorAll(".views button")];
  const show = (chosen) => {
    buttons.forEach((button, place) => button.setAttribute("aria-pressed", place === chosen));
    const { data, layout } = structuredClone(views[chosen]);
    return Plotly.newPlot(section.querySelector(".chart"), data, layout, CHART_OPTIONS);
  };
  buttons.forEach((button, place) => button.addEventListener("click", () => show(place)));
  return show(0);
}

embedded("figure-data").then(async (figures) => {
  for (const [id, views] of Object.entries(figures)) {
    const section = document.getElementById(id);
    if (section && views.length) await showChart(section, views);
  }
  document.body.classList.add("charts-drawn");
});
