import json

from tests.benchmarks import gpu


def test_stage_keeps_each_figure_at_once_and_measures_again_only_what_failed(tmp_path, monkeypatch):
    file, divisors, seen = tmp_path / "stage.json", [2, 0], []

    def stage(figures, folder, tiny):
        yield "first", lambda: 1 / divisors.pop(0)
        seen.append(json.loads(file.read_text())["figures"])
        yield "second", lambda: 1 / divisors.pop(0)

    monkeypatch.setitem(gpu.STAGES, "stage", stage)
    gpu.run_stage("stage", file, False)
    assert (
        seen == [{"first": 0.5}] and not gpu.read(file)["done"] and "ZeroDivision" in gpu.read(file)["errors"]["second"]
    )
    divisors.append(4)
    gpu.run_stage("stage", file, False)
    assert gpu.read(file)["done"] and gpu.read(file)["figures"] == {"first": 0.5, "second": 0.25}
