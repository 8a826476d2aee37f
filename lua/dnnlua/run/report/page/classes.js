// What one test says of each class and of its worst examples, and the first layer's filters.

/** Each class has `taken`: how often its examples were taken for each class. */
function readClasses(test) {
  const blank = (name, index) => ({ name, index, taken: new Map(), count: 0, predicted: 0 });
  const [classes, pairs] = [test.classes.map(blank), []];
  for (const truth of classes) {
    const row = test.confusion[truth.index];
    for (let i = 0; i < row.length; i += 2) {
      const [guess, count] = [classes[row[i] - 1], row[i + 1]];
      truth.taken.set(guess, count);
      truth.count += count;
      guess.predicted += count;
      if (guess !== truth) pairs.push({ truth, guess, count });
    }
  }
  return { classes, pairs: sorted(pairs, (pair) => pair.count, -1) };
}

const hitsOver = (one, total) => (total ? (one.taken.get(one) ?? 0) / total : undefined);
const shareBar = (x) => html("span.share", { style: `--share: ${100 * (x ?? 0)}%` }, percent(x));

const CLASS_COLUMNS = [
  { title: "Class", value: (one) => one.name },
  { title: "Count", value: (one) => one.count, show: whole },
  { title: "Precision", value: (one) => hitsOver(one, one.predicted), show: shareBar },
  { title: "Recall", value: (one) => hitsOver(one, one.count), show: shareBar },
  { title: "F1", value: (one) => hitsOver(one, (one.count + one.predicted) / 2), show: percent },
];

const PAIR_COLUMNS = [
  { title: "Class", value: (pair) => pair.truth.name },
  { title: "Taken for", value: (pair) => pair.guess.name },
  { title: "Times", value: (pair) => pair.count, show: whole },
  { title: "Share", value: (pair) => pair.count / pair.truth.count, show: percent },
];

function classCard(classes, pick) {
  const holder = html("div");
  function draw(text) {
    const rows = classes.filter((one) => one.name.toLowerCase().includes(text.toLowerCase()));
    holder.replaceChildren(listing(CLASS_COLUMNS, rows, { sortBy: CLASS_COLUMNS[3], pick }));
  }
  draw("");
  const input = (event) => draw(event.target.value);
  const search = pick && html("input", { type: "search", placeholder: "Find a class", input });
  return card("Each class", [search, csvButton("classes.csv", CLASS_COLUMNS, classes)], holder);
}

function pairCard(pairs, pick) {
  const list = listing(PAIR_COLUMNS, pairs.slice(0, 100), { pick: (pair) => pick(pair.truth) });
  return card("Commonest mistakes", csvButton("confusions.csv", PAIR_COLUMNS, pairs), list);
}

function mistakeCard(test) {
  const nameOf = (label) => test.classes[label - 1];
  const columns = [
    { title: "Example", value: (mistake) => mistake.name ?? mistake.index },
    { title: "Class", value: (mistake) => nameOf(mistake.label) },
    { title: "Taken for", value: (mistake) => nameOf(mistake.predicted) },
    { title: "Confidence", value: (mistake) => mistake.probability },
  ];
  const figures = test.mistakes.map((mistake) => {
    const [source, truth, guess, confidence] = columns.map((column) => column.value(mistake));
    const file = mistake.name?.split("/").at(-1) ?? `example ${whole(source)}`;
    const caption = [
      html("b", {}, named(truth)),
      html("span.guess", {}, named(`→ ${guess}`), `${Math.floor(100 * confidence)}%`),
      html("div.faint", {}, named(file, source)),
    ];
    const picture = mistake.picture && html("img", { src: mistake.picture, alt: truth });
    return html("figure", {}, picture, html("figcaption", {}, caption));
  });
  const tools = [
    faint("true class → prediction"),
    csvButton("mistakes.csv", columns, test.mistakes),
  ];
  return card("Most confidently wrong", tools, html("div.mistakes", {}, figures));
}

function testSection(test) {
  const { classes, pairs } = readClasses(test);
  const { cards, pick } = confusionCards(classes, pairs);
  const lists = [classCard(classes, pick), pick && pairs.length > 0 && pairCard(pairs, pick)];
  const rows = pick ? [cards, lists] : [[cards, lists]];
  return section(
    "Classes",
    faint(`the test at step ${whole(test.step)}`),
    rows.map((row) => html("div.columns", {}, row)),
    curveCards(test.curves),
    test.mistakes.length > 0 && mistakeCard(test),
  );
}

function filterSection({ layer, shape, pictures }, step) {
  const images = pictures.map((src, i) => html("img", { src, alt: `filter ${i + 1}` }));
  const part = pictures.length < shape[0] ? `the first ${pictures.length} of ` : "";
  const about = faint(`${part}${shape.join(" × ")}, each scaled by itself, with 0 as grey`);
  const content = card(named(layer), about, html("div.filters", {}, images));
  return section("First-layer filters", faint(`at step ${whole(step)}`), content);
}
