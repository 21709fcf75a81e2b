"""`make bench` resumes, mixes no results, and leaves no old figure in the docs."""

import json
import runpy
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

from suite import chart, pages, results
from suite.results import Results
from suite.sections import SECTIONS

ROOT = Path(__file__).parents[2]
FACTS = {"code": "a", "cpu": {"model name": "Abacus"}, "arch": "beads", "cores": 2}
FACTS |= dict.fromkeys(("python", "onnxruntime", "openvino"), "1.0")


@pytest.fixture(autouse=True)
def facts(monkeypatch):
    monkeypatch.setattr(results, "circumstances", (facts := dict(FACTS)).copy)
    return facts


def test_a_run_goes_on_where_it_was_cut_off(tmp_path, monkeypatch):
    def item(name, *mishaps):
        def run():
            ran.append(name)
            if pending:
                raise pending.pop()
            return {"name": name}

        pending = list(mishaps)
        return run

    def measure(only=None, again=False):
        bench = SimpleNamespace(results=Results(tmp_path, {"toy": "method"}))
        return script["measure"]("toy", bench, only, again)

    script, ran = runpy.run_path(str(ROOT / "bench" / "__main__.py")), []
    items = {"a": item("a"), "b": item("b", KeyboardInterrupt), "c": item("c", OSError)}
    monkeypatch.setitem(SECTIONS, "toy", SimpleNamespace(items=lambda _: items))
    with pytest.raises(KeyboardInterrupt):
        measure()
    assert [measure(), measure(), measure()] == [["toy, c: OSError"], [], []]
    measure(only=["a"], again=True)
    assert "".join(ran) == "abbcca"


def test_results_of_other_code_or_methods_are_not_used(tmp_path, facts):
    methods = {"kept": "1", "changed": "1"}
    first = Results(tmp_path, methods)
    for section in methods:
        first.record(section, "item", {"seconds": 1})
    second = Results(tmp_path, methods | {"changed": "2"})
    assert (second["kept"], second["changed"]) == ({"item": {"seconds": 1}}, {})
    for change in {"code": "b"}, {"cpu": {"model name": "Slide rule"}}:
        facts.update(FACTS | change)
        assert Results(tmp_path, methods)["kept"] == {}
    assert json.loads(first.path.read_text())["sections"]["kept"]


def test_the_docs_show_only_the_given_results(tmp_path, monkeypatch):
    def written(sections):
        pages.write(tmp_path, {"circumstances": FACTS, "sections": sections})
        return "".join((tmp_path / page).read_text("utf-8") for page in pages.PAGES)

    def engine(*seconds):
        return {"seconds": [*seconds], "start_up_seconds": 0.5, "peak_bytes": 1234e6}

    (tmp_path / "docs").mkdir()
    for page in pages.PAGES:
        shutil.copy(ROOT / page, tmp_path / page)
    monkeypatch.setattr(chart, "draw", lambda _, path: path.touch())
    run = {"onnxc": engine(0.001, 1), "onnxruntime": engine(0.002, 9), "openvino": engine(0.03, 8)}
    alone = {name: run[name] for name in ("onnxc", "onnxruntime")}
    blank = written({})
    text = written({"models": {"toy": {"1": run, "2": run}, "tree": {"1": alone, "2": alone}}})
    assert "| toy | 1 / 2 / 30 | 1 / 2 / 30 | 4.00 |\n| tree | 1 / 2 / - |" in text
    assert "| The faster one | 2 | 4.12 | 4.00 (toy) |" in text and "Abacus" in text
    lone = {"onnxc": run["onnxc"]}
    unrivalled = written({"models": {"odd": {"1": lone, "2": lone}}})
    assert "| odd | 1 / - / - | 1 / - / - | - |" in unrivalled
    assert 0 < text.count(pages.NOT_MEASURED) < blank.count(pages.NOT_MEASURED)
    assert written({}) == blank and not (tmp_path / "docs" / "speed.svg").exists()
