import csv
import io

from earmark.utils.result_tables import ResultTable, Score, render_tables


def test_names_are_escaped_in_every_format():
    tables = [ResultTable("T", [{"Name": "=1|<b>_\\input{x}%\n", "X": Score(-0.5, is_signed=True)}])]
    latex = render_tables(tables, "latex").replace(r"\allowbreak{}", "")
    assert r"=1\textbar{}\textless{}b\textgreater{}\_\textbackslash{}input\{x\}\%" in latex
    assert r"=1\|\<b\>\_\\input{x}%" in render_tables(tables, "markdown")
    row = list(csv.reader(io.StringIO(render_tables(tables, "csv"))))[1]
    assert (row[1][:2], row[3]) == ("'=", "-0.5")
