const axis = { gridcolor: "#e8ebef", linecolor: "#c4cad2", zeroline: false, automargin: true };
const template = {
  layout: {
    colorway: colors,
    font: { family: getComputedStyle(document.body).fontFamily, size: 13, color: "#1c2430" },
    margin: { l: 10, r: 10, t: 10, b: 10 },
    xaxis: axis,
    yaxis: axis,
  },
};
// Each figure is drawn when it first nears the viewport: a hidden element has no size.
const observer = new IntersectionObserver((entries) => {
  for (const { target, isIntersecting } of entries) {
    if (!isIntersecting) continue;
    observer.unobserve(target);
    const { data, layout } = JSON.parse(target.firstElementChild.textContent);
    Plotly.newPlot(target, data, { template, ...layout }, { displayModeBar: false, responsive: true });
  }
}, { rootMargin: "5000px" });
document.querySelectorAll(".plot").forEach((plot) => observer.observe(plot));
