import json
import sys

from support.bundles import REPO, run, succeeds


def benchmarks(*args):
    return run(sys.executable, "-m", "benchmarks", *args, cwd=REPO)


def test_a_row_reports_the_ratio_of_its_medians_and_a_skipped_one_says_why(tmp_path):
    result = succeeds(benchmarks("--only", "help", "start-later", "--runs", "1", "--work", tmp_path))

    rows = {row["name"]: row for row in json.loads((tmp_path / "results.json").read_text())["rows"]}
    ours, theirs = (
        sorted(each["value"] for each in rows["help"]["samples"][side])[3]
        for side in ("ttbundle", "baseline")
    )
    assert rows.keys() == {"help", "start-later"}
    assert f"| {ours / theirs:.2f}x as much |" in result.stdout
    assert "TTBUNDLE_TEST_PLUGIN_WHEEL" in rows["start-later"]["note"]
    assert (tmp_path / "results.md").read_text() == result.stdout


def test_a_work_folder_with_other_files_is_left_alone(tmp_path):
    (tmp_path / "scratch").mkdir()

    result = benchmarks("--only", "help", "--work", tmp_path)

    assert result.returncode == 2
    assert [path.name for path in tmp_path.iterdir()] == ["scratch"]
