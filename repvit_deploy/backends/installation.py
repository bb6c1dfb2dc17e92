"""Installed distributions, and the layout of the commands that fix an installation."""

from importlib.metadata import PackageNotFoundError, distributions, version


def list_installed_packages() -> list[str]:
    return sorted({(distribution.name or "").lower().replace("_", "-") for distribution in distributions()})


def find_package_version(distribution_name: str) -> str | None:
    try:
        return version(distribution_name)
    except PackageNotFoundError:
        return None


def format_commands(*commands: str) -> str:
    return "\n  ".join(["In the repvit-deploy checkout, run:", *commands])
