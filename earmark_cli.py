"""The command-line entry point, and the table of its commands."""

from collections.abc import Callable

import typer

from earmark.cli import inference, results, tools, training
from earmark.cli.console import get_program_name, run_without_traceback
from earmark.cli.options import parse_global_options
from earmark.utils.logging import console_handler, logger
from earmark.utils.process import configure_process

COMMANDS: dict[str, Callable[..., None]] = {
    "dev": training.run_dev_command,
    "eval": training.run_eval_command,
    "package": results.run_package_command,
    "check": results.run_check_command,
    "score": results.run_score_command,
    "compare": results.run_compare_command,
    "runs": results.run_runs_command,
    "ensemble": training.run_ensemble_command,
    "esc": training.run_esc_command,
    "ablate": training.run_ablate_command,
    "train": training.run_train_command,
    "tag": inference.run_tag_command,
    "survey": inference.run_survey_command,
    "export": inference.run_export_command,
    "download": tools.run_download_command,
    "bench": tools.run_bench_command,
    "test": tools.run_test_command,
}
PASS_THROUGH_SETTINGS = {"allow_extra_args": True, "ignore_unknown_options": True}  # for pytest's arguments

app = typer.Typer(
    callback=parse_global_options,
    help="From raw audio to a checked DCASE submission. Start with `dev`, then `eval`, then `package`.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
for name, command in COMMANDS.items():
    app.command(name, context_settings=PASS_THROUGH_SETTINGS if name == "test" else {})(command)


def main() -> None:
    configure_process()
    console_handler.is_fallback = logger.propagate = False  # even if user code configures logging
    run_without_traceback(lambda: app(prog_name=get_program_name()))


if __name__ == "__main__":
    main()
