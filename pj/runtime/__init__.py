"""Processes, devices, errors and files on disk. Nothing here knows about models or data."""

from pathlib import Path

PACKAGE = Path(__file__).parent.parent
HOME = PACKAGE / "shipped" if (PACKAGE / "shipped").is_dir() else PACKAGE.parent  # of the scripts and the configs
