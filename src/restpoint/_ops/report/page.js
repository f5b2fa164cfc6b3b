// Shows the values under the pointer in a chart's caption. The page is complete without this.
for (const figure of document.querySelectorAll("figure")) {
  const chart = figure.querySelector("svg");
  const output = figure.querySelector("output");
  const cursor = chart.querySelector(".cursor");
  const resting = output.textContent;
  let readouts;

  chart.addEventListener("pointermove", (event) => {
    readouts ??= JSON.parse(chart.dataset.readouts);
    if (!readouts.length) return;
    const pointer = new DOMPoint(event.clientX, event.clientY).matrixTransform(chart.getScreenCTM().inverse());
    const distance = (readout) => Math.abs(readout[0] - pointer.x);
    const [x, text] = readouts.reduce((nearest, next) => (distance(next) < distance(nearest) ? next : nearest));
    cursor.setAttribute("x1", x);
    cursor.setAttribute("x2", x);
    output.textContent = text;
    figure.classList.add("pointed");
  });
  chart.addEventListener("pointerleave", () => {
    output.textContent = resting;
    figure.classList.remove("pointed");
  });
}
