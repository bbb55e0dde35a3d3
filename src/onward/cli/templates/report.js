"use strict";

// `runs` has the label of each line, and `groups` the line of each row of the table.
const { runs, groups, x: axis, charts, branches } = JSON.parse(document.getElementById("data").textContent);
const COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555555"];
const toggles = [...document.querySelectorAll("input.run")];
const smoothing = document.getElementById("smoothing");
const log = document.getElementById("log");

const colourOf = (run) => COLOURS[run % COLOURS.length];
// Plotly reads a few HTML tags in its labels.
const asText = (text) => text.replace(/[&<>]/g, (mark) => `&#${mark.charCodeAt(0)};`);

// A moving average, divided by its weight so far so that the start is not pulled to 0.
function smoothed(values, keep) {
  let sum = 0;
  let weight = 0;
  return values.map((value) => {
    sum = sum * keep + value;
    weight = weight * keep + 1;
    return sum / weight;
  });
}

function traces({ run, aside, raw, means, spread }) {
  const keep = Number(smoothing.value);
  const line = (x, y) => ({
    x,
    y,
    name: asText(`${runs[run]} ${aside}`.trim()),
    mode: x.length < 30 ? "lines+markers" : "lines",
    line: { color: colourOf(run), width: 1.5, dash: aside ? "dot" : "solid" },
    marker: { size: 4 },
  });
  if (spread) {
    const [x, mean, deviation] = [means[0], smoothed(means[1], keep), smoothed(spread, keep)];
    const bound = (sign) => ({
      ...line(x, mean.map((y, n) => y + sign * deviation[n])),
      mode: "lines",
      line: { width: 0 },
      hoverinfo: "skip",
      showlegend: false,
    });
    return [bound(-1), { ...bound(1), fill: "tonexty", fillcolor: `${colourOf(run)}30` }, line(x, mean)];
  }
  if (!keep) return [line(...raw)];
  return [{ ...line(...raw), opacity: 0.2, hoverinfo: "skip", showlegend: false }, line(means[0], smoothed(means[1], keep))];
}

function draw(element, curves) {
  const shown = curves.filter(({ run }) => toggles.some((toggle, row) => toggle.checked && groups[row] === run));
  const notFinite = shown.flatMap(({ run, broken }) =>
    broken.map((x) => ({ x, y: 1, yref: "paper", text: "not finite", ay: 30, font: { color: colourOf(run) } })),
  );
  const branchings = [...new Set(shown.map(({ run }) => run))].flatMap((run) =>
    branches[run].map(([text, x]) => ({ x, y: 0, yref: "paper", text, ax: 0, font: { color: colourOf(run) } })),
  );
  const layout = {
    margin: { l: 56, r: 8, t: 8, b: 40 },
    xaxis: { title: { text: asText(axis) } },
    yaxis: { type: log.checked ? "log" : "linear", exponentformat: "e" },
    hovermode: "x unified",
    hoverdistance: -1,
    hoverlabel: { namelength: -1 },
    showlegend: runs.length > 1 && runs.length <= 8,
    legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom" },
    annotations: [...notFinite, ...branchings],
  };
  Plotly.react(element, shown.flatMap(traces), layout, { responsive: true, displayModeBar: false });
}

const elements = charts.map(([name]) => {
  const section = document.getElementById("charts").appendChild(document.createElement("section"));
  section.appendChild(document.createElement("h2")).textContent = name;
  const element = section.appendChild(document.createElement("div"));
  element.className = "chart";
  return element;
});

// With hundreds of metrics, only the charts in view are worth drawing.
const inView = new Set();
const observer = new IntersectionObserver((changes) => {
  for (const { target, isIntersecting } of changes) {
    if (isIntersecting) draw(target, charts[elements.indexOf(target)][1]);
    inView[isIntersecting ? "add" : "delete"](target);
  }
}, { rootMargin: "600px" });
elements.forEach((element) => observer.observe(element));

toggles.forEach((toggle, row) => (toggle.style.accentColor = colourOf(groups[row])));
document.addEventListener("input", () => {
  inView.forEach((element) => draw(element, charts[elements.indexOf(element)][1]));
  document.querySelectorAll(".media").forEach((media, run) => (media.hidden = !toggles[run].checked));
});
