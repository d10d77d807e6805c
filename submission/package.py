"""Builds the challenge zip from finished runs."""

import io
import zipfile
from collections.abc import Sequence
from pathlib import Path

import oyaml

from earmark.runs.run import Run, find_latest_run
from earmark.runs.task import Challenge, find_challenges
from earmark.submission.check import MAX_BYTES, MAX_SYSTEMS, check_content
from earmark.submission.metadata import KEY_ALIASES, build_metadata, fill_template
from earmark.submission.team import load_team
from earmark.utils.documents import YAML_STYLE, TypedLoader, read_yaml
from earmark.utils.errors import EarmarkError, format_bullets
from earmark.utils.files import read_bytes, write_file
from earmark.utils.logging import logger


def _create_zip(files: dict[str, bytes]) -> bytes:
    """Return a reproducible zip of `files`: dates, modes and order are fixed, and nothing is compressed."""
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for name in sorted(files):
            entry = zipfile.ZipInfo(name)
            entry.create_system, entry.external_attr = 3, 0o100644 << 16
            archive.writestr(entry, files[name])
    return content.getvalue()


def _is_generated_package(path: Path, track: str) -> bool:
    """Return whether `path` has exactly the bytes that `_create_zip` gives, unlike an edited or third-party zip."""
    try:
        content = read_bytes(path, MAX_BYTES)
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            names = [entry.filename for entry in archive.infolist() if entry.compress_type == zipfile.ZIP_STORED]
            files = {name: archive.read(name) for name in names if name.startswith(f"{track}/")}
    except EarmarkError, zipfile.BadZipFile, RuntimeError:
        return False
    return bool(files) and content == _create_zip(files)


def _open_runs(directories: Sequence[Path]) -> tuple[type[Challenge], list[Run]]:
    """Return the runs, by default the latest, and the challenge that they were all trained for."""
    if len(directories) > MAX_SYSTEMS:
        raise EarmarkError(f"A package has at most {MAX_SYSTEMS} systems, and {len(directories)} runs were named.")
    challenges = find_challenges()
    titles = " or ".join(challenge.title for challenge in challenges.values())
    runs = list(map(Run.open, directories)) or list(filter(None, map(find_latest_run, challenges)))[:1]
    if not runs:
        raise EarmarkError(f"There is no {titles} run yet. Run `dev` and `eval` first, or name a run.")
    challenge = challenges.get(runs[0].manifest.track)
    for run in runs:
        if not challenge or run.manifest.track != challenge.track:
            title = challenge.title if challenge else titles
            raise EarmarkError(f"{run.directory} is not a {title} run. Name one that `dev` made.")
    if len({run.is_sample for run in runs}) > 1:
        raise EarmarkError("Some of these runs were trained on the generated sample. Omit them from a real package.")
    return challenges[runs[0].manifest.track], runs


def build_package(
    run_directories: Sequence[Path],
    team_file: Path | None,
    report_file: Path | None,
    template_file: Path | None,
    output_path: Path | None,
) -> Path:
    """Write the zip for some evaluated runs, if it passes `check`, and return its path."""
    challenge, runs = _open_runs(run_directories)
    outputs = list(map(challenge.format_outputs, runs))
    team, track = load_team(team_file, runs[0].is_sample), challenge.track
    template, team_label = read_yaml(template_file, TypedLoader) if template_file else {}, f"{team.label}_{track}"

    files = {f"{track}/{team_label}.technical_report.pdf": read_bytes(report_file, MAX_BYTES)} if report_file else {}
    for system_number, (run, contents) in enumerate(zip(runs, outputs, strict=True), 1):
        label = f"{team_label}_{system_number}"
        metadata = build_metadata(challenge, run, team, system_number, len(runs))
        metadata, warnings = fill_template(template, metadata, KEY_ALIASES | challenge.key_aliases)
        if warnings:
            remedy = f"Set them in {template_file}:{format_bullets(warnings)}"
            logger.warning(f"{label}: the run has no values for these keys. {remedy}")
        for name, content in zip(challenge.list_output_names(label), contents, strict=True):
            files[f"{track}/{label}/{name}"] = content
        files[f"{track}/{label}/{label}.meta.yaml"] = oyaml.dump(metadata, **YAML_STYLE).encode()

    archive = _create_zip(files)
    findings = check_content(archive, challenge)
    if findings.problems:
        raise EarmarkError(f"The package fails `check`, so it is not written:{format_bullets(findings.problems)}")
    output_path = output_path or Path(f"{team_label}.sample.zip" if runs[0].is_sample else f"{team_label}.zip")
    if output_path.exists() and not _is_generated_package(output_path, track):
        raise EarmarkError(f"{output_path} exists, and is not a zip that `package` made. Give --out another name.")
    write_file(output_path, archive)
    for note in findings.notes:
        logger.warning(note)
    return output_path
