// What one test says for any task: its curves, its tables, and its worst examples.

const TITLES = {
  ap: "AP",
  ap50: "AP@0.5",
  auc: "ROC-AUC",
  f1: "F1",
  iou: "IoU",
  mae: "MAE",
  map: "mAP",
  map50: "mAP@0.5",
  mean_ap: "Mean AP",
  mean_auc: "Mean ROC-AUC",
  mean_iou: "Mean IoU",
  r2: "R²",
  rmse: "RMSE",
  top_k: "Top-k accuracy",
};

function titleOf(name) {
  if (Object.hasOwn(TITLES, name)) return TITLES[name];
  return name.charAt(0).toUpperCase() + name.slice(1).replaceAll("_", " ");
}

function tableCard([title, rows]) {
  const figures = new Set(rows.flatMap(Object.keys).filter((key) => key !== "name"));
  const columns = [
    { title: "Name", value: (row) => row.name },
    ...[...figures].map((key) => ({ title: titleOf(key), value: (row) => row[key], show: decimal })),
  ];
  return card(titleOf(title), csvButton("scores.csv", columns, rows), listing(columns, rows));
}

/** Round numbers that span all of some values, or else shares. */
function spanOf(values) {
  const finite = values.filter(Number.isFinite);
  if (finite.every((value) => value >= 0 && value <= 1)) return linearTicks(0, 1, 5);
  return linearTicks(Math.min(...finite), Math.max(...finite), 5);
}

function curveCard(curve) {
  const style = { isScattered: curve.dots, hasDots: curve.diagonal };
  const lines = curve.lines.map(({ name, x, y }, i) => {
    return { x, y, label: name, colour: colourOf(i), ...style };
  });
  const [xs, ys] = ["x", "y"].map((axis) => lines.flatMap((line) => line[axis]));
  const across = spanOf(curve.diagonal ? [...xs, ...ys] : xs);
  const chart = {
    title: curve.name,
    unit: curve.x_label,
    height: 240,
    start: across[0],
    end: across.at(-1),
    ticks: curve.diagonal ? across : spanOf(ys),
    hasDiagonal: curve.diagonal,
  };
  const key = (line) => html("span.row.faint", {}, keyOf(line), named(line.label));
  const axes = faint(`${curve.y_label} against ${curve.x_label}`);
  const legend = lines.length > 1 && html("div.legend", {}, lines.map(key));
  return fill(chartCard(chart, lines, []), {}, [axes, legend]);
}

function curveCards(curves = []) {
  const drawn = curves.filter((curve) => curve.lines.some((line) => line.x.length > 0));
  return drawn.length > 0 && html("div.columns", { style: "--least: 300px" }, drawn.map(curveCard));
}

function worstCard(worst) {
  const columns = [
    { title: "Example", value: (example) => example.name ?? example.index },
    { title: "Fault", value: (example) => example.text },
  ];
  const figures = worst.map(({ name, index, text, picture }) => {
    const file = name?.split("/").at(-1) ?? `example ${whole(index)}`;
    const caption = [html("div", {}, text), html("div.faint", {}, named(file, name ?? file))];
    const image = picture && html("img", { src: picture, alt: text });
    return html("figure", {}, image, html("figcaption", {}, caption));
  });
  const compares = worst[0].is_comparison;
  const tools = [compares && faint("truth | prediction"), csvButton("worst.csv", columns, worst)];
  const grid = html(compares ? "div.mistakes.pairs" : "div.mistakes", {}, figures);
  return card("Worst examples", tools, grid);
}

function taskSection({ step, tables, curves, worst }) {
  return section(
    "Scores",
    faint(`the test at step ${whole(step)}`),
    curveCards(curves),
    Object.entries(tables ?? {}).map(tableCard),
    worst?.length > 0 && worstCard(worst),
  );
}
