"""Real TensorBoard reads a run's events, and a real browser shows its page."""

import csv
import json
import math
import os
import shutil
import subprocess
import tempfile
import unittest
from pathlib import Path

from playwright.sync_api import sync_playwright
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

NAMES = [
    '</script><img src=x onerror="document.title=1">',
    '=HYPERLINK("x","y")',
    "+1",
    "@sum, &amp; <!--",
    "-" + "long " * 40,
    "ñandú 猫 {{data}}",
]
FILE = '=1+1 <b onmouseover="x">.png'
NOTE = "<script>alert(1)</script> *not bold*"

# Arguments: the run's folder, its epochs, its rate, then the classes.
SCRIPT = """
local nn, classes, lines = dnn.nn, { table.unpack(arg, 4) }, {}
for i = 1, 360 do
  local name = i .. "/" .. os.getenv "FILE"
  require("lfs").mkdir(tostring(i))
  dnn.image.save(name, (255 * dnn.rand(3, 6, 6)):to "u8")
  lines[i] = ("%s\\t%d\\n"):format(name, i % #classes)
end
io.open("list.txt", "w"):write(table.concat(lines)):close()
local set = dnn.data.open("list.txt", { classes = classes })
local net = nn.Sequential { nn.Conv2d(3, 8, 3), nn.Flatten(), nn.Linear(128, #classes) }
local rate = tonumber(arg[3])
dnn.Solver {
  net = net, train = set, test = set, batch_size = 60, epochs = tonumber(arg[2]), log_every = 2,
  optimizer = dnn.optim.SGD(net, { lr = rate }), precision = "fp16", out = arg[1], quiet = true,
}:run()
"""

# A loss that overflows, and a warning, which no short run would give.
TROUBLE = """
local solver = { step = 0, steps = 9, net = dnn.nn.Linear(1, 1), device = dnn.device() }
require("lfs").mkdir "trouble"
local book <close> = require("dnnlua.run.journal").open("trouble", solver, {})
for step, loss in ipairs { 2, 1e300, 1 / 0, 0 / 0, 0 } do
  solver.step = step
  book:log { loss = loss }
end
book:warning(arg[1])
"""

# One short run for each task, on the specs' scenes. Arguments: the project's root, and a name.
TASKS = """
package.path = arg[1] .. "/?.lua;" .. package.path
local finetune, scenes, nn = require "dnnlua.finetune", require "tests.dense.scenes", dnn.nn
scenes.images("scenes/images", 1, 40)
scenes.masks("scenes/masks", 1, 40)
scenes.voc("scenes/annotations", 1, 40)
local lines = { "image,kind,odd,late,left" }
for i = 1, 40 do
  lines[i + 1] = ("images/%d.png,%d,%d,%d,%d"):format(i, i % 3, i % 2, i // 21, 100 + i % 5)
end
scenes.write("scenes/list.csv", table.concat(lines, "\\n"))
for task, given in pairs {
  classify = { data = "scenes/list.csv", label_column = "kind" },
  multilabel = { data = "scenes/list.csv", label_column = { "odd", "late" } },
  regress = { data = "scenes/list.csv", label_column = "left" },
  segment = { data = "scenes", classes = { "background", arg[2], "green" } },
  detect = { data = "scenes" },
} do
  local stem = nn.Conv2d(3, 8, 4, { stride = 4 })
  given.model = nn.Sequential { stem, nn.GlobalAvgPool(), nn.Flatten(), nn.Linear(8, 2) }
  given.model.input_shape, given.model.class_count = { 3, 24, 32 }, 2
  given.task, given.out, given.epochs, given.val_share, given.quiet = task, task, 2, 0.4, true
  finetune(given)
end
"""
CURVES = {
    "classify": ["ROC", "Precision and recall", "Calibration"],
    "multilabel": ["ROC", "Precision and recall"],
    "regress": ["left"],
    "segment": ["Mean IoU", "Dice", "Each image's mean IoU"],
    "detect": ["mAP", "mAP@0.5", "Precision and recall at an IoU of 0.5"],
}

scratch = tempfile.TemporaryDirectory()
folder = Path(scratch.name)


def dnnlua(*words, script=None):
    command = [os.environ["DNNLUA"], "--cpu", *map(str, words)]
    env = os.environ | {"FILE": FILE}
    subprocess.run(command, input=script, cwd=folder, env=env, text=True, check=True, timeout=300)


def entries(run, kind):
    def refuse(word):
        raise ValueError(f"{word} is not JSON")

    lines = (folder / run / "metrics.jsonl").read_text().splitlines()
    parsed = [json.loads(line, parse_constant=refuse) for line in lines]
    return [entry for entry in parsed if entry["kind"] == kind]


def setUpModule():
    dnnlua("-", "few", 2, 0.1, *NAMES, script=SCRIPT)
    dnnlua("-", "few", 3, 0.1, *NAMES, script=SCRIPT)  # resumes
    dnnlua("-", "<i>many", 2, 0.2, *NAMES, *(f"class {i}" for i in range(7, 179)), script=SCRIPT)
    dnnlua("-", NOTE, script=TROUBLE)
    dnnlua("-", Path(__file__).resolve().parents[2], NAMES[0], script=TASKS)
    dnnlua("report", "few", "<i>many", "trouble", "--out", "all.html")


def tearDownModule():
    scratch.cleanup()


class TensorBoard(unittest.TestCase):
    def test_has_each_figure_of_a_resumed_run_once(self):
        events = EventAccumulator(str(folder / "few")).Reload()
        for tag in ["train/loss", "train/lr", "train/loss_scale", "test/loss", "test/accuracy"]:
            kind, field = tag.split("/")
            for event, entry in zip(events.Scalars(tag), entries("few", kind), strict=True):
                self.assertEqual(event.step, entry["step"])
                self.assertAlmostEqual(event.wall_time, entry["time"], places=2)
                self.assertAlmostEqual(event.value, entry[field], places=5)
        self.assertEqual([event.step for event in events.Scalars("test/loss")], [6, 12, 18])

    def test_has_nan_and_notes(self):
        events = EventAccumulator(str(folder / "trouble")).Reload()
        losses = [event.value for event in events.Scalars("train/loss")]
        self.assertEqual(losses[:3], [2, math.inf, math.inf])
        self.assertTrue(math.isnan(losses[3]))
        self.assertEqual(list(events.PluginTagToContent("text")), ["warnings"])
        self.assertEqual(
            events.Tensors("warnings")[0].tensor_proto.string_val, [f"    {NOTE}".encode()]
        )


@unittest.skipUnless(shutil.which("chromium"), "needs chromium")
class Browser(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        playwright = sync_playwright().start()
        cls.addClassCleanup(playwright.stop)
        cls.browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))

    def open(self, path, width=1200, scheme="light"):
        """Any error, dialog or request for another file fails the test."""
        size = {"width": width, "height": 800}
        page = self.browser.new_page(viewport=size, color_scheme=scheme, offline=True)
        url, faults = (folder / path).as_uri(), []
        for event in ["pageerror", "console", "dialog"]:
            page.on(event, lambda fault: faults.append(fault))
        page.on("request", lambda request: request.url == url or faults.append(request))
        self.addCleanup(page.close)
        self.addCleanup(self.assertEqual, faults, [])
        page.goto(url)
        page.wait_for_selector(".chart svg")
        return page

    def card(self, page, title):
        return page.locator(".card", has=page.locator("h3", has_text=title))

    def download(self, page, title):
        with page.expect_download() as started:
            self.card(page, title).get_by_text("CSV").click()
        with open(started.value.path(), encoding="utf-8-sig", newline="") as file:
            return list(csv.DictReader(file))

    def test_shows_the_run(self):
        page = self.open("few/report.html")
        accuracy = max(entry["accuracy"] for entry in entries("few", "test"))
        self.assertIn(f"{accuracy:.2%}", page.inner_text("header"))
        for title in ["Loss", "Test accuracy", "Learning rate", "Loss scale", "Images a second"]:
            chart = page.get_by_label(title, exact=True)
            self.assertRegex(chart.locator(".curve").first.get_attribute("d"), r"^M[\d.,L]+$")
            self.assertGreater(chart.locator(".grid").count(), 1)
        counts = page.locator(".matrix tbody td").all_inner_texts()
        self.assertEqual((len(counts), sum(int(count or 0) for count in counts)), (36, 360))
        widths = page.evaluate("[...document.images].map((image) => image.naturalWidth)")
        self.assertEqual(widths, [6] * 24 + [3] * 8)

    def test_shows_each_task_s_curves_and_worst_cases(self):
        for task, titles in CURVES.items():
            with self.subTest(task):
                page = self.open(f"{task}/report.html")
                for title in titles:
                    chart = page.get_by_label(title, exact=True)
                    self.assertGreater(chart.locator(".curve, .dot").count(), 0, title)
                    self.assertNotIn("NaN", chart.inner_html())
                sizes = page.locator("figure img").evaluate_all(
                    "(all) => all.map((image) => image.naturalWidth / image.naturalHeight)"
                )
                self.assertGreater(len(sizes), 3)
                self.assertEqual({size > 2 for size in sizes}, {task in ["segment", "detect"]})
                self.assertEqual(page.locator("[onerror]").count(), 0)

    def test_names_stay_text(self):
        page = self.open("few/report.html")
        self.assertEqual(page.locator(".matrix tbody th").all_text_contents(), NAMES)
        self.assertEqual(page.locator("figure .faint").first.text_content(), FILE)
        page.locator(".matrix tbody td").first.hover()
        self.assertIn(NAMES[0], page.text_content("#tip"))
        self.assertEqual(page.title(), "few · dnnlua")
        self.assertEqual(page.locator("[onerror], [onmouseover]").count(), 0)

    def test_names_stay_text_in_a_spreadsheet(self):
        page = self.open("few/report.html")
        guarded = ["'" + name if name[0] in "=+-@" else name for name in NAMES]
        rows = self.download(page, "Each class")
        self.assertEqual(
            [(row["Class"], row["Count"]) for row in rows], [(n, "60") for n in guarded]
        )
        for row in self.download(page, "Most confidently wrong"):
            self.assertTrue(row["Example"].endswith(FILE))
            self.assertIn(row["Taken for"], guarded)

    def test_any_of_178_classes_can_be_read(self):
        page = self.open("<i>many/report.html")
        page.get_by_placeholder("Find a class").fill("class 177")
        self.card(page, "Each class").locator("tbody tr").click()
        self.assertEqual(page.text_content(".matrix tbody .chosen"), "class 177")
        own = page.locator(".matrix tbody tr").first.locator("td").all_inner_texts()
        self.assertEqual(sum(int(count or 0) for count in own), 2)
        side = page.locator("canvas").bounding_box()["width"]
        page.click("canvas", position={"x": 9, "y": side * 99.5 / 178})
        self.assertEqual(page.text_content(".matrix tbody .chosen"), "class 100")

    def test_overlays_runs(self):
        page = self.open("all.html")
        curves = page.get_by_label("Loss", exact=True).locator(".curve")
        self.assertEqual(curves.count(), 5)
        self.assertEqual(page.locator(".gap").count(), 1)
        self.assertIn(NOTE, page.text_content("header"))
        page.get_by_role("checkbox", name="many").uncheck()
        page.get_by_text("Log scale").click()
        page.wait_for_selector(".chart svg")
        self.assertEqual(curves.count(), 3)
        page.get_by_label("Run", exact=True).select_option("<i>many")
        self.assertEqual(page.locator("canvas").count(), 1)

    def test_fits_a_phone(self):
        for path in ["all.html", *(f"{run}/report.html" for run in ["few", "<i>many", *CURVES])]:
            page = self.open(path, width=340)
            self.assertEqual(page.evaluate("document.documentElement.scrollWidth"), 340)

    def test_follows_the_colour_scheme(self):
        for scheme, is_dark in [("light", False), ("dark", True)]:
            page = self.open("trouble/report.html", scheme=scheme)
            paper, ink = page.evaluate(
                "['backgroundColor', 'color'].map((name) =>"
                " +getComputedStyle(document.body)[name].match(/\\d+/)[0])"
            )
            self.assertGreater(ink - paper if is_dark else paper - ink, 200)


if __name__ == "__main__":
    unittest.main()
