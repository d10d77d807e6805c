import io
import json
import random
import shutil
import zipfile
from pathlib import Path

import pandas as pd
import pytest
import yaml
from pypdf import PdfWriter
from support import TINY_TASK5, edit_csv, run_cli, run_cli_expecting_error

from earmark import score
from earmark.utils.documents import dump_yaml

TEAM = """\
institute: Uni-Köln
abbreviation: 007
source_code: https://example.org/code
authors:
  - {lastname: Müller, firstname: No, email: a@example.org, corresponding: yes, affiliation: {institution: Köln}}
  - {lastname: Null, firstname: B, email: b@example.org, affiliation: {institution: 089, location: }}
"""
LABEL = "Muller_UniKoln_task5_1"
META_PATH, OUTPUT_PATH = (f"task5/{LABEL}/{LABEL}.{kind}" for kind in ("meta.yaml", "output.csv"))


def make_pdf(page_count):
    writer, content = PdfWriter(), io.BytesIO()
    for _ in range(page_count):
        writer.add_blank_page(100, 100)
    writer.write(content)
    return content.getvalue()


def run_package(*arguments, team=TEAM):
    """Run `package` with `team` as team.yaml, and return the zip's files by name."""
    Path("team.yaml").write_text(team, "utf-8")
    with zipfile.ZipFile(run_cli("package", *arguments).out.strip()) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def write_zip(files):
    """Write `files` to a compressed zip, as a third-party tool would, and return its path."""
    with zipfile.ZipFile("other.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return "other.zip"


def write_zip_with_clips(files, clip_count):
    header = files[OUTPUT_PATH].decode().splitlines()[0]
    rows = [f"01_{index:06d}.wav" + ",0.5" * 37 for index in range(clip_count)]
    return write_zip(files | {OUTPUT_PATH: "\n".join([header, *rows])})


def test_the_package_has_the_run_outputs_and_metadata_and_is_reproducible(finished_run, sonyc, tmp_path):
    (tmp_path / "report.pdf").write_bytes(make_pdf(5))
    files = run_package(finished_run, "--report", "report.pdf", "--out", "a.zip")
    assert set(files) == {META_PATH, OUTPUT_PATH, "task5/Muller_UniKoln_task5.technical_report.pdf"}
    assert files[OUTPUT_PATH] == (finished_run / "evaluation.csv").read_bytes()
    meta, scores = yaml.safe_load(files[META_PATH]), json.loads((finished_run / "scores.json").read_text())
    assert list(meta) == ["submission", "system", "results"]
    first, second = meta["submission"]["authors"]
    assert (first["lastname"], first["firstname"], second["lastname"]) == ("Müller", "No", "Null")
    assert (meta["submission"]["abbreviation"], second["affiliation"]["institution"]) == ("007", "089")
    assert meta["system"]["description"]["ensemble_method_subsystem_count"] is None
    assert "time shifting" in meta["system"]["description"]["data_augmentation"]
    assert meta["results"]["development_dataset"]["fine"]["micro_f1"] == round(scores["fine"]["micro_f1"], 6)
    assert run_cli("check", "a.zip", "--data", sonyc).out == "a.zip: no problems.\n"
    run_package(shutil.copytree(finished_run, tmp_path / "moved"), "--report", "report.pdf", "--out", "b.zip")
    assert (tmp_path / "a.zip").read_bytes() == (tmp_path / "b.zip").read_bytes()


def test_an_ensemble_counts_all_its_members(finished_run, trained_run):
    run_cli("ensemble", finished_run, trained_run, "--out", "both")
    run_cli("eval", "--reuse", "--device", "cpu")
    files = run_package(finished_run, "both")
    single, ensemble = (yaml.safe_load(files[name])["system"] for name in (META_PATH, META_PATH.replace("_1", "_2")))
    assert ensemble["description"]["ensemble_method_subsystem_count"] == 2
    assert ensemble["complexity"]["total_parameters"] == 2 * single["complexity"]["total_parameters"]


@pytest.mark.parametrize("level", ["fine", "coarse"])
def test_a_run_with_one_head_still_fills_the_header(sonyc, level):
    run_cli("dev", "--data", sonyc, *TINY_TASK5, "--set", f"levels={level}")
    run_cli("eval", "--reuse", "--device", "cpu")
    assert run_package()[OUTPUT_PATH].splitlines()[0].count(b",") == 37


def test_a_real_run_without_a_team_gets_a_template(finished_run, tmp_path):
    assert "Fill in" in run_cli_expecting_error("package", finished_run)
    template = tmp_path / "team.yaml"
    template.write_text(template.read_text().replace("institute:", "institute: X"))
    assert "authors.0.lastname" in run_cli_expecting_error("package", finished_run)
    assert "institute: X" in template.read_text()
    assert not list(tmp_path.glob("*.zip"))


def test_an_invalid_package_is_not_written(finished_run, trained_run, tmp_path):
    (tmp_path / "team.yaml").write_text(TEAM, "utf-8")
    (tmp_path / "long.pdf").write_bytes(make_pdf(6))
    assert "6 pages" in run_cli_expecting_error("package", finished_run, "--report", "long.pdf")
    assert "`eval`" in run_cli_expecting_error("package", trained_run)
    assert "at most 4" in run_cli_expecting_error("package", *[finished_run] * 5)
    assert "not a zip" in run_cli_expecting_error("package", finished_run, "--out", "long.pdf")
    assert not list(tmp_path.glob("*.zip"))


def test_a_template_keeps_its_order_and_unknown_keys(finished_run, tmp_path):
    (tmp_path / "template.yaml").write_text("""
system:
  description: {regularisation: , input_channels: stereo, gpus: 2}
  external_datasets: [{name: Example, url: }]
submission:
  authors: [{lastname: Example, orcid: 1234, affiliation: {institute: Example}}]
  label:
""")
    meta = yaml.safe_load(run_package(finished_run, "--template", "template.yaml")[META_PATH])
    assert list(meta) == ["system", "submission", "results"]
    description = list(meta["system"]["description"].items())
    assert description[:3] == [("regularisation", None), ("input_channels", "mono"), ("gpus", 2)]
    assert [author["orcid"] for author in meta["submission"]["authors"]] == [None, None]
    assert "Example" not in str(meta)
    warnings = run_cli("package", finished_run, "--template", "template.yaml").err
    assert "system.description.regularisation is blank" in warnings


def test_check_lists_every_problem_at_once(finished_run, sonyc):
    files = run_package(finished_run)
    meta = yaml.safe_load(files[META_PATH])
    meta["submission"] |= {"label": "Other_X_task5_1", "abbreviation": "much too long"}
    meta["submission"]["authors"][1]["corresponding"] = True
    meta["results"]["development_dataset"]["fine"]["micro_f1"] = 55
    header, *rows = files[OUTPUT_PATH].decode().splitlines()
    rows[:2] = ["test_002.wav" + ",1.5" * 37, "test_001.wav" + ",nan" * 37]
    files |= {
        META_PATH: dump_yaml(meta),
        OUTPUT_PATH: "\n".join([header.replace("8_dog", "8_cat"), *rows]),
        "task5/Muller_UniKoln_task5_5/notes.txt": "",
        "task5/report.pdf": make_pdf(6),
        "../outside": "",
    }
    message = run_cli_expecting_error("check", write_zip(files), "--data", sonyc)
    for problem in [
        *("submission.label", "over 10", "2 authors", "micro_f1 is 55", "lacks 8_dog", "not have 8_cat"),
        *("more than one row for test_002", "missing: test_000", "outside 0 to 1", "not numbers", "N from 1 to 4"),
        *("task5_5.meta.yaml is missing", "notes.txt", "must be named", "6 pages", "leads outside"),
    ]:
        assert problem in message


def test_check_accepts_an_outer_directory_and_notes_a_missing_report(finished_run):
    files = {f"entry/{name}": content for name, content in run_package(finished_run).items()}
    files |= {"__MACOSX/entry/._task5": "", "entry/.DS_Store": ""}
    assert "technical report (at most 5 pages) is missing" in run_cli("check", write_zip(files)).out


def test_check_rejects_a_csv_that_is_not_comma_separated(finished_run):
    files = run_package(finished_run)
    files[OUTPUT_PATH] = files[OUTPUT_PATH].replace(b",", b";")
    assert "commas" in run_cli_expecting_error("check", write_zip(files))


@pytest.mark.parametrize("seed", range(15))
def test_random_team_names_pass_check_and_a_truncated_zip_fails(finished_run, tmp_path, seed):
    generator = random.Random(seed)

    def generate_name():
        return "".join(generator.choices("aZ0_ .'/:#-é犬\"{", k=generator.randint(0, 8))) + "x"

    last_name, first_name, institute, system_name, institution = (generate_name() for _ in range(5))
    author = {"lastname": last_name, "firstname": first_name, "email": "a@example.org", "corresponding": True}
    author["affiliation"] = {"institution": institution}
    team = {"institute": institute, "name": system_name, "authors": [author]}
    files = run_package(*[finished_run] * generator.randint(1, 4), "--out", "a.zip", team=dump_yaml(team))
    stored = yaml.safe_load(next(iter(files.values())))["submission"]["authors"][0]
    assert stored["lastname"] == author["lastname"].strip()
    run_cli("check", "a.zip")
    content = (tmp_path / "a.zip").read_bytes()
    (tmp_path / "a.zip").write_bytes(content[: generator.randrange(len(content))])
    assert "Problem" in run_cli_expecting_error("check", "a.zip")


def test_the_label_starts_with_the_corresponding_author(finished_run):
    team = TEAM.replace(" corresponding: yes,", "").replace("firstname: B,", "firstname: B, corresponding: yes,")
    assert OUTPUT_PATH.replace("Muller", "Null") in run_package(finished_run, team=team)


def test_only_an_unedited_generated_package_is_overwritten(finished_run, trained_run, tmp_path):
    files = run_package(finished_run, "--out", "a.zip")
    assert len(run_package(finished_run, finished_run, "--out", "a.zip")) == 4
    for content in ({"word/document.xml": "my report"}, files | {"task5/notes.txt": "mine"}):
        before = Path(write_zip(content)).read_bytes()
        assert "not a zip that `package` made" in run_cli_expecting_error("package", finished_run, "--out", "other.zip")
        assert Path("other.zip").read_bytes() == before


@pytest.mark.parametrize("clip_source", ["clip list", "labels", "release"])
def test_a_run_that_lacks_clips_is_not_packaged(finished_run, tmp_path, clip_source):
    run = shutil.copytree(finished_run, tmp_path / "run")
    (tmp_path / "team.yaml").write_text(TEAM, "utf-8")
    edit_csv(run / "evaluation.csv", lambda rows: rows[:5])
    if clip_source != "clip list":
        (run / "evaluation-clips.json").unlink()
    if clip_source != "labels":
        edit_csv(run / "truth.csv", lambda rows: rows[rows.split != "test"])
    if clip_source == "release":
        (run / "run.yaml").write_text((run / "run.yaml").read_text().replace("release: unknown", "release: sonyc-2019"))
    expected = "the release 274" if clip_source == "release" else "missing: test_005"
    assert expected in run_cli_expecting_error("package", run)


def test_check_validates_the_clip_count_and_notes_the_ranking_conditions(finished_run):
    files = run_package(finished_run, team=TEAM.replace("https://example.org/code", ""))
    assert "it has 40 clips" in run_cli_expecting_error("check", write_zip_with_clips(files, 40))
    assert "had to be open source" in run_cli("check", write_zip_with_clips(files, 274)).out
    assert "time and place" in run_cli("check", write_zip_with_clips(files, 664)).out


def test_missing_and_reordered_columns_that_the_official_scorer_accepts_are_only_notes(finished_run):
    files = run_package(finished_run)
    complete = pd.read_csv(io.BytesIO(files[OUTPUT_PATH]))
    uncertain_columns = [name for name in complete if "-X_" in name]
    reordered = complete.drop(columns=uncertain_columns).iloc[:, ::-1]
    findings = run_cli("check", write_zip(files | {OUTPUT_PATH: reordered.to_csv(index=False)})).out
    assert all(fragment in findings for fragment in ("no column for 1-X", "not in taxonomy order", "no problems"))
    zero_filled, truth = complete.assign(**dict.fromkeys(uncertain_columns, 0)), finished_run / "truth.csv"
    assert score(reordered, truth, split="test") == score(zero_filled, truth, split="test")
