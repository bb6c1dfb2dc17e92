"""The `doctor` command."""


def run_doctor() -> None:
    """Check the installation, and print a fix for each problem."""
    from repvit_deploy.cli import terminal
    from repvit_deploy.workflows.doctor import run_diagnostics

    with terminal.display_progress():
        diagnoses = run_diagnostics()
    rows = [(diagnosis.subject, "yes" if diagnosis.passed else "no", diagnosis.detail) for diagnosis in diagnoses]
    terminal.print_document([terminal.Table(("", "Works", "Detail"), rows, text_columns=(0, 1, 2))])
