-- Writes a web page of one run, or of several side by side.
local arguments = require "dnnlua.cli.arguments"
local page = require "dnnlua.report.page"

local parser = arguments.parser("report", "Writes one self-contained web page of training runs.")
parser:argument("run", "a run's folder; the curves of several are overlaid"):args "+"
parser:option("--out", "the page (default: RUN/report.html, or ./report.html for several)")
local flags = parser:parse()
if flags.out and not flags.out:find "%.html?$" then parser:error "--out must end in .html" end

local views = {}
for i, folder in ipairs(flags.run) do
  views[i] = page.read(folder)
end
local own_page = #views == 1 and flags.run[1]:gsub("/+$", "") .. "/report.html"
local out = flags.out or own_page or "report.html"
page.write(out, page.render(views, out == own_page))
print(out)
