// Line charts. A line has `x`, `y`, `label`, `colour` and `isDashed`; a y of null was not finite.

const MARGIN = { top: 12, right: 12, bottom: 24, left: 50 };
const MOST_DOTS = 40;

/** Round numbers that span the range. */
function linearTicks(low, high, count) {
  if (high - low <= 1e-9 * Math.abs(high)) {
    const room = Math.abs(high) / 10 || 1;
    [low, high] = [low && low - room, high + room];
  }
  const rough = (high - low) / count;
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = power * [1, 2, 5, 10].find((factor) => factor * power >= rough);
  const [first, last] = [Math.floor(low / step + 1e-9), Math.ceil(high / step - 1e-9)];
  return Array.from({ length: last - first + 1 }, (_, i) => +((first + i) * step).toPrecision(12));
}

function logTicks(low, high, base) {
  const power = (x) => Math.log(x) / Math.log(base);
  const first = Math.floor(power(low) + 1e-4);
  const last = Math.max(Math.ceil(power(high) - 1e-4), first + 1);
  const stride = Math.ceil((last - first) / 5);
  const factors = base === 10 && last - first <= 3 ? [1, 2, 5] : [1];
  const ticks = [];
  for (let exponent = first; exponent < last + stride; exponent += stride) {
    ticks.push(...factors.map((factor) => factor * base ** exponent));
  }
  const isNeeded = (_, i) => !(ticks[i + 1] <= low) && !(ticks[i - 1] >= high);
  return ticks.filter(isNeeded).length > 1 ? ticks.filter(isNeeded) : ticks;
}

const compact = (x) => x.toLocaleString("en", { notation: "compact", maximumSignificantDigits: 4 });
const tickText = (x) => (Math.abs(x) >= 1e4 && Math.abs(x) < 1e15 ? compact(x) : decimal(x));

function levelText(chart, y) {
  if (chart.logBase === 2 && y >= 1024) return `2^${Math.log2(y)}`;
  return chart.isShare ? `${decimal(100 * y)}%` : tickText(y);
}

function scale(low, high, from, to, warp = (x) => x) {
  return (x) => from + ((to - from) * (warp(x) - warp(low))) / (warp(high) - warp(low));
}

function verticalTicks(chart, lines, isDrawn) {
  const values = lines.flatMap((line) => line.y).filter(isDrawn);
  if (chart.reaches || !values.length) values.push(chart.reaches ?? 1);
  const [low, high] = [Math.min, Math.max].map((most) => values.reduce((a, b) => most(a, b)));
  if (chart.logBase === 2) return logTicks(low / 2, high * 2, 2);
  if (chart.logBase) return logTicks(low, high, chart.logBase);
  if (chart.isShare && !chart.fromZero && low === high) return linearTicks(0, 1, 5);
  return linearTicks(chart.fromZero ? Math.min(low, 0) : low, high, 5);
}

/** A cross at the top marks each stretch that is not finite. */
function drawLine(line, toX, toY, isDrawn) {
  let path = "";
  const marks = line.y.map((y, i) => {
    const x = toX(line.x[i]).toFixed(1);
    if (y === null && line.y[i - 1] !== null) {
      return svg("text", { class: "gap", x, y: MARGIN.top + 4, "text-anchor": "middle" }, "✕");
    }
    if (!isDrawn(y)) return null;
    path += `${isDrawn(line.y[i - 1]) ? "L" : "M"}${x},${toY(y).toFixed(1)}`;
    const isAlone = !isDrawn(line.y[i - 1]) && !isDrawn(line.y[i + 1]);
    const hasDot = isAlone || line.isScattered || (line.hasDots && line.y.length <= MOST_DOTS);
    return hasDot && svg("circle", { class: "dot", cx: x, cy: toY(y), r: 2.6 });
  });
  if (line.isScattered) return svg("g", { style: line.colour, opacity: 0.7 }, marks);
  const curve = svg("path", { class: line.isDashed ? "curve dashed" : "curve", d: path });
  return svg("g", { style: line.colour }, curve, marks);
}

const keyOf = (line) => html(line.isDashed ? "i.key.dashed" : "i.key", { style: line.colour });

function nearest(xs, x) {
  return xs.reduce((best, at, i) => (Math.abs(at - x) < Math.abs(xs[best] - x) ? i : best), 0);
}

function describePoints(chart, lines, x) {
  return lines.map((line) => {
    const i = nearest(line.x, x);
    const value = html("b", {}, (chart.isShare ? finePercent : decimal)(line.y[i]));
    const place = html("span.faint", {}, ` at ${chart.unit} ${decimal(line.x[i])}`);
    return [keyOf(line), line.label, " ", value, place];
  });
}

function drawChart(chart, lines, width) {
  const [height, right] = [chart.height, width - MARGIN.right];
  const bottom = height - MARGIN.bottom;
  const isDrawn = (y) => y != null && (!chart.logBase || y > 0);
  const ticks = chart.ticks ?? verticalTicks(chart, lines, isDrawn);
  const start = chart.start ?? 0;
  const toY = scale(
    ticks[0],
    ticks.at(-1),
    bottom,
    MARGIN.top,
    chart.logBase ? Math.log : undefined,
  );
  const toX = scale(start, chart.end, MARGIN.left, right);
  const label = (x, y, anchor, text) => svg("text", { x, y, "text-anchor": anchor }, text);
  const rule = (kind, y) => svg("path", { class: kind, d: `M${MARGIN.left},${toY(y)}H${right}` });

  const levels = ticks.map((y) => {
    return [rule("grid", y), label(MARGIN.left - 6, toY(y) + 4, "end", levelText(chart, y))];
  });
  const places = linearTicks(start, chart.end, Math.floor(width / 70))
    .filter((x) => x > start && x <= chart.end && (chart.unit !== "step" || Number.isInteger(x)))
    .map((x) => label(toX(x), height - 5, toX(x) > right - 8 ? "end" : "middle", tickText(x)));
  const chance = chart.chance > ticks[0] &&
    chart.chance < ticks.at(-1) && [
      rule("mark", chart.chance),
      label(right, toY(chart.chance) - 4, "end", "chance"),
    ];
  const diagonal =
    chart.hasDiagonal &&
    svg("path", { class: "mark", d: `M${toX(start)},${toY(start)}L${right},${toY(chart.end)}` });
  const unit = !chart.ticks && label(MARGIN.left - 6, height - 5, "end", chart.unit);

  const cursor = svg("path", { class: "mark" });
  function pointermove(event) {
    const at = event.clientX - event.currentTarget.getBoundingClientRect().left;
    cursor.setAttribute(
      "d",
      `M${Math.min(Math.max(at, MARGIN.left), right)},${MARGIN.top}V${bottom}`,
    );
    const x = scale(MARGIN.left, right, start, chart.end)(at);
    showTip(event, ...describePoints(chart, lines, x));
  }
  function pointerleave() {
    cursor.removeAttribute("d");
    hideTip();
  }
  const viewBox = `0 0 ${width} ${height}`;
  return svg(
    "svg",
    { viewBox, role: "img", "aria-label": chart.title, pointermove, pointerleave },
    [levels, places, chance, diagonal, cursor, unit],
    lines.map((line) => drawLine(line, toX, toY, isDrawn)),
  );
}

/** `keys` are the lines that the legend names. */
function chartCard(chart, lines, keys, tools) {
  const plot = html("div", { style: `min-height: ${chart.height}px` });
  whenSized(plot, (width) => plot.replaceChildren(drawChart(chart, lines, width)));
  const legend = keys.map((key) => html("span.faint", {}, keyOf(key), key.label));
  return fill(card(chart.title, [legend, tools], plot), { class: "card stack chart" }, []);
}
